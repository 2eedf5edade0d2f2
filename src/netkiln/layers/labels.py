"""Telling users where something happened."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from netkiln.errors import Error
from netkiln.ir.graph import origin


@contextmanager
def labelled(label: str) -> Iterator[None]:
    """Put a label on the kernels, checks and errors of a block. The innermost label wins."""
    try:
        with origin(label):
            yield
    except Error as error:
        if label and not vars(error).get("label"):
            vars(error)["label"] = label
            error.args = (f"{label}: {error}",)
        raise
