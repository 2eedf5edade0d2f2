"""`compile`: tracing a function on tensors into a program, and calling it on arrays."""
