"""Former home of these names."""

from netkiln.layers.values import Standardize

__all__ = ["Standardize"]
