PYTHON ?= python$(file < .python-version)
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

.PHONY: demo test lint flwr settings

demo: .venv/installed
	@$(BIN)/fedunlearn demo

# Many tests wait for other programs, so two cores take three workers. Torch's idle threads must not spin beside them.
test: .venv/installed
	$(BIN)/python -m compileall -q fedunlearn strategies clients simulations  # many tests start a new interpreter
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -n 3 --dist worksteal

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
