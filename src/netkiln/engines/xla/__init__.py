"""The JAX engine: a program becomes one XLA computation, on a GPU or on the CPU."""
