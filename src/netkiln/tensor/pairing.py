"""Former home of these names."""

from netkiln.tensor.alignment import by_place, padding_of
from netkiln.tensor.rows import at_front

__all__ = ["at_front", "by_place", "padding_of"]
