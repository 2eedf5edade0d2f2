# Each command installs what it needs into .venv, once. ARGS passes options on:
#   make demo ARGS="--epochs 1"      make bench ARGS=--help      make test ARGS="-k conv"
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs pictures pytest pytest-jax test-jax test-platforms lint-workflow
.PHONY: test-exports wheel bench bench-gpu bench-rl bench-exports
.PHONY: test-spark test-cluster

# scikit-learn has the digits that stand in where Fashion-MNIST is missing.
demo: $(VENV)/sklearn.installed
	$(BIN)/python -m examples.classify_images $(ARGS)

test: lint pytest pytest-jax

lint: $(VENV)/test.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy -p netkiln -p benchmarks -p examples
	$(BIN)/lint-imports

# The API pages import every namespace, so they need the packages of the tests.
docs: $(VENV)/test.installed
	$(BIN)/mkdocs $(or $(ARGS),build)

pictures: $(VENV)/test.installed
	$(BIN)/python docs/tools/pictures.py $(ARGS)

pytest: $(VENV)/test.installed
	.ci/java
	$(BIN)/pytest -n 2 $(ARGS)

# The JAX engine, on a GPU if JAX has one: a sixth of its suites, or the whole.
ON_JAX := NETKILN_ENGINE=jax $(BIN)/pytest -n 2 tests/layers

pytest-jax: $(VENV)/test.installed
	$(ON_JAX) tests/xla/test_agreement.py::test_on_generated_programs --one-in 6

test-jax: $(VENV)/test.installed
	$(ON_JAX) tests/xla $(ARGS)

# Exported C on a Cortex-M4, in WebAssembly, on AArch64 and in Java. Debian has what it needs:
#   clang lld wasi-libc libclang-rt-dev-wasm32 nodejs gcc-arm-none-eabi libnewlib-arm-none-eabi
#   qemu-system-arm qemu-user-static libc6-dev-arm64-cross libgcc-12-dev-arm64-cross default-jdk
test-exports: $(VENV)/test.installed
	$(BIN)/pytest -n 2 -rP tests/formats/on_devices.py $(ARGS)

# Arm under qemu and Windows under Wine. Run it after any change to the native engine.
test-platforms: $(VENV)/platforms.installed
	$(BIN)/python .ci/emulate.py $(ARGS)

lint-workflow: $(VENV)/platforms.installed
	$(BIN)/python .ci/emulate.py actionlint

# The Spark tests on another release of Spark: make test-spark SPARK=4.0
SPARK ?= 3.5

test-spark: $(VENV)/test.installed $(VENV)/spark-$(SPARK)
	.ci/java
	PYTHONPATH=$(abspath $(VENV))/spark-$(SPARK) $(BIN)/pytest $(or $(ARGS),tests/spark)

$(VENV)/spark-%: | $(BIN)/pip
	$(BIN)/python -m pip install --no-deps --target $@ "pyspark==$*.*"

# A standalone cluster in network namespaces. It needs root, iproute2 and dataset-fashion-mnist.
test-cluster: $(VENV)/test.installed
	.ci/java
	$(BIN)/pytest -s tests/spark/check_standalone.py $(ARGS)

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

bench-exports: $(VENV)/bench-exports.installed
	$(BIN)/python -m benchmarks.deployment $(ARGS)

bench-tabular: $(VENV)/bench-tabular.installed
	$(BIN)/python -m benchmarks.tabular $(ARGS)

# All of scikit-learn's checks on the tabular estimators.
test-tabular: $(VENV)/test.installed
	$(BIN)/pytest -n 2 tests/slow_tabular.py $(ARGS)

# One stamp for each extra of pyproject.toml.
$(VENV)/%.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install $(PIP_OPTIONS) --editable ".[$*]"
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
