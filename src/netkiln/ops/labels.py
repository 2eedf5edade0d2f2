"""Former home of these names."""

from netkiln.ops.operands import blaming, labelled

__all__ = ["blaming", "labelled"]
