# The kernels' and the thread pool's tests without Python. Needs x86-64 Linux with AVX2, and GCC.
# docs/contributing/testing.md describes the targets. ONLY=word selects tests by name or ISA.
ROOT := $(abspath ../..)
BUILD ?= $(ROOT)/build/native
PACKAGES := g++-aarch64-linux-gnu libsimde-dev qemu-user

.PHONY: ci all packages sanitized threads arm sanitized-rest arm-rest python

ci: sanitized threads arm
sanitized arm python: | packages
all: ci sanitized-rest arm-rest

packages:
	@dpkg -s $(PACKAGES) >/dev/null 2>&1 || { apt-get update -qq && \
		DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $(PACKAGES) >/dev/null; }

# PYTHON needs the gguf package.
PYTHON ?= python3
sanitized threads arm python: $(BUILD)/gguf_codebooks.h
$(BUILD)/gguf_codebooks.h: $(ROOT)/csrc/generate_codebooks.py
	mkdir -p $(@D)
	$(PYTHON) $< $@

program := $(MAKE) --no-print-directory -f program.mk ROOT=$(ROOT) BUILD=$(BUILD)
SANITIZED := OUT=$(BUILD)/sanitized FLAGS="-mavx2 -mfma -mf16c -Iemulated -Wno-psabi -fPIC -g1 \
	-fsanitize=address,undefined -fno-sanitize-recover=all -fno-sanitize-address-use-after-scope \
	--param=asan-instrumentation-with-call-threshold=0"
ARM := OUT=$(BUILD)/arm CXX=aarch64-linux-gnu-g++ LDFLAGS=-static
# Sanitizers cannot start under the wider address randomisation of some kernels.
FIXED_ADDRESSES := $(shell setarch -R true 2>/dev/null && echo setarch -R)

sanitized:
	+@$(program) $(SANITIZED) NAME=main INFERENCE="avx2 avx_vnni avx512_vnni avx512_bf16"
	$(FIXED_ADDRESSES) $(BUILD)/sanitized/main $(ONLY)

sanitized-rest: | sanitized
	+@$(program) $(SANITIZED) NAME=rest INFERENCE="portable avx512 avx512_vnni" TRAINING="avx2 avx512"
	$(FIXED_ADDRESSES) $(BUILD)/sanitized/rest $(ONLY)

threads:
	+@$(program) OUT=$(BUILD)/threads FLAGS="-g1 -fsanitize=thread" NAME=main THREADS=yes
	$(FIXED_ADDRESSES) $(BUILD)/threads/main $(ONLY)

# The Neoverse N1 has the dot product and, like Apple's M1, lacks i8mm and bf16. The Cortex-A72 has neither.
arm:
	+@$(program) $(ARM) NAME=main INFERENCE="neon neon_dot neon_i8mm neon_bf16"
	qemu-aarch64 -cpu max $(BUILD)/arm/main $(ONLY)
	test "$$(qemu-aarch64 -cpu max $(BUILD)/arm/main --sets | xargs)" = "neon_bf16 neon_i8mm neon_dot neon portable"
	test "$$(qemu-aarch64 -cpu neoverse-n1 $(BUILD)/arm/main --sets | xargs)" = "neon_dot neon portable"
	test "$$(qemu-aarch64 -cpu cortex-a72 $(BUILD)/arm/main --sets | xargs)" = "neon portable"

arm-rest: | arm
	+@$(program) $(ARM) NAME=rest INFERENCE=portable TRAINING=neon THREADS=yes
	qemu-aarch64 -cpu cortex-a72 $(BUILD)/arm/rest $(ONLY)

# The Python tests over a sanitized module, in a copy of the package. PYTHON needs the test tools
# and nanobind. Emulated AVX-512 would take minutes for a single one of them.
TESTS ?= tests/backends/cpu -k "not avx512"
python:
	+@$(program) $(SANITIZED) NAME=module PYTHON=$(PYTHON) $(BUILD)/sanitized/_native.so \
		INFERENCE="portable avx2 avx_vnni avx512 avx512_vnni avx512_bf16" TRAINING="avx2 avx512"
	rm -rf $(BUILD)/unpad && cp -r $(ROOT)/src/unpad $(BUILD) && rm -f $(BUILD)/unpad/_native*.so
	cp $(BUILD)/sanitized/_native.so $(BUILD)/unpad
	cd $(ROOT) && PYTHONPATH=$(BUILD) ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(FIXED_ADDRESSES) $(PYTHON) -m pytest -q --capture=sys $(TESTS)
