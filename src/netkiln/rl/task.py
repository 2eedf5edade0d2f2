"""An agent's environments, which are opened when they are needed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from netkiln.errors import ShapeError, UsageError
from netkiln.rl.environments import Environments, opened
from netkiln.rl.spaces import Spaces


class EnvPool:
    """`source` gives `count` environments, or the `usual` number. Known `spaces` need none yet."""

    def __init__(self, source: Any, count: int | None, usual: int, spaces: Spaces | None) -> None:
        self._source, self._count, self._usual = source, count, count or usual
        self._training = [] if spaces else [opened(source, count, usual)]
        self._testing: Environments | None = None
        self.spaces = spaces or self._training[0].spaces

    @property
    def is_open(self) -> bool:
        return bool(self._training)

    def training(self, workers: int = 1) -> list[Environments]:
        """The environments of each worker."""
        while len(self._training) < workers:
            environments = self._open(self._source, self._count)
            if any(map(environments.overlaps, self._training)):
                raise UsageError(
                    "Each worker needs environments of its own. Pass an id, or a function that "
                    "makes a new environment each time."
                )
            self._training.append(environments)
        return self._training

    @contextlib.contextmanager
    def testing(self, source: Any) -> Iterator[Environments]:
        """Environments of `source`, or else of the task. Any that training uses start over."""
        if source is None:
            environments = self._testing = self._testing or self._open(self._source, None)
        else:
            environments = self._open(source, None)
        is_borrowed = source is None or source is environments.envs[0]
        for training in filter(environments.overlaps, self._training):
            training.is_running, is_borrowed = False, True
        try:
            yield environments
        finally:
            if not is_borrowed:
                environments.close()

    def abandon(self) -> None:
        """Have training go on in new episodes."""
        for environments in self._training:
            environments.is_running = False

    def close(self) -> None:
        for environments in filter(None, [*self._training, self._testing]):
            environments.close()
        self._training, self._testing = [], None

    def _open(self, source: Any, count: int | None) -> Environments:
        if source is None:
            raise UsageError(
                "A file holds no code, so this agent has no environment. Pass one: "
                "nk.rl.load(path, env=...)."
            )
        environments = opened(source, count, self._usual)
        if environments.spaces != self.spaces:
            raise ShapeError(
                f"The agent was built for {self.spaces}, but the environment has "
                f"{environments.spaces}. Give it the same spaces and wrappers."
            )
        return environments
