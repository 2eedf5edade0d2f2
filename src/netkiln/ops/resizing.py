"""Former home of these names."""

from netkiln.ops.structure import repeated

__all__ = ["repeated"]
