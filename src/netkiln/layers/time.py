"""Former home of these names."""

from netkiln.layers.recurrent import LastStep, MaskSteps, RepeatTime, ReverseTime

__all__ = ["LastStep", "MaskSteps", "RepeatTime", "ReverseTime"]
