# Each command installs what it needs into .venv, once. ARGS passes options on:
#   make demo ARGS="--epochs 1"      make bench ARGS=--help      make test ARGS="-k conv"
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint pytest pytest-jax test-jax wheel bench bench-gpu bench-rl

# scikit-learn has the digits that stand in where Fashion-MNIST is missing.
demo: $(VENV)/sklearn.installed
	$(BIN)/python -m examples.classify_images $(ARGS)

test: lint pytest pytest-jax

lint: $(VENV)/test.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy -p netkiln -p benchmarks -p examples
	$(BIN)/lint-imports

pytest: $(VENV)/test.installed
	.ci/java
	$(BIN)/pytest -n 2 $(ARGS)

# The JAX engine, on a GPU if JAX has one: a sixth of its suites, or the whole.
ON_JAX := NETKILN_ENGINE=jax $(BIN)/pytest -n 2 tests/layers

pytest-jax: $(VENV)/test.installed
	$(ON_JAX) tests/xla/test_agreement.py::test_on_generated_programs --one-in 6

test-jax: $(VENV)/test.installed
	$(ON_JAX) tests/xla $(ARGS)

wheel:
	PYTHON=$(PYTHON) bash .ci/wheel

# pip gave the peers their bytecode, but an editable install has none.
bench: $(VENV)/bench-all.installed
	$(BIN)/python -m compileall -q src
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: $(VENV)/bench.installed
	$(BIN)/python -m benchmarks.gpu $(ARGS)

# RLtools compiles C++, so it needs g++ or clang++, and Python's headers.
bench-rl: $(VENV)/bench-rl.installed
	$(BIN)/python -m benchmarks.reinforcement.speed $(ARGS)

# One stamp for each extra of pyproject.toml.
$(VENV)/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install $(PIP_OPTIONS) --editable ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
