"""netkiln beside PyTorch, JAX and ONNX Runtime. Run `python -m benchmarks --help`."""


class BenchmarkError(Exception):
    """The run cannot give a fair result."""
