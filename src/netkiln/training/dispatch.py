"""How the steps of `fit` are issued: singly, in native loops, on a device, or from threads."""

from __future__ import annotations

import contextvars
import copy
import functools
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any, TypeAlias

from netkiln import config, engines
from netkiln.data.batches import Source, TablePass
from netkiln.data.blocks import Block, Pace
from netkiln.data.feed import Batch
from netkiln.errors import UsageError
from netkiln.ir.graph import Array
from netkiln.jit.queues import BatchedCalls, DeviceQueue, sweep
from netkiln.support.interrupts import Hold
from netkiln.training.hooks import wants_steps
from netkiln.training.programs import Programs
from netkiln.training.sources import FitOptions
from netkiln.training.state import MetricAccumulator
from netkiln.training.truncation import Chunk

Loop: TypeAlias = Callable[[Callable[[], Any]], None]
"""The step loop. It calls a function that takes a step and gives the loss, or None at the end."""


class Dispatcher:
    """Takes each step in a call of its own, in a process that has no others to agree with."""

    is_distributed, worker = False, (0, 1)

    def __init__(self, programs: Programs, options: FitOptions) -> None:
        self.programs, self.options, self.state = programs, options, programs.state
        self.hold = Hold()
        self._gives_more = bool(options.truncate) or self.state.scores.keeps_values

    def sources(self) -> tuple[Source, Source | None]:
        """This process's data to train on, and any to validate on."""
        return self.options.sources(
            self.programs.training_feed, self.programs.feed, self.state.seed
        )

    def prepare(self, weighted: tuple[int, ...]) -> None:
        """Choose the programs, given the targets that have class weights."""
        programs, truncates = self.programs, bool(self.options.truncate)
        are_alike = bool(programs.binding.terms) and self.options.has_arrays and not truncates
        settings = Programs.fit_step, weighted, truncates, self.options.workers > 1, are_alike
        self._carried = programs.carrier.arguments if truncates and programs.carrier else []
        self._fresh = programs.compiled(*settings, worker=self.worker)
        self._resumed = programs.compiled(*settings, extra=self._carried, worker=self.worker)

    def grouped(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """These batches, of which none is taken yet, in the form that is fastest to run."""
        return batches

    def run(self, loop: Loop, batches: Iterator[Batch]) -> bool:
        """Run the step loop on the batches of an epoch, and give whether it was not stopped."""
        loop(functools.partial(self._take, batches))
        return not self.state.stopping

    def should_stop(self) -> bool:
        """Between epochs: whether the run is to end."""
        return self.state.stopping

    def total(self, own: Array) -> Array:
        """The sum of an array over all processes."""
        return own

    def pool(self, scores: MetricAccumulator) -> None:
        """Add what the other processes have scored."""

    def _take(self, batches: Iterator[Batch]) -> Any:
        if self.state.stopping or (batch := next(batches, None)) is None:
            return None
        if self._gives_more:
            return self._step_and_keep(batch)
        return self._fresh.step_for(batch).run(batch)

    def _step_and_keep(self, batch: Batch) -> Any:
        state = self.state
        has_all = bool(state.carried) and all(x.name in state.carried for x in self._carried)
        resumes = isinstance(batch, Chunk) and has_all
        step = (self._resumed if resumes else self._fresh).step_for(batch)
        carried = [state.carried[x.name] for x in self._carried if resumes]
        with self.hold:
            loss, kept, state.carried = step.run([*batch, *carried])
            state.scores.keep(kept)
        return loss


class Sweeping(Dispatcher):
    """Lets native code take all the steps of a block of batches, as nobody reads the losses."""

    def __init__(self, programs: Programs, options: FitOptions) -> None:
        super().__init__(programs, options)
        self._pace_of = functools.cache(Pace)

    def grouped(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        if isinstance(batches, TablePass):
            return self._pace_of(batches.table).blocks(batches.epoch, batches.done)
        return batches

    def _take(self, batches: Iterator[Batch]) -> Any:
        if self.state.stopping or (batch := next(batches, None)) is None:
            return None
        step = self._fresh.step_for(batch)
        if not isinstance(batch, Block):
            return step.run(batch)
        sweep(step, batch, batch.length, self.state.steps.cell.item())
        return math.nan


class Queued(Dispatcher):
    """Lets a device work while the next batches are sent to it, as nobody reads the losses."""

    def run(self, loop: Loop, batches: Iterator[Batch]) -> bool:
        with DeviceQueue() as queue:
            loop(functools.partial(self._enqueue, queue, self._numbered(batches)))
        return not self.state.stopping

    def _numbered(self, batches: Iterator[Batch]) -> Iterator[tuple[int, Batch]]:
        """Queued calls are ahead of the count of steps, so each brings the number of its draws."""
        return enumerate(batches, self.state.steps.cell.item())

    def _enqueue(self, queue: DeviceQueue | BatchedCalls, numbered: Iterator[Any]) -> float | None:
        if self.state.stopping or (item := next(numbered, None)) is None:
            return None
        number, batch = item
        step = self._fresh.step_for(batch)
        if self._gives_more:
            self.state.scores.keep(step.run(batch, number)[1])
        else:
            queue.add(step, batch, number)
        return math.nan


class Threaded(Queued):
    """Runs the loop in several threads, which take batches from one source and update at once.

    After an error or Ctrl-C, each ends the batches that it holds, and takes no more.
    """

    def run(self, loop: Loop, batches: Iterator[Batch]) -> bool:
        if not self.options.has_arrays:  # an iterable may fill the same arrays for each batch
            batches = map(copy.deepcopy, batches)
        source, taking, ended = self._numbered(batches), threading.Lock(), threading.Event()

        def take() -> tuple[int, Batch] | None:
            with taking:
                return None if ended.is_set() else next(source, None)

        def work() -> None:
            with config.settings(threads=1):  # the workers are the threads
                queue = BatchedCalls()
                loop(functools.partial(self._enqueue, queue, iter(take, None)))
                queue.flush()

        workers = self.options.workers
        pool = ThreadPoolExecutor(workers, "netkiln-worker")
        try:
            with self.hold:
                jobs = [pool.submit(contextvars.copy_context().run, work) for _ in range(workers)]
            wait(jobs, return_when=FIRST_EXCEPTION)
        finally:
            with self.hold:
                ended.set()
                pool.shutdown()
        for job in jobs:
            job.result()
        return not self.state.stopping


def dispatcher_for(programs: Programs, options: FitOptions) -> Dispatcher:
    """The one for a run in a single process."""
    by_step = [f"{type(x).__name__} by step" for x in options.callbacks if wants_steps(x)]
    needs_order = ["truncate"] if options.truncate else by_step
    if options.workers > 1:
        if needs_order:
            raise UsageError(
                f"With workers={options.workers} the steps have no order, which {needs_order[0]} "
                "needs. Use one worker."
            )
        return Threaded(programs, options)
    if needs_order or programs.state.scores.keeps_values:
        return Dispatcher(programs, options)
    if engines.is_on_device():
        return Queued(programs, options)
    return (Sweeping if config.current().engine == "native" else Dispatcher)(programs, options)
