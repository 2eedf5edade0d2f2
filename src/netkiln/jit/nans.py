"""The former name of the NaN guard."""

from netkiln.tensor.nans import NanGuard

NanFinder = NanGuard
