"""Former home of these names."""

from netkiln.layers.values import Standardize, has_large_offset, reordered

__all__ = ["Standardize", "has_large_offset", "reordered"]
