PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The public data sets that docs/data.md lists. Tests that need them skip where they are absent.
export MEDRL_DATA ?= ../shared/data

.PHONY: install demo lint test test-fast bench constraints

install: $(VENV)/.installed

# Compiled bytecode takes two thirds off every process's start.
$(VENV)/.installed: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python examples/demo.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest

test-fast: install
	$(BIN)/pytest -m "not stack"

.venv-trl/.installed: benchmarks/trl-requirements.txt | install
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-trl
	$(BIN)/uv pip install --quiet --python .venv-trl/bin/python --compile-bytecode --requirement $<
	touch $@

# `make bench PARTS="W1 start"` measures only those, and keeps the other results.
bench: install .venv-trl/.installed
	$(BIN)/python -m benchmarks.speed --data $(MEDRL_DATA) --trl_python .venv-trl/bin/python $(PARTS)

constraints: install
	$(BIN)/uv pip freeze --python $(BIN)/python --exclude-editable --exclude pip > constraints.txt
