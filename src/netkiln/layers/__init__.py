"""Layers, one family a file, and what they stand on: Layer, Scope and Node."""
