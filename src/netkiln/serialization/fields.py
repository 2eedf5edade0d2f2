"""Former home of these names."""

from netkiln.serialization.codec import saved_fields

__all__ = ["saved_fields"]
