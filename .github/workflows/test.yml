name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  everything:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run

  # The native engine, and what else differs between systems.
  platform:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04-arm }
          - { os: macos-15, extras: ",distributed" }
          - { os: macos-15-intel }
          - { os: windows-2025, extras: ",distributed" }
          - { os: windows-11-arm }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install --editable ".[rl${{ matrix.extras }}]" hypothesis pytest pytest-timeout pytest-xdist
      - run: >-
          python -m pytest -n 2 -k "not beside_pytorch_and_jax"
          tests/test_platforms.py tests/test_limits.py tests/native tests/tensor/test_control.py
          tests/optim/test_concurrent.py tests/rl/test_learning.py tests/formats/test_compatibility.py
