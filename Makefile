PYTHON ?= python3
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

# torch goes first and alone, so that no other package picks its version.
.venv/installed: requirements.txt pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements.txt torch==2.13.0
	$(BIN)/pip install --quiet --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	@touch $@
