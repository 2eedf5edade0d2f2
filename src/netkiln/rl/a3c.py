"""Asynchronous advantage actor-critic (Mnih et al., 2016)."""

import contextvars
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar

from netkiln.config import settings
from netkiln.rl.a2c import A2C
from netkiln.rl.batches import EnvBatch
from netkiln.rl.clock import Clock
from netkiln.rl.loops import Loop
from netkiln.support.arguments import Count
from netkiln.support.interrupts import holding_interrupts


@dataclass(eq=False, repr=False, kw_only=True)
class A3C(A2C):
    """`A2C` in `workers` threads that update one network concurrently.

    Each usually has 4 environments and rollouts of 10 steps. No worker waits for another's update,
    so a seed does not make a run repeat exactly. It is faster than `A2C` only where environments
    wait, or compute without Python's lock.
    """

    _is_concurrent: ClassVar[bool] = True
    _usual_envs: ClassVar[int] = 4
    _usual_rollout: ClassVar[int] = 10

    workers: Count = 4

    def _prepare(self) -> None:
        super()._prepare()
        self._crew: list[A3C] = []
        if self._task.is_open:
            self._task.training(self.workers)

    def _advance(self, most: int) -> None:
        """The workers meet after these steps, so that callbacks run while nothing else does."""
        self._crew = self._crew or [self._worker(number) for number in range(self.workers)]
        batches, clock = self._task.training(self.workers), self._clock
        loops = list(map(A3C._running, self._crew, batches))
        self._has_masks, start, episodes = batches[0].has_masks, self.steps, list[Any]()

        def work(loop: Loop, envs: EnvBatch) -> None:
            loop.collector.clock.steps.assign(start)
            loop.collector.clock.ticks.assign(clock.ticks.numpy())
            with settings(threads=1):  # the workers are the threads
                loop.run(envs, math.ceil(most / self.workers), lambda *x: episodes.append(x))

        with holding_interrupts() as hold, hold:
            with ThreadPoolExecutor(self.workers, "netkiln-worker") as pool:
                context = contextvars.copy_context
                jobs = [pool.submit(context().run, work, x, y) for x, y in zip(loops, batches)]
            self._count([loop.collector.clock for loop in loops], episodes)
        for job in jobs:
            job.result()

    def _count(self, clocks: list[Clock], episodes: list[tuple[int, float, int]]) -> None:
        """Add up what the workers did. Each counted on from the agent's steps."""
        start = self.steps
        taken = sum(x.steps.cell.item() - start for x in clocks)
        self._clock.steps.assign(start + taken)
        self._clock.ticks.assign(max(x.ticks.cell.item() for x in clocks))
        for steps, score, length in sorted(episodes):
            self._run.add_episode(start + min((steps - start) * self.workers, taken), score, length)

    def _worker(self, number: int) -> "A3C":
        """The agent again, on the same weights, with a clock and a rollout of its own."""
        worker, clock = object.__new__(type(self)), Clock(self._seed, number)
        clock.horizon = self._clock.horizon
        vars(worker).update(vars(self), _clock=clock)
        return worker
