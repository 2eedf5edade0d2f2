"""From a program to kernels that each compute one buffer."""
