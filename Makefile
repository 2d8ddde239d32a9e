PYTHON ?= python$(file < .python-version)
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test lint flwr settings

demo: .venv/installed
	@$(BIN)/fedunlearn demo

test: .venv/installed
	$(BIN)/python -m compileall -q fedunlearn strategies clients simulations  # many tests start a new interpreter
	$(BIN)/pytest -q -n 2

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# `flwr run .` in this environment, with Flower's and Ray's calls home turned off. Pass more in ARGS.
flwr: .venv/installed
	@$(BIN)/python -m fedunlearn.simulations.quiet_flwr run . --stream $(ARGS)

settings: .venv/installed
	$(BIN)/python -m fedunlearn.simulations.flower_config

.venv/installed: .python-version requirements.txt pyproject.toml
	grep -qs "^version = $(file < .python-version)\." .venv/pyvenv.cfg || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	@touch $@
