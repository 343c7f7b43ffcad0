PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint check-install fuzz bench bench-setup

demo: $(VENV)/.core
	$(BIN)/netkiln demo

test: $(VENV)/.dev
	sh scripts/install_test_tools.sh
	$(BIN)/pytest -q -n auto --dist worksteal $(PYTEST_FLAGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check . .ci
	$(BIN)/ruff format --check . .ci
	$(BIN)/mypy
	$(BIN)/lint-imports

check-install:
	$(PYTHON) scripts/check_install.py $(CASES)

fuzz: $(VENV)/.fuzz
	$(BIN)/python -m fuzz $(FUZZ_FLAGS)

bench: $(VENV)/.bench
	$(BIN)/pip install --quiet ncnn pnnx
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.startup

bench-setup: $(VENV)/.bench

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

# torch goes first and pinned, or the others would bring a newer one.
$(VENV)/.torch: | $(BIN)/pip
	$(BIN)/pip install --quiet torch==2.13.0
	touch $@

$(VENV)/.dev: pyproject.toml $(VENV)/.torch
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(VENV)/.fuzz: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[fuzz]'
	touch $@

$(VENV)/.bench: pyproject.toml $(VENV)/.torch
	$(BIN)/pip install --quiet --editable '.[bench]'
	touch $@
