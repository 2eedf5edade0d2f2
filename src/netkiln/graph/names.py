"""The earlier name of `columns`, until its last users have switched."""

from netkiln.graph.columns import ColumnMap as Survey
from netkiln.graph.columns import trace_columns as survey

__all__ = ["Survey", "survey"]
Survey.homes = property(lambda self: self.linked)
