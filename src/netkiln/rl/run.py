"""An agent's training as a whole, which one call of `learn` after another takes further."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from netkiln.checkpoint.variables import prefixed, under
from netkiln.errors import UsageError
from netkiln.rl.clock import Clock
from netkiln.rl.curve import SPEED, LearningCurve, arrays_of_curve, curve_from, progress_bar
from netkiln.rl.signals import Signals
from netkiln.support.arguments import whole_number
from netkiln.training.hooks import Saver, Writer

SIGNAL_STEPS = 1000

Advance = Callable[[int], object]
"""It trains for a short while, and for no more than about so many steps. With 0 it compiles."""


class Run:
    """Its clock, its signals and its curve, and the call that is in progress."""

    def __init__(self, seed: int) -> None:
        self.clock, self.signals, self.curve = Clock(seed), Signals(), LearningCurve()
        self.is_going = self.is_stopped = False
        self._goal = self._extensions = self._end = self._called_at = self._timed_from = 0
        self._seconds = 0.0

    @property
    def steps(self) -> int:
        return int(self.clock.steps.cell.item())

    def go(
        self,
        agent: object,
        advance: Advance,
        steps: int,
        total: int | None,
        callbacks: Iterable[Callable[[Any], object]],
        every: int,
        progress: bool,
    ) -> None:
        """The arguments from `steps` on are those of `Agent.learn`."""
        start, end = self.steps, self.steps + whole_number("steps", steps, 0)
        whole_number("every", every)
        callbacks = [callbacks] if callable(callbacks) else list(callbacks)
        if not all(map(callable, callbacks)):
            raise UsageError(f"Callbacks are functions of the agent, but got {callbacks!r}.")
        callbacks.sort(key=lambda x: isinstance(x, Writer) + isinstance(x, Saver))
        self._plan(start, end, total)
        self.is_going, self.is_stopped, self._end, self._called_at = True, False, end, start
        try:
            if not steps:
                advance(0)
            with progress_bar(progress, steps, self.curve) as show:
                while not self._is_over():
                    now = self.steps
                    self._timed(advance, min(end - now, every - now % every if callbacks else end))
                    show(self.steps - start)
                    if self.is_due(every):
                        for callback in callbacks:
                            callback(agent)
                        self._called_at = self.steps
        finally:
            self.is_going = False

    def is_due(self, every: int) -> bool:
        return self._is_over() or self.steps // every > self._called_at // every

    def add_episode(self, steps: int, score: float, length: int) -> None:
        self.curve.steps.append(steps)
        self.curve.returns.append(score)
        self.curve.lengths.append(length)

    def values(self) -> dict[str, Any]:
        """What `resume` takes."""
        return {
            "steps": self.steps,
            "ticks": self.clock.ticks.cell.item(),
            "plan": [self._goal, self._extensions, self.clock.horizon.cell.item()],
            "signals": {name: x.numpy().tolist() for name, x in self.signals.totals.items()},
            **prefixed("curve.", arrays_of_curve(self.curve)),
        }

    def resume(self, values: Mapping[str, Any]) -> None:
        numbers = values["steps"], values["ticks"], *values["plan"]
        steps, ticks, self._goal, self._extensions, horizon = (
            whole_number("A count of steps", x, 0) for x in numbers
        )
        self.clock.steps.assign(steps)
        self.clock.ticks.assign(ticks)
        self.clock.horizon.assign(horizon)
        for name, total in values["signals"].items():
            self.signals.total(name).assign(total)
        self.curve, self._timed_from = curve_from(under("curve.", values)), steps

    def _plan(self, start: int, end: int, total: int | None) -> None:
        """Set where schedules end. A run that was extended k times may take k - 1 more such calls.

        So a second call ends the schedules, and a loop of calls keeps them near their middle.
        """
        if total is not None:
            if total != self._goal and whole_number("total", total) <= start < end:
                raise UsageError(f"total counts the whole run, which has {start:,} steps already.")
            if whole_number("total", total) < end - start:
                raise UsageError(
                    f"total counts the whole run, so it cannot be below {end - start}."
                )
            self._goal, self._extensions = total, 0
            self.clock.horizon.assign(total)
        elif end > max(self._goal, start):
            self._goal, self._extensions = end, self._extensions + (self._goal > 0)
            self.clock.horizon.assign(end + min(max(self._extensions - 1, 0) * (end - start), end))

    def _is_over(self) -> bool:
        return self.is_stopped or self.steps >= self._end

    def _timed(self, advance: Advance, most: int) -> None:
        """Advance, but no further than to the next point at which signals are recorded."""
        before, start = self.steps, time.perf_counter()
        advance(min(most, SIGNAL_STEPS - before % SIGNAL_STEPS))
        self._seconds += time.perf_counter() - start
        now = self.steps
        is_due = now // SIGNAL_STEPS > before // SIGNAL_STEPS or now >= self._end
        if is_due and (means := self.signals.take_means()):  # the speed must include an update
            self.curve.record(now, means | {SPEED: (now - self._timed_from) / self._seconds})
            self._seconds, self._timed_from = 0.0, now
