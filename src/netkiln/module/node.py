"""The earlier home of `Node`, until its last users have switched."""

from netkiln.module.layer import Node

__all__ = ["Node"]
