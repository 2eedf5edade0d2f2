"""An agent's environments, which are opened when they are needed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from netkiln.errors import ShapeError, UsageError
from netkiln.rl.batches import EnvBatch, OnTensors
from netkiln.rl.envs.base import Environment
from netkiln.rl.gymnasium_batches import Separate, Vector
from netkiln.rl.spaces import Spaces, gymnasium

TESTED_AT_ONCE = 10
"""The instances of an environment on tensors that play side by side, as they cost nothing."""


class EnvPool:
    """`source` gives `count` environments, or the `usual` number. Known `spaces` need none yet."""

    def __init__(
        self, source: Any, kwargs: Any, count: int | None, usual: int, spaces: Spaces | None
    ) -> None:
        if not isinstance(kwargs, Mapping | None):
            raise UsageError(f"env_kwargs is a dict of the environment's arguments: {kwargs!r}.")
        if _is_pair_of_spaces(source):
            source, spaces = None, spaces or Spaces.of(*source)
        self._source, self._kwargs, self._count, self._usual = source, kwargs, count, count or usual
        self._training = [] if spaces else [_opened(source, kwargs, count, usual)]
        self._testing: EnvBatch | None = None
        self.spaces = spaces or self._training[0].spaces

    @property
    def has_source(self) -> bool:
        return self._source is not None

    @property
    def is_open(self) -> bool:
        return bool(self._training)

    def training(self, workers: int = 1) -> list[EnvBatch]:
        """The environments of each worker."""
        while len(self._training) < workers:
            batch = self._open(self._source, self._kwargs, self._count)
            if any(map(batch.overlaps, self._training)):
                raise UsageError(
                    "Each worker needs environments of its own. Pass an id, or a function that "
                    "makes a new environment each time."
                )
            self._training.append(batch)
        return self._training

    @contextlib.contextmanager
    def testing(self, source: Any) -> Iterator[EnvBatch]:
        """Environments of `source`, or else of the task. Any that training uses start over."""
        if source is None:
            own = self._testing or self._open(self._source, self._kwargs, None, TESTED_AT_ONCE)
            batch = self._testing = own
        else:
            batch = self._open(source, None, None, TESTED_AT_ONCE)
        is_borrowed = source is None or any(source is x for x in batch.envs)
        for training in filter(batch.overlaps, self._training):
            training.lost_depth, training.is_running, is_borrowed = training.depth, False, True
        try:
            yield batch
        finally:
            if not is_borrowed:
                batch.close()

    def abandon(self) -> None:
        """Have training go on in new episodes. A compiled loop never stops halfway in a step."""
        for batch in self._training:
            batch.is_running &= isinstance(batch, OnTensors)

    def close(self) -> None:
        for batch in filter(None, [*self._training, self._testing]):
            batch.close()
        self._training = [x for x in self._training if isinstance(x, OnTensors)]
        self._testing = None

    def _open(self, source: Any, kwargs: Any, count: int | None, on_tensors: int = 0) -> EnvBatch:
        if source is None:
            raise UsageError(
                "This agent has no environment, as a file holds no code and spaces alone cannot "
                "be played. Pass one: nk.rl.load(path, env=...), or agent.evaluate(env=...)."
            )
        batch = _opened(source, kwargs, count, self._usual, on_tensors)
        if not batch.spaces.fit(self.spaces):
            raise ShapeError(
                f"The agent was built for {self.spaces}, but the environment has "
                f"{batch.spaces}. Give it the same spaces and wrappers."
            )
        return batch


def _opened(
    source: Any, kwargs: Any, count: int | None, usual: int, on_tensors: int = 0
) -> EnvBatch:
    """`count` environments, or the `usual` number, of an id or a function; or those given."""
    gym = gymnasium()
    is_recipe = isinstance(source, str) or callable(source)
    if kwargs and not is_recipe:
        raise UsageError("env_kwargs need an id or a function, not an environment that is made.")
    first = _made(source, kwargs) if is_recipe else source
    batch: EnvBatch
    if isinstance(first, Environment):
        batch = OnTensors([first] * (count or on_tensors or usual))
    elif isinstance(first, list | tuple) and first and isinstance(first[0], Environment):
        batch = OnTensors(first)
    elif isinstance(first, gym.vector.VectorEnv):
        batch = Vector(first)
    elif isinstance(first, gym.Env):
        others = (count or usual) - 1 if is_recipe else 0
        envs = [first, *(_made(source, kwargs) for _ in range(others))]
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise UsageError("The function must make a new environment each time it is called.")
        batch = Separate(envs)
    else:
        raise UsageError(
            'Expected an id such as "CartPole-v1", a Gymnasium environment, an nk.rl.Environment, '
            f"or a function that makes one, but got {first!r}."
        )
    if count not in (None, batch.count):
        raise UsageError(
            f"envs is {count}, but the environment given runs {batch.count}. Leave out envs, or "
            "pass a function that makes one environment."
        )
    return batch


def _made(source: Any, kwargs: Any) -> Any:
    if not isinstance(source, str):
        return source(**kwargs or {})
    try:
        return gymnasium().make(source, **kwargs or {})
    except (gymnasium().error.Error, TypeError) as error:
        raise UsageError(f"Cannot make the environment {source!r}: {error}") from None


def _is_pair_of_spaces(source: Any) -> bool:
    is_pair = isinstance(source, tuple) and len(source) == 2
    return is_pair and all(isinstance(x, gymnasium().Space) for x in source)
