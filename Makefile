PREFIX ?= /usr/local
LIBDIR ?= lib
CARGO ?= cargo

.PHONY: build install examples demo test soak lint format header bench

build:
	$(CARGO) build --locked --release -p ubdiag-cli
	$(CARGO) build --locked --profile sdk -p ubdiag-capi
	$(CARGO) build --locked --profile preload -p ubdiag-preload

install: build
	scripts/install.sh "$(DESTDIR)" "$(PREFIX)" "$(LIBDIR)"

DEMOS := $(patsubst examples/demos/%.cpp,build/examples/%,$(wildcard examples/demos/*.cpp))

examples: $(DEMOS)

build/examples/%: examples/demos/%.cpp examples/demos/demo.h build
	@mkdir -p $(@D)
	$(CXX) -std=c++17 -O2 -g -Wall -Wextra $(CXXFLAGS) -Isdk/include $< \
		$(or $(CARGO_TARGET_DIR),target)/sdk/libubdiag_capi.a -pthread -ldl -lrt -o $@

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
