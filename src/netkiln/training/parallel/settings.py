"""`DataParallel`, and whether a call of `fit` is one of several."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from netkiln.errors import UsageError
from netkiln.support.arguments import real_number, whole_number

if TYPE_CHECKING:
    from netkiln.training.parallel.group import Group

TIMEOUT = 300.0


@dataclass(frozen=True, kw_only=True)
class DataParallel:
    """How the processes that torchrun started share a `fit`. A lone process trains as ever.

    Args:
        sharded: Whether each passes its own data. Otherwise all pass the same, and share batches.
        average_every: Take so many steps alone, then average the weights. None sums gradients.
        timeout: The seconds after which a worker that keeps the others waiting is an error.
    """

    sharded: bool = False
    average_every: int | None = None
    timeout: float = TIMEOUT

    def __post_init__(self) -> None:
        if self.average_every is not None:
            whole_number("average_every", self.average_every)
        real_number("timeout", self.timeout, 1)


@dataclass(frozen=True, kw_only=True)
class Joined(DataParallel):
    """For workers that have found each other in some other way. A group serves for one `fit`."""

    group: Group


def group_for(settings: DataParallel | None) -> Group | None:
    """The workers that share this call of `fit`, if there are several."""
    if isinstance(settings, Joined):
        return settings.group
    if settings is None or os.environ.get("WORLD_SIZE", "1") == "1":
        return None
    from netkiln.training.parallel.group import launched_group

    return launched_group(settings.timeout)


def chosen(parallel: DataParallel | bool | None) -> DataParallel | None:
    """Other launchers set WORLD_SIZE too, for jobs of any kind, so only torchrun counts unasked."""
    if parallel is None:
        parallel = "TORCHELASTIC_RUN_ID" in os.environ
    if isinstance(parallel, bool):
        return DataParallel() if parallel else None
    if not isinstance(parallel, DataParallel):
        raise UsageError(f"parallel is an nk.DataParallel(...), True or False, not {parallel!r}.")
    return parallel
