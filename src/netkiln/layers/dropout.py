"""Former home of these names."""

from netkiln.layers.dense import Dropout

__all__ = ["Dropout"]
