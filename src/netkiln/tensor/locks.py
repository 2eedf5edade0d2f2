"""Former home of these names."""

from netkiln.tensor.trace import Lock, with_locks

__all__ = ["Lock", "with_locks"]
