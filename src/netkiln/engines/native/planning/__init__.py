"""From a program to a schedule of fused, tiled kernels. One pass a file."""
