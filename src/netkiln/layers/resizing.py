"""Former home of these names."""

from netkiln.layers.shaping import Crop, Pad, Slice, Upsample

__all__ = ["Crop", "Pad", "Slice", "Upsample"]
