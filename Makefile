# Each command installs what it needs into .venv, once. ARGS passes options on:
#   make demo ARGS="--epochs 1"      make bench ARGS=--help      make test ARGS="-k conv"
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test bench

demo: $(VENV)/demo.installed
	$(BIN)/python -m examples.classify_images $(ARGS)

test: $(VENV)/test.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy -p netkiln -p benchmarks -p examples
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 $(ARGS)

# pip gave the peers their bytecode, but an editable install has none.
bench: $(VENV)/bench.installed
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m benchmarks $(ARGS)

# One stamp for each extra of pyproject.toml.
$(VENV)/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
