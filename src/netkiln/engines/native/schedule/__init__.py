"""The passes that rewrite kernels: fusion, loop order, parallelism and memory."""
