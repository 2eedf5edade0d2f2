"""The classes that only imported models and trainers hold, under the names that files know."""

from netkiln.formats.dl4j.functions import Function, Shaped
from netkiln.formats.dl4j.loss import Loss
from netkiln.formats.dl4j.plugins import Adam, BatchSize, Renormalize, Schedule

__all__ = ["Adam", "BatchSize", "Function", "Loss", "Renormalize", "Schedule", "Shaped"]
