"""Asynchronous advantage actor-critic (Mnih et al., 2016)."""

from __future__ import annotations

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import ClassVar

from netkiln.config import settings
from netkiln.rl.a2c import A2C
from netkiln.rl.rollouts import Collector

STEPS_BETWEEN_MEETINGS = 1000
"""The workers meet so that callbacks and the rate change while nothing else does."""


@dataclass(eq=False, repr=False, kw_only=True)
class A3C(A2C):
    """`A2C` in `workers` threads, each with 4 environments, that update one network concurrently.

    No worker waits for another's update, so a seed does not make a run repeat exactly. It is faster
    than `A2C` only where environments wait, or compute without Python's lock.
    """

    _is_concurrent: ClassVar[bool] = True
    _usual_envs: ClassVar[int] = 4

    workers: int = 4
    rollout: int = 10

    def _build(self) -> None:
        self._check(counts="workers")
        super()._build()
        if self._task.is_open:
            self._task.training(self.workers)

    def _advance(self, most: int) -> None:
        unclaimed, counting = min(most, STEPS_BETWEEN_MEETINGS), threading.Lock()

        def work(collector: Collector) -> None:
            nonlocal unclaimed, most
            with settings(threads=1):  # the workers are the threads
                while True:
                    with counting:
                        claim = min(most, self.rollout * collector.environments.count)
                        if unclaimed <= 0:
                            return
                        unclaimed, most = unclaimed - claim, most - claim
                    rollout = self._round(collector, claim)
                    with counting:
                        self._finish(rollout)

        with ThreadPoolExecutor(self.workers, "netkiln-worker") as pool:
            collectors = self._running_collectors(self.workers)
            jobs = [pool.submit(contextvars.copy_context().run, work, x) for x in collectors]
        for job in jobs:
            job.result()
