# Every target first sets up .venv with the tested versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadgroup

.PHONY: demo reference test test-quick test-exhaustive test-gpu lint

demo: .venv/.installed
	$(BIN)/python -m vidtune

reference: .venv/.installed
	$(BIN)/python scripts/reference.py

test: .venv/.installed-dev
	$(PYTEST) -m "not exhaustive and not gpu"

test-quick: .venv/.installed-dev
	$(PYTEST) -m "not slow and not exhaustive and not gpu"

test-exhaustive: .venv/.installed-dev
	$(PYTEST) -m exhaustive

test-gpu: .venv/.installed-dev
	$(BIN)/pytest -m gpu -s -rs

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(INSTALL) --editable ".[dev]"
	touch $@
