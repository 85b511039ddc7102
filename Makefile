PYTHON ?= python3
# The core install, as a user has it, and a second environment with PyTorch and the test tools.
VENV ?= .venv
TOOLS ?= $(VENV)-test
WHEELS ?= build/wheel
SOURCES := pyproject.toml CMakeLists.txt $(shell find csrc src -type f -not -name '*.pyc' -not -name '*.so')
# The release that the tests are held against. The package itself accepts a range.
TEST_TORCH := torch==2.13.0

.PHONY: demo install test test-native lint clean

demo: install
	$(VENV)/bin/unpad generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --quant q8_0 \
		--max-new-tokens 120 "Explain in two sentences why the sky is blue."

install: $(VENV)/.installed

test: $(TOOLS)/.installed
	$(TOOLS)/bin/pytest -q -n 2 --dist loadfile --no-loadscope-reorder $(TESTS)

# The kernels under sanitizers and emulation: see docs/contributing/testing.md.
test-native: $(TOOLS)/.ready
	$(MAKE) -j1 -C tests/native ci PYTHON=$(abspath $(TOOLS))/bin/python

lint: $(TOOLS)/.ready
	$(TOOLS)/bin/ruff check .
	$(TOOLS)/bin/ruff format --check .
	find csrc tests -name '*.cpp' -o -name '*.h' | xargs $(TOOLS)/bin/clang-format --dry-run --Werror
	PYTHONPATH=src $(TOOLS)/bin/lint-imports
	$(TOOLS)/bin/mypy

clean:
	rm -rf $(VENV) $(TOOLS) build

$(VENV)/bin/pip $(TOOLS)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "unpad needs Python 3.11 or later: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv $(@:/bin/pip=)

$(WHEELS)/.built: $(SOURCES) | $(VENV)/bin/pip
	@command -v $${CXX:-c++} >/dev/null || { echo "unpad needs a C++20 compiler:" \
		"apt-get install g++, or xcode-select --install" >&2; exit 1; }
	rm -f $(WHEELS)/*.whl
	$(VENV)/bin/pip wheel --quiet --no-deps --wheel-dir $(WHEELS) .
	touch $@

# pip would keep an installed copy of the same version, so the first line replaces it.
$(VENV)/.installed: $(WHEELS)/.built
	$(VENV)/bin/pip install --quiet --force-reinstall --no-deps $(WHEELS)/*.whl
	$(VENV)/bin/pip install --quiet $(WHEELS)/*.whl
	touch $@

# The dependencies alone, with no C++ build, so that `make -j` gets them while the wheel compiles.
# Tests import a small part of them, and Python compiles that part as it goes.
$(TOOLS)/.ready: pyproject.toml | $(TOOLS)/bin/pip
	$(TOOLS)/bin/pip install --quiet --no-compile --config-settings wheel.cmake=false \
		$(TEST_TORCH) ".[test,lint]"
	rm -f $(TOOLS)/.installed
	touch $@

$(TOOLS)/.installed: $(WHEELS)/.built $(TOOLS)/.ready
	$(TOOLS)/bin/pip install --quiet --force-reinstall --no-deps $(WHEELS)/*.whl
	touch $@
