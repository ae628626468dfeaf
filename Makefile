PREFIX ?= /usr/local
LIBDIR ?= lib
CARGO ?= cargo
CARGO_BUILD ?= $(CARGO) build
ARCHES ?= x86_64 aarch64
BUILT := $(or $(CARGO_TARGET_DIR),target)

.PHONY: build install packages examples demo test soak test-rollout test-aarch64 lint format header reference screenshot bench

build:
	$(CARGO_BUILD) --locked --release -p ubdiag-cli
	$(CARGO_BUILD) --locked --profile sdk -p ubdiag-capi
	$(CARGO_BUILD) --locked --profile preload -p ubdiag-preload

install: build
	scripts/install.sh "$(DESTDIR)" "$(PREFIX)" "$(LIBDIR)"

packages: build
	scripts/setup.sh packages
	for arch in $(ARCHES); do \
		scripts/build-portable.sh $$arch && \
		UBDIAG=$(abspath $(BUILT))/release/ubdiag scripts/package.sh $(BUILT)/$$arch-unknown-linux-gnu $$arch build/packages || exit; \
	done

DEMOS := $(patsubst examples/demos/%.cpp,build/examples/%,$(wildcard examples/demos/*.cpp))

examples: $(DEMOS)

build/examples/%: examples/demos/%.cpp examples/demos/demo.h build
	@mkdir -p $(@D)
	$(CXX) -std=c++17 -O2 -g -Wall -Wextra $(CXXFLAGS) -Isdk/include $< \
		$(BUILT)/sdk/libubdiag_capi.a -pthread -ldl -lrt -o $@

demo:
	$(CARGO) run --locked --release -p ubdiag-cli -- demo

test:
	scripts/test.sh

soak:
	UBDIAG_SOAK=1 scripts/test.sh
	scripts/fault-soak.sh

test-rollout: build
	tests/rollout/run.sh

test-aarch64:
	tests/aarch64/run.sh

lint:
	scripts/lint.sh

format:
	scripts/lint.sh --fix

header:
	UBDIAG_WRITE_HEADER=1 $(CARGO) test --locked -p ubdiag-tests the_c_header

reference:
	$(CARGO) run --locked --release -p ubdiag-cli -- manual $(BUILT)/manual
	cp $(BUILT)/manual/commands.md docs/

screenshot:
	scripts/setup.sh test
	$(CARGO) run --locked -p ubdiag-tests --bin screenshots

bench:
	scripts/setup.sh bench
	$(CARGO) run --locked --release -p ubdiag-tests --bin bench -- $(BENCH)
