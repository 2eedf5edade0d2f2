"""Tensors with named axes, variables and `compile`: what turns Python into IR."""
