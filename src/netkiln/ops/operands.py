"""Errors in the user's terms: checks of the operands of `nk.ops`, and labels that say where."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from netkiln.errors import Error, UsageError
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import origin
from netkiln.tensor.named import Named, common_dtype
from netkiln.tensor.trace import Function


def on_tensors(function: Function) -> Function:
    """Refuse anything else for the parameters that are annotated as `Tensor`."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    wanted = {name for name in names if function.__annotations__.get(name) == "Tensor"}

    @functools.wraps(function)
    def checking(*values: Any, **named: Any) -> Any:
        for name, value in (*zip(names, values), *named.items()):
            if name in wanted and not isinstance(value, Named):
                raise UsageError(
                    f"{name} of nk.ops.{function.__name__} must be a tensor, but is a "
                    f"{type(value).__name__}. Inside a layer or a step, make one with "
                    "nk.ops.constant(array, axes); outside, compute with NumPy."
                )
        return function(*values, **named)

    return cast(Function, checking)


@contextmanager
def explaining_tensors() -> Iterator[None]:
    """Around users' code, which may treat a tensor as one of NumPy or PyTorch."""
    try:
        yield
    except (TypeError, AttributeError) as error:
        if not re.search(r"\b(Tensor|Weight|Variable)\b", str(error)):
            raise
        raise UsageError(
            f"{error}. An nk.Tensor has named axes, and no value while it is traced. Compute with "
            'nk.ops in place of NumPy or PyTorch, and name the axes: x.sum("C"), x.size("C").'
        ) from error


def check_fill(fill: float, x: Named) -> None:
    """Insist on a number that the dtype of x can hold. Floats may round."""
    common_dtype(fill)
    if isinstance(fill, Named):
        raise UsageError(f"The fill of {x} must be a number, but is the tensor {fill}.")
    with np.errstate(invalid="ignore"):
        fits = x.dtype in FLOATS or np.array(fill).astype(x.dtype) == fill
    if not fits:
        raise UsageError(f"{x} cannot hold the value {fill}. Convert it first, with astype.")


@contextmanager
def blaming(label: str) -> Iterator[None]:
    """Start the message of an error in this block with a label. The innermost label wins."""
    try:
        yield
    except Error as error:
        if label and not vars(error).get("label"):
            vars(error)["label"] = label
            error.args = (f"{label}: {error}",)
        raise


@contextmanager
def labelled(label: str) -> Iterator[None]:
    """Put a label on the errors of a block, and on the kernels and checks traced in it."""
    with blaming(label), origin(label), explaining_tensors():
        yield
