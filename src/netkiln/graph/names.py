"""The earlier name of `columns`, until its last users have switched."""

from netkiln.graph.columns import Survey, survey

__all__ = ["Survey", "survey"]
