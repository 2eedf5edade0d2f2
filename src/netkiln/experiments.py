"""The work of `netkiln train`: an agent for each seed, in a folder that later runs go on from."""

from __future__ import annotations

import dataclasses
import difflib
import io
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from netkiln import rl
from netkiln.errors import FormatError, UsageError
from netkiln.population import Population
from netkiln.rl.agent import Agent
from netkiln.rl.callbacks import Checkpoint
from netkiln.rl.curve import LearningCurves
from netkiln.rl.envs import Environment
from netkiln.serialization import dumps, loads, reading
from netkiln.serialization.kinds import checked
from netkiln.support.arguments import look_up, whole_number
from netkiln.support.disk import explained, make_folder, write_whole
from netkiln.training.logs import COLUMNS, Cursor, csv_lines

INDEX, TABLE, PLOT, VERSION = "experiment.json", "curves.csv", "curves.png", 1
AGENTS = ("PPO", "A2C", "A3C", "DQN", "QRDQN", "SAC", "TD3")
EVALUATION = "evaluation"
_FORM = {"version": int, "arguments": [str]}


@dataclass(frozen=True)
class Experiment:
    """The agent of the seed k is kept as k.nk. `env` and `agent` are names."""

    folder: Path
    env: str
    agent: str
    settings: Mapping[str, Any]
    env_kwargs: Mapping[str, Any]

    def run(self, steps: int, seeds: int, *, episodes: int, seconds: float) -> dict[int, Agent]:
        """Train each of the first `seeds` to `steps`, and give all the folder's agents by seed."""
        for name, count in {"--steps": steps, "--seeds": seeds, "--episodes": episodes}.items():
            whole_number(name, count)
        kind, task = self._kind(), self._task()
        has_replay = issubclass(kind, rl.OffPolicy)
        checkpoint = Checkpoint(self.folder, seconds=seconds, replay=has_replay)
        saved = self._saved_seeds()
        agents = {
            seed: rl.load(self._path(seed), **task)
            if seed in saved
            else kind(**task, seed=seed, **self.settings)
            for seed in sorted({*saved, *range(seeds)})
        }
        self._claim(is_new=not saved)
        try:
            waiting = {i: x for i, x in agents.items() if i < seeds and x.steps < steps}
            if waiting:
                self._learn(waiting, steps, checkpoint)
            for seed, agent in agents.items():
                signal = agent.curve.signals.get(EVALUATION)
                if not signal or signal.steps[-1] != agent.steps:
                    agent.curve.record(agent.steps, {EVALUATION: agent.evaluate(episodes).mean()})
                    agent.save(self._path(seed), replay=has_replay)
        finally:
            for agent in agents.values():
                agent.close()
        return agents

    def report(self, agents: Mapping[int, Agent]) -> None:
        """Write the table and the plot, unless they are up to date."""
        rows = [(seed, *row) for seed, x in agents.items() for row in Cursor().advance(x.curve)]
        data, table, plot = (
            csv_lines([("seed", *COLUMNS), *rows]),
            self.folder / TABLE,
            self.folder / PLOT,
        )
        with explained(f"Cannot replace the table and the plot in {str(self.folder)!r}"):
            is_stale = not table.exists() or table.read_bytes() != data
            if is_stale:
                plot.unlink(missing_ok=True)
        if is_stale:
            write_whole(table, data)
        if not plot.exists():
            curves = LearningCurves(x.curve for x in agents.values())
            figure = (curves if len(curves) > 1 else curves[0]).plot()
            figure.suptitle(f"{self._kind().__name__} on {self.env}", parse_math=False)
            figure.savefig(picture := io.BytesIO(), format="png")
            _close(figure)
            write_whole(plot, picture.getvalue())

    def _learn(self, agents: Mapping[int, Agent], steps: int, checkpoint: Checkpoint) -> None:
        population = Population(agents.values())
        each = [
            {
                "steps": steps - x.steps,
                "callbacks": [dataclasses.replace(checkpoint, path=self._path(seed))],
            }
            for seed, x in agents.items()
        ]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Of the \d+ agents")  # it is raised below
            population.learn(steps, total=steps, each=each)
        for number, error in population.errors.items():
            error.add_note(
                f"That was the seed {list(agents)[number]}. Those without errors are saved."
            )
            raise error

    def _kind(self) -> type[Agent]:
        built_in = [getattr(rl, name) for name in AGENTS]
        own = [x for x in _subclasses(Agent) if not x.__module__.startswith("netkiln.")]
        kinds = {x.__name__.lower(): x for x in [*own, *built_in]}
        kind: type[Agent] = look_up("agent", self.agent.lower(), kinds)
        settings = {x.name: x for x in dataclasses.fields(kind) if x.init}
        for name in self.settings:
            if name in ("env", "env_kwargs", "seed"):
                raise UsageError(f"--set cannot give {name}. Use ENV, --env-kwargs or --seeds.")
            look_up(f"setting of {kind.__name__}", name, settings)
        return kind

    def _task(self) -> dict[str, Any]:
        """The agent's arguments `env` and `env_kwargs`."""
        compiled = {x.__name__: x for x in _subclasses(Environment)}
        if self.env not in compiled:
            if "-" not in self.env and difflib.get_close_matches(self.env, compiled, cutoff=0.8):
                look_up("environment", self.env, compiled)
            return {"env": self.env, "env_kwargs": dict(self.env_kwargs) or None}
        try:
            return {"env": compiled[self.env](**self.env_kwargs)}
        except TypeError as error:
            raise UsageError(f"Cannot make the environment {self.env!r}: {error}.") from None

    def _arguments(self) -> list[str]:
        """What tells one experiment from another."""
        return [
            self.env,
            f"--agent {self.agent.lower()}",
            *(f"--set {name}={x!r}" for name, x in sorted(self.settings.items())),
            *(f"--env-kwargs {name}={x!r}" for name, x in sorted(self.env_kwargs.items())),
        ]

    def _path(self, seed: int) -> Path:
        return self.folder / f"{seed}.nk"

    def _saved_seeds(self) -> list[int]:
        """Those that have a file, if the folder is this experiment's or free."""
        name, index = repr(str(self.folder)), self.folder / INDEX
        seeds = [
            int(x.stem) for x in self.folder.glob("*.nk") if re.fullmatch("0|[1-9][0-9]*", x.stem)
        ]
        if not (seeds or (self.folder / TABLE).exists() or (self.folder / PLOT).exists()):
            return []
        if not index.exists():
            raise UsageError(
                f"The folder {name} has agents or curves that netkiln train did not write, and "
                "would lose them. Choose another --out."
            )
        with explained(f"Cannot read {str(index)!r}"):
            text = index.read_bytes()
        with reading(repr(str(index))):
            found = checked(INDEX, loads(text), _FORM)
            if found["version"] != VERSION:
                raise FormatError("It is of another format version. Upgrade to a newer netkiln.")
        if list(found["arguments"]) != self._arguments():
            raise UsageError(
                f"The folder {name} holds another experiment: {' '.join(found['arguments'])}. This "
                f"one is {' '.join(self._arguments())}. Choose another --out."
            )
        return seeds

    def _claim(self, is_new: bool) -> None:
        make_folder(self.folder)
        if is_new:
            index = {"version": VERSION, "arguments": self._arguments()}
            write_whole(self.folder / INDEX, dumps(index).encode())
        for name in ("[0-9]*.nk", INDEX, TABLE, PLOT):  # what a kill left of a write
            for leftover in self.folder.glob(f".{name}.????????.tmp"):
                with suppress(OSError):
                    leftover.unlink()


def _subclasses(base: Any) -> list[Any]:
    return [x for kind in base.__subclasses__() for x in (kind, *_subclasses(kind))]


def _close(figure: Any) -> None:
    from matplotlib import pyplot

    pyplot.close(figure)
