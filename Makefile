# Ray has no build for a later Python.
PYTHON ?= python$(shell cat .python-version)
WORKERS ?= 2
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

# Spinning OpenMP threads would take the cores from the other worker.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-all bytecode lint

install: .venv/.installed

demo: .venv/.installed
	$(BIN)/aro demo

test: bytecode
	$(PYTEST)

test-all: bytecode
	$(PYTEST) -m ''

# Where Python is told to write none, each process that a test starts would compile the source again.
bytecode: .venv/.installed-dev
	$(BIN)/python -m compileall -q aro_cluster datasets detector

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	touch $@ .venv/.installed
