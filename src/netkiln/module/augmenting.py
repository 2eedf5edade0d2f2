"""What augmenting layers tell a trainer, so that the targets follow the inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from netkiln.tensor.core import Tensor


class Change(NamedTuple):
    """What a layer has done to the examples."""

    results: list[Tensor]
    follow: Callable[[Tensor, Tensor], Tensor]
    """From a target, or its weights, and the output to the target of the changed examples."""
    share: Tensor | None = None
    """The part of the loss that stays with the targets as they were, where examples are mixed."""


current: ContextVar[list[Change] | None] = ContextVar("netkiln.augmentation", default=None)


@contextmanager
def augmenting() -> Iterator[list[Change]]:
    """Collect the changes that are traced in a block."""
    token = current.set(changes := list[Change]())
    try:
        yield changes
    finally:
        current.reset(token)
