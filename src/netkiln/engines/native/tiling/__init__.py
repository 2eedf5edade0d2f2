"""Fitting each kernel's loops to the vectors, registers and caches of a CPU."""
