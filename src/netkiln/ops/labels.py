"""Telling users where something happened."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from netkiln.errors import Error
from netkiln.ir.graph import origin
from netkiln.ops.operands import explaining_tensors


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
