# `make run` and `make test` work on a fresh machine with Python 3.11+, make and a C++20 compiler.
PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
PIP := $(VENV)/bin/python -m pip --disable-pip-version-check --quiet
PYTEST := $(VENV)/bin/python -m pytest -q -n auto --dist worksteal
NATIVE_SOURCES = $(shell find ffi tests benchmarks -name '*.h' -o -name '*.cc' -o -name '*.hip')

.PHONY: setup run test test-ci test-huge test-sanitized test-wheel lint format bench docs wheel clean

setup: build/installed

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) install 'pip>=25.1'
	$(PIP) install --no-compile --group dev
	touch $@

# Folders are prerequisites too, so that adding or removing a file builds again.
build/installed: $(VENV)/ready CMakeLists.txt $(shell find cmake ffi)
	$(PIP) install --no-build-isolation --no-deps --editable . \
	    -C build-dir=build/cmake -C cmake.define.JAX_DEVOPS_WERROR=ON
	touch $@

run: setup
	$(VENV)/bin/python examples/classify.py $(PHOTOS)

test: setup
	$(PYTEST) $(ARGS)

# Slow tests, and those that download models or vendors' headers.
test-ci: setup
	$(PYTEST) -m ci $(ARGS)

# Arrays of more than 2^31 elements, one at a time.
test-huge: setup
	$(PYTEST) -n 0 -m huge $(ARGS)

test-sanitized: setup
	.ci/sanitize

# Needs Python 3.12 or later for the newest JAX; see the script.
test-wheel: setup
	.ci/wheel

lint: $(VENV)/ready
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	@$(VENV)/bin/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: $(VENV)/ready
	$(VENV)/bin/ruff check --fix-only
	$(VENV)/bin/ruff format
	@$(VENV)/bin/clang-format -i $(NATIVE_SOURCES)

bench: setup
	$(VENV)/bin/python -m benchmarks $(ARGS)

docs: setup
	$(VENV)/bin/python -m docs.generate

wheel: $(VENV)/ready
	$(VENV)/bin/python -m build

clean:
	rm -rf build dist $(VENV)
