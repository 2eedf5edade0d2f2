"""What augmenting layers tell a trainer, so that the targets follow the inputs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from netkiln.tensor.core import Tensor


class Change(NamedTuple):
    """What a layer has done to the examples."""

    results: list[Tensor]
    follow: Callable[[Tensor, Tensor], Tensor]
    """From a target, or its weights, and the output to the target of the changed examples."""
    share: Tensor | None = None
    """The part of the loss that stays with the targets as they were, where examples are mixed."""


@dataclass
class Augmentation:
    is_on: bool
    changes: list[Change] = field(default_factory=list)


current: ContextVar[Augmentation | None] = ContextVar("netkiln.augmentation", default=None)


@contextmanager
def augmenting(is_on: bool = True) -> Iterator[list[Change]]:
    """Collect the changes that are traced in a block, or have a model train without any."""
    token = current.set(augmentation := Augmentation(is_on))
    try:
        yield augmentation.changes
    finally:
        current.reset(token)
