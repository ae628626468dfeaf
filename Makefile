PREFIX ?= /usr/local
LIBDIR ?= lib
CARGO ?= cargo

.PHONY: build install demo test soak lint format header bench

build:
	$(CARGO) build --locked --release -p ubdiag-cli
	$(CARGO) build --locked --profile sdk -p ubdiag-capi

install: build
	scripts/install.sh "$(DESTDIR)" "$(PREFIX)" "$(LIBDIR)"

demo:
	$(CARGO) run --locked --release -p ubdiag-cli -- demo

test:
	scripts/test.sh

soak:
	UBDIAG_SOAK=1 scripts/test.sh

lint:
	scripts/lint.sh

format:
	scripts/lint.sh --fix

header:
	UBDIAG_WRITE_HEADER=1 $(CARGO) test --locked -p ubdiag-tests the_c_header

bench:
	scripts/setup.sh bench
	$(CARGO) run --locked --release -p ubdiag-tests --bin bench -- $(BENCH)
