"""Row keys: a hash of each row's content, whatever its place or its dtype."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from netkiln.data.padding import Padded
from netkiln.ir.graph import Array

MAX_COPIES = 256
FOLD = 1021
"""A prime, so that no whole number of an image's lines fits it."""
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def hashed(port: Any, batch: Array | Padded) -> Array:
    """The hash of each row of one input or target. Saved models rely on it never changing."""
    values = np.where(batch.valid(), batch.values, 0) if isinstance(batch, Padded) else batch
    if not port.argument.has_steps:
        values = values.reshape(len(values), -1)
    with np.errstate(all="ignore"):
        is_fixed = port.argument.axes[-1] not in port.argument.variable  # so padding moves nothing
        sums = _sums(_folded(values) if is_fixed else values.astype("float32", copy=False))
        is_long = values.dtype.kind in "iu" and values.itemsize > 2
        if is_long or getattr(port, "is_wide", False):  # ids and times differ in their last digits
            rest = (values - values.astype("float32").astype(values.dtype)).astype("float32")
            sums += _sums(rest) * _GOLDEN if rest.any() else 0
    return _mixed(sums)


def combined(hashes: Sequence[Array]) -> Array:
    """One key from those of several inputs, in any order. Keys are below 2^62."""
    return functools.reduce(np.add, hashes or [np.zeros(1, "uint64")]) >> np.uint64(2)


def singly(hashes: Sequence[Array]) -> list[Array]:
    """The keys by each of several inputs alone. One input has none."""
    return [combined([x]) for x in hashes if len(hashes) > 1]


def salted(keys: Array, salt: Array) -> Array:
    """Other keys, which also depend on these whole numbers."""
    return _mixed(keys * _GOLDEN + salt.astype("uint64")) >> np.uint64(2)


def row_keys(inputs: Array, pairs: Array, are_categories: bool, total: int) -> Array:
    """Rows with the same inputs get the same key, as long as they are copies of one example.

    Categories, and inputs that come with several targets or make up much of the data, are no single
    example: both sides of a split need some. Their keys with the targets, `pairs`, tell them apart,
    and then a running number. Of the `total` rows, those that repeat no input may be left out.
    """
    order = np.argsort(pairs, kind="stable")
    starts = np.flatnonzero(np.r_[True, np.diff(pairs[order]) != 0])
    copies = np.diff(starts, append=len(order))
    _, group, targets = np.unique(inputs[order[starts]], return_inverse=True, return_counts=True)
    is_mixed, few = targets[group] > 1, min(max(total // 8, 1), 4)
    most = np.where(is_mixed, few, np.clip(total // 32, few, MAX_COPIES))
    is_common = copies > (0 if are_categories else most)
    number = (np.arange(len(order)) - starts.repeat(copies)) * is_common.repeat(copies)
    apart = np.where(number > 0, salted(pairs[order], number), pairs[order])
    keys = inputs.copy()
    keys[order] = np.where((is_mixed | is_common).repeat(copies), apart, inputs[order])
    return keys


def entropy(batch: Array | Padded) -> float:
    """The bits in a row if its columns were independent. Sequences have no bound."""
    if isinstance(batch, Padded):
        return math.inf
    columns = np.sort(batch.reshape(len(batch), -1).T)
    is_first = np.ones(columns.shape, bool)
    is_first[:, 1:] = columns[:, 1:] != columns[:, :-1]
    shares = np.diff(np.flatnonzero(is_first), append=columns.size) / len(batch)
    return float(-(shares * np.log2(shares)).sum())


def _folded(values: Array) -> Array:
    """As float32, with a long last axis added up in pieces, which is faster than hashing it."""
    if values.shape[-1] < 4 * FOLD:
        return values.astype("float32", copy=False)
    total = values[..., :FOLD].astype("float32")
    for start in range(FOLD, values.shape[-1], FOLD):
        piece = values[..., start : start + FOLD]
        own = total[..., : piece.shape[-1]]
        np.add(own, piece, out=own, dtype="float32")
    return total


def _sums(values: Array) -> Array:
    """The bits times a factor for each place along each axis, to which padding adds nothing."""
    sums = values.view("uint32")
    while sums.ndim > 1:
        sums = np.einsum("...i,i->...", sums, _factors(sums.shape[-1], sums.ndim))
    return sums.astype("uint64", copy=False)


def _factors(count: int, axis: int) -> Array:
    return _factors_up_to(2 ** math.ceil(math.log2(count)), axis)[:count]


@functools.lru_cache(8)
def _factors_up_to(count: int, axis: int) -> Array:
    return _mixed(np.arange(count, dtype="uint64") + np.uint64(axis << 40)) | np.uint64(1)


def _mixed(x: Array) -> Array:
    """SplitMix64's finalizer."""
    x = x + _GOLDEN
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    return x ^ (x >> np.uint64(31))  # type: ignore[no-any-return]
