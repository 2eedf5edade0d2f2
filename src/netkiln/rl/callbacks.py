"""The callbacks that only agents have. `Checkpoint` and `TensorBoard` are those of `fit`."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from netkiln.errors import UsageError
from netkiln.support.arguments import real_number, whole_number
from netkiln.support.disk import PathLike, checked_path, make_folder
from netkiln.training.callbacks import Checkpoint, TensorBoard, destination, for_member
from netkiln.training.hooks import Writer
from netkiln.training.logs import update_csv
from netkiln.training.saving import check_suffix

if TYPE_CHECKING:
    from netkiln.rl.agent import Agent

__all__ = ["CSVLog", "Checkpoint", "Evaluate", "TensorBoard"]


@dataclass(frozen=True)
class Evaluate:
    """A callback that plays episodes of best actions, and records their mean return on the curve.

    Args:
        episodes, env: As for `agent.evaluate`.
        every: The steps between evaluations. The end of `learn` has one too.
        best: A path that keeps the agent with the highest score on its curve, the latest of equals.
        stop_at: A score that ends the run.
        name: That of the signal.

    >>> agent = nk.rl.PPO("CartPole-v1", seed=0)
    >>> curve = agent.learn(1024, callbacks=[nk.rl.Evaluate(3)], progress=False)
    >>> curve.signals["evaluation"].steps
    [1024]
    """

    episodes: int = 10
    _: KW_ONLY
    every: int = 10_000
    env: Any = None
    best: PathLike | None = None
    stop_at: float | None = None
    name: str = "evaluation"

    def __post_init__(self) -> None:
        whole_number("episodes of Evaluate", self.episodes)
        whole_number("every of Evaluate", self.every)
        if self.stop_at is not None:
            real_number("stop_at of Evaluate", self.stop_at)
        if self.best is not None:
            check_suffix(self.best)

    def __call__(self, agent: Agent) -> None:
        earlier = agent.curve.signals.get(self.name)
        if not agent.is_due(self.every) or (earlier and earlier.steps[-1] == agent.steps):
            return
        score = float(agent.evaluate(self.episodes, env=self.env).mean())
        mark = max([-math.inf, *(earlier.values if earlier else ())])  # it passes over NaN
        agent.curve.record(agent.steps, {self.name: score})
        if self.best is not None:
            path = checked_path(self.best)
            if score >= mark or not path.exists():
                self._save(agent, path)
        if self.stop_at is not None and score >= self.stop_at:
            agent.stop()

    def _save(self, agent: Agent, path: Path) -> None:
        try:
            make_folder(path.parent)
            agent.save(path)
        except BaseException:  # a best that is in no file must not bar the next one
            signal = agent.curve.signals[self.name]
            del signal.steps[-1], signal.values[-1]
            if not signal.steps:
                del agent.curve.signals[self.name]
            raise


@dataclass(frozen=True)
class CSVLog(Writer):
    """A callback that keeps an agent's curve in a CSV file, with the columns step, name and value.

    Args:
        path: The file. It comes to hold this agent's whole curve, and nothing else.
    """

    path: PathLike
    steps = None

    def __post_init__(self) -> None:
        checked_path(self.path)

    def __call__(self, agent: Agent) -> None:
        update_csv(agent, checked_path(self.path))

    def on_fit_begin(self, trainer: Any) -> None:
        raise UsageError("CSVLog is for agents. After fit, write pandas.DataFrame(history).to_csv.")


def for_agent(callback: Any, number: int) -> Any:
    """The callback for one member of a population, with paths of its own."""
    if isinstance(callback, Evaluate) and callback.best is not None:
        return replace(callback, best=_numbered(callback.best, number))
    if isinstance(callback, CSVLog):
        return replace(callback, path=_numbered(callback.path, number))
    return for_member(callback, number)


def exclusive_to(callback: Any) -> list[object]:
    """What it writes to or steps, which two agents cannot share."""
    if isinstance(callback, Evaluate):
        paths = [] if callback.best is None else [checked_path(callback.best).resolve()]
        return [*paths, *([callback.env] if hasattr(callback.env, "np_random") else [])]
    if isinstance(callback, CSVLog):
        return [checked_path(callback.path).resolve()]
    return [destination(callback)] if isinstance(callback, Writer) else []


def _numbered(path: PathLike, number: int) -> Path:
    file = checked_path(path)
    return file.parent / f"{file.stem}-{number}{file.suffix}"
