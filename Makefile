PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SOURCES := pyproject.toml CMakeLists.txt $(shell find csrc src -type f -not -name '*.pyc' -not -name '*.so')
# The release that the tests are held against. The package itself accepts a range.
TEST_TORCH := torch==2.13.0

.PHONY: demo install test lint clean

demo: install
	$(BIN)/unpad generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --quant q8_0 \
		--max-new-tokens 120 "Explain in two sentences why the sky is blue."

install: $(VENV)/.installed

test: $(VENV)/.installed $(VENV)/.test-tools
	$(BIN)/pytest -q -n 2 --dist loadfile $(TESTS)

lint: $(VENV)/.installed $(VENV)/.test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	find csrc -type f | xargs $(BIN)/clang-format --dry-run --Werror
	$(BIN)/lint-imports
	$(BIN)/mypy

clean:
	rm -rf $(VENV) build

$(BIN)/pip:
	@command -v $${CXX:-c++} >/dev/null || { echo "unpad needs a C++20 compiler:" \
		"apt-get install g++, or xcode-select --install" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install --quiet .
	touch $@

# By name, so that pip adds the extras of the installed package and does not compile it again.
$(VENV)/.test-tools: pyproject.toml | $(VENV)/.installed
	$(BIN)/pip install --quiet $(TEST_TORCH) "unpad[test,lint]"
	touch $@
