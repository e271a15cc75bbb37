# Every target does its own set-up, in .venv. To choose the interpreter: make test PYTHON=python3.13
PYTHON ?= $(shell for python in python3 python3.11 python3.12 python3.13 python3.14 python; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$python && break; done)
BIN := .venv/bin
PIN := $(BIN)/uv pip compile pyproject.toml --universal --python-version 3.11 --no-annotate --quiet \
	--custom-compile-command 'make pins' --group build

# Packages are compiled as they are first used. Without that, each process that a test starts takes seconds.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs bench pins
.NOTPARALLEL:
.PRECIOUS: .venv/%.installed

demo: .venv/core.installed
	@$(BIN)/firstcause demo $(ARGS)

test: .venv/dev.installed
	$(BIN)/pytest -n auto $(ARGS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev.installed
	$(BIN)/python -m docs.generate

bench: .venv/dev.installed
	$(BIN)/python -m benchmarks $(ARGS)

# Run after changing dependencies in pyproject.toml. Pins that still fit are kept, unless ARGS=--upgrade.
pins: .venv/dev.installed
	$(PIN) --all-extras --group dev --group bench --output-file requirements/dev.txt $(ARGS)
	$(PIN) --constraint requirements/dev.txt --output-file requirements/core.txt

$(BIN)/pip:
	$(or $(PYTHON),$(error firstcause needs Python 3.11 or newer on PATH)) -m venv .venv

.venv/%.installed: requirements/%.txt pyproject.toml | $(BIN)/pip
	@echo "Installing $< into .venv"
	@$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --no-compile --requirement $<
	@$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --no-build-isolation --editable .
	@touch $@
