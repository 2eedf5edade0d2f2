"""Former home of these names."""

from netkiln.tensor.variables import Lock, with_locks

__all__ = ["Lock", "with_locks"]
