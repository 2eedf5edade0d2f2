"""Former home of these names."""

from netkiln.layers.convolution import GlobalMaxPool, GlobalMeanPool, GlobalSumPool

__all__ = ["GlobalMaxPool", "GlobalMeanPool", "GlobalSumPool"]
