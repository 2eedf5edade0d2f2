"""`Population`: many trainers or agents, whose runs take place side by side on all cores."""

from __future__ import annotations

import contextvars
import inspect
import threading
import warnings
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from netkiln import config
from netkiln.data.batches import is_loader
from netkiln.engines.native.runner import shared_code
from netkiln.errors import FormatError, UsageError
from netkiln.serialization import dumps, loads, reading
from netkiln.serialization.kinds import checked
from netkiln.support.arguments import look_up, true_or_false, whole_number
from netkiln.support.disk import PathLike, checked_path, explained, write_whole
from netkiln.support.interrupts import holding_interrupts
from netkiln.training.callbacks import Checkpoint, destination, for_member, has_saved_best
from netkiln.training.feeds import TrainingFeed
from netkiln.training.history import REFRESH_SECONDS, History, ProgressBar
from netkiln.training.hooks import Observer, Writer, in_running_order
from netkiln.training.saving import check_savable
from netkiln.training.sharing import SharedTraces, shared_traces
from netkiln.training.trainer import Trainer, state_of

if TYPE_CHECKING:
    from netkiln.rl.curve import LearningCurves

INDEX, VERSION = "population.json", 1
_FORM = {"version": int, "kind": str, "starts": [int], "goals": [int], "ended": [int]}


class Population(Sequence[Any]):
    """A list of trainers, or of agents, that run side by side. Each ends as it would alone.

    A member that fails stops by itself. Then there is a warning, and `errors` has its exception
    under its number. Only if all members fail is the first exception raised.

    Args:
        members: All `nk.Trainer`s or all agents. They may share only weights that are frozen.

    >>> models = [nk.Sequential(nk.Input(C=4), nk.Dense(1), seed=seed) for seed in range(3)]
    >>> population = nk.Population([nk.Trainer(model, "mse") for model in models])
    >>> histories = population.fit(np.ones((64, 4)), np.ones(64), epochs=2, progress=False)
    >>> [len(history["loss"]) for history in histories], population.errors
    ([2, 2, 2], {})
    """

    def __init__(self, members: Iterable[Any]) -> None:
        self._members = list(members) if isinstance(members, Iterable) else []
        self._has_trainers = all(isinstance(x, Trainer) for x in self._members)
        if not self._members or not (self._has_trainers or _are_agents(self._members)):
            raise UsageError(
                "A population takes a list of one or more nk.Trainers, or of agents, but got "
                f"{self._members or members!r}."
            )
        _refuse_shared([[x] for x in self], "are the same object. Make one for each.")
        self.errors: dict[int, Exception] = {}
        # Of the latest run: each member's first and last epoch or step, and who came to an end.
        self._starts, self._goals, self._ended = list[int](), list[int](), set[int]()
        self._is_running = self._is_stopped = False

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, index: Any) -> Any:
        return self._members[index]

    def __repr__(self) -> str:
        return f"Population({len(self)} {self._kind})"

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        *,
        each: Iterable[Mapping[str, Any]] | None = None,
        resume: bool = False,
        progress: bool = True,
        **arguments: Any,
    ) -> list[History]:
        """Fit every trainer, and give their histories.

        Args:
            x, y, **arguments: Those of `Trainer.fit`. A `Checkpoint` here saves the population.
            each: For each member, a dict of arguments that it gets in place of those.
            resume: Finish the latest fit: count `epochs` from its start. Early stops are final.
            progress: Whether to show a bar on a terminal or in a notebook.
        """
        if not self._has_trainers:
            raise UsageError("This is a population of agents. Write population.learn(steps).")
        callbacks = in_running_order(arguments.get("callbacks"))
        checkpoints = [c for c in callbacks if isinstance(c, Checkpoint)]
        arguments["callbacks"] = [c for c in callbacks if not isinstance(c, Checkpoint)]
        calls = self._calls(Trainer.fit, {"x": x, "y": y, "epochs": 1} | arguments, each)
        for number, call in enumerate(calls):
            if call["x"] is None:
                raise UsageError(f"Member {number} has no data. Pass x and y, or put them in each.")
            if call.get("parallel"):
                raise UsageError("A population runs in one process. Leave out parallel.")
            own = in_running_order(call["callbacks"])
            own += [for_member(checkpoint, number) for checkpoint in checkpoints]
            call |= {"parallel": False, "callbacks": own}
        _check_independent(self._members, calls)
        for trainer in self if checkpoints else ():
            check_savable(state_of(trainer))
        self._begin(calls, "epochs", resume)
        for checkpoint in checkpoints:  # so that the folder is whole before every member has run
            kept = [i for i, x in enumerate(self) if has_saved_best(for_member(checkpoint, i), x)]
            self._write(checkpoint.path, kept)
        halt = _Halt()

        def fit(trainer: Trainer, call: dict[str, Any]) -> None:
            trainer.history = History()  # lest one that fails at once show an earlier fit's
            call["callbacks"].insert(0, halt)
            trainer.fit(**call)

        self._run(fit, calls, "epochs", progress, halt.is_due)
        return [trainer.history for trainer in self]

    def learn(
        self,
        steps: int,
        *,
        each: Iterable[Mapping[str, Any]] | None = None,
        resume: bool = False,
        progress: bool = True,
        **arguments: Any,
    ) -> LearningCurves:
        """Let every agent learn, and give a list of their curves, whose `plot` shows them together.

        Args:
            steps, **arguments: Those of `agent.learn`. A `Checkpoint` here saves the population,
                and the logs and best agents of the other callbacks get the members' numbers.
            each, resume, progress: As for `fit`.
        """
        if self._has_trainers:
            raise UsageError("This is a population of trainers. Write population.fit(x, y).")
        from netkiln.rl.callbacks import exclusive_to, for_agent
        from netkiln.rl.curve import LearningCurves

        common = _listed(arguments.pop("callbacks", ()))
        checkpoints = [x for x in common if isinstance(x, Checkpoint)]
        calls = self._calls(self[0].learn, {"steps": steps} | arguments, each)
        _refuse_shared(
            [[x.env] if hasattr(x.env, "close") and not callable(x.env) else [] for x in self],
            "have the same environment. Pass its id, or a function that makes one.",
        )
        for number, call in enumerate(calls):
            given = [for_agent(x, number) for x in (checkpoints if "callbacks" in call else common)]
            call["callbacks"] = _listed(call.get("callbacks", ())) + given
        _refuse_shared(
            [[x for own in call["callbacks"] for x in exclusive_to(own)] for call in calls],
            "would share a callback's file, log or environment. Give each its own through each=.",
        )
        self._begin(calls, "steps", resume)
        for checkpoint in checkpoints:  # so that the folder is whole before every member has run
            self._write(checkpoint.path, replay=checkpoint.replay)
        self._run(lambda x, call: x.learn(**call), calls, "steps", progress, threading.Event())
        return LearningCurves(agent.curve for agent in self)

    def stop(self) -> None:
        """Stop the members that are running, and start no more. For callbacks and other threads."""
        self._is_stopped = True
        for member in self._members:
            member.stop()

    def save(self, path: PathLike) -> None:
        """Write a folder at `path`, which has each member as a file of its own: 0.nk, 1.nk, ..."""
        if self._is_running:
            raise UsageError(
                "A population cannot be saved while it runs, as other members are in the middle of "
                "a step. Pass nk.callbacks.Checkpoint(path) to fit, or let each member save itself."
            )
        for trainer in self if self._has_trainers else ():
            check_savable(state_of(trainer))
        self._write(path)

    @classmethod
    def load(cls, path: PathLike, **arguments: Any) -> Self:
        """The population that `save`, or a `Checkpoint` of its `fit`, wrote.

        Args:
            path: The folder.
            **arguments: Those of `Trainer.load` or `nk.rl.load`, such as your own loss.
        """
        folder = checked_path(path)
        with explained(f"Cannot read {str(folder / INDEX)!r}, which a saved population has"):
            text = (folder / INDEX).read_bytes()
        with reading(repr(str(folder))):
            index = checked(INDEX, loads(text), _FORM)
            if index["version"] != VERSION:
                raise FormatError("It is of another format version. Upgrade to a newer netkiln.")
            if len(index["goals"]) != len(index["starts"]):
                raise FormatError(f"{INDEX} must have as many goals as starts.")
            loaders: dict[str, Any] = {"trainers": Trainer.load, "agents": _load_agent}
            load = look_up("kind", index["kind"], loaders)
        population = cls(load(folder / f"{i}.nk", **arguments) for i in range(len(index["starts"])))
        population._starts, population._goals = list(index["starts"]), list(index["goals"])
        population._ended = set(index["ended"])
        return population

    @property
    def _kind(self) -> str:
        return "trainers" if self._has_trainers else "agents"

    def _counts(self) -> list[int]:
        return [x.epochs if self._has_trainers else x.steps for x in self._members]

    def _write(self, path: PathLike, kept: Container[int] = (), **options: Any) -> None:
        folder = checked_path(path)
        with explained(f"Cannot make the folder {str(folder)!r}"):
            folder.mkdir(parents=True, exist_ok=True)
        index = {"version": VERSION, "kind": self._kind, "starts": self._starts or self._counts()}
        index |= {"goals": self._goals or self._counts(), "ended": sorted(self._ended)}
        with holding_interrupts() as hold, hold:
            for number, member in enumerate(self):
                if number not in kept:
                    member.save(folder / f"{number}.nk", **options)
            write_whole(folder / INDEX, dumps(index).encode())

    def _calls(
        self, method: Callable[..., Any], common: dict[str, Any], each: Any
    ) -> list[dict[str, Any]]:
        """The arguments for each member."""
        each = [{}] * len(self) if each is None else each
        each = list(each) if isinstance(each, Iterable) else []
        if len(each) != len(self) or not all(isinstance(own, Mapping) for own in each):
            raise UsageError(
                f"each is a list of {len(self)} dicts of arguments, one for each member, as in "
                'each=[{"x": x[rows], "y": y[rows]} for rows in folds].'
            )
        known = {name: name for name in inspect.signature(method).parameters if name != "self"}
        calls = [common | dict(own) | {"progress": False} for own in each]
        for name in {name for call in calls for name in call}:
            look_up("argument", name, known)
        return calls

    def _begin(self, calls: Sequence[dict[str, Any]], unit: str, resume: bool) -> None:
        """Note where the run starts or, to resume one, take what is done off each call's length."""
        lengths, counts = [whole_number(unit, call[unit], 0) for call in calls], self._counts()
        if not (true_or_false("resume", resume) and self._starts):
            self._starts, self._ended = counts, set()
        goals = [start + length for start, length in zip(self._starts, lengths)]
        # One that ended only for having reached its goal goes on to a higher one.
        self._ended = {i for i in self._ended if not self._goals[i] <= counts[i] < goals[i]}
        self._goals = [self._goals[i] if i in self._ended else x for i, x in enumerate(goals)]
        for call, goal, count in zip(calls, goals, counts):
            call[unit] = max(goal - count, 0)

    def _run(
        self,
        run: Callable[[Any, dict[str, Any]], object],
        calls: Sequence[dict[str, Any]],
        unit: str,
        progress: bool,
        interrupted: threading.Event,
    ) -> None:
        """Each member's whole run is on one thread, so its weights stay in one core's cache."""
        waiting = [number for number in range(len(self)) if number not in self._ended]
        cores, begun = config.current().threads, self._counts()
        workers = max(min(cores, len(waiting)), 1)
        self.errors, self._is_stopped = {}, False

        def work(number: int) -> None:
            if self._is_stopped:
                return
            try:
                with config.settings(threads=cores - workers + 1):  # one at a time gets spare cores
                    run(self[number], calls[number])
            except Exception as error:
                self.errors[number] = error
            except BaseException:  # as from a callback that exits
                interrupted.set()
                self.stop()
                raise
            else:
                # After Ctrl-C, a trainer returns only if it had come to its end before.
                if not self._is_stopped or (self._has_trainers and interrupted.is_set()):
                    self._ended.add(number)

        def show() -> None:
            over = self._ended | set(self.errors)  # an early stop does away with the rest
            made = [count - first for count, first in zip(self._counts(), begun)]
            done = sum(calls[i][unit] if i in over else made[i] for i in waiting)
            text = f"{len(over)}/{len(self)} {self._kind}"
            bar.show(text, done, sum(calls[i][unit] for i in waiting))

        jobs, context = list[Future[None]](), contextvars.copy_context()
        context.run(shared_code.set, {})
        context.run(shared_traces.set, SharedTraces())
        with (
            holding_interrupts() as hold,
            ProgressBar(progress, 0, None) as bar,
            ThreadPoolExecutor(workers, "netkiln-member") as pool,
        ):
            try:
                with hold:
                    self._is_running = True
                    jobs += [pool.submit(context.copy().run, work, i) for i in waiting]
                while not self._is_stopped and wait(jobs, 2 * REFRESH_SECONDS).not_done:
                    show()
            except BaseException:
                interrupted.set()
                self.stop()
                raise
            finally:
                with hold:
                    self._wait_for(jobs)
                    self._is_running = False
        for job in jobs:
            if (error := job.exception()) and not isinstance(error, _Halted):
                raise error
        self._report_errors()

    def _wait_for(self, jobs: Sequence[Future[None]]) -> None:
        """Stop the members again and again, as one that is just starting forgets it."""
        while not all(job.done() for job in jobs):
            self.stop()
            wait(jobs, REFRESH_SECONDS)

    def _report_errors(self) -> None:
        self.errors = dict(sorted(self.errors.items()))
        if len(self.errors) == len(self):
            raise self.errors[0]
        if self.errors:
            number, error = next(iter(self.errors.items()))
            warnings.warn(
                f"Of the {len(self)} {self._kind}, those numbered {list(self.errors)} failed, and "
                f"population.errors says why. The others are done. Number {number} raised "
                f"{type(error).__name__}: {error}",
                RuntimeWarning,
                stacklevel=4,
            )


class _Halted(BaseException):
    """Ends a member's `fit` as Ctrl-C does, which only the main thread receives."""


class _Halt(Observer):
    """After Ctrl-C, it keeps the other callbacks from taking a stopped run for a finished one."""

    def __init__(self) -> None:
        self.is_due = threading.Event()

    def on_fit_end(self, trainer: Trainer) -> None:
        if self.is_due.is_set():
            raise _Halted


def _listed(callbacks: Any) -> list[Any]:
    return list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]


def _are_agents(members: Sequence[Any]) -> bool:
    from netkiln.rl.agent import Agent

    return all(isinstance(x, Agent) for x in members)


def _load_agent(path: Path, **arguments: Any) -> Any:
    from netkiln.rl.loading import load

    return load(path, **arguments)


def _check_independent(trainers: Sequence[Trainer], calls: Sequence[Mapping[str, Any]]) -> None:
    """Refuse whatever would make one member's result depend on when the others run."""
    _refuse_shared(
        [[x for x in trainer.model.variables.values() if not x.frozen] for trainer in trainers],
        "train the same weights. Build a model for each, take model.copy(), or freeze them.",
    )
    learners = [TrainingFeed(state_of(t)).learners(call["x"]) for t, call in zip(trainers, calls)]
    _refuse_shared(
        [[store.columns for store in own] for own in learners],
        "share a model without column names, which would take those of whoever comes first. Give "
        "each its own, with model.copy(), or build it on nk.Input(columns=...).",
    )
    _refuse_shared(
        list(map(_loaders, calls)),
        "would take batches from one iterator or loader, which may keep a position or shuffle. "
        "Give each its own through each=, or pass arrays or a list of batches.",
    )
    writers = [[x for x in call["callbacks"] if isinstance(x, Writer)] for call in calls]
    _refuse_shared(
        [list(map(destination, own)) for own in writers],
        "would write to the same file or log. Give each its own through each=.",
    )


def _loaders(call: Mapping[str, Any]) -> list[object]:
    """The sources of batches that may change as they are read."""
    given = [(call["x"], call["y"]), (call.get("validation"), None)]
    return [x for x, y in given if is_loader(x, y) and not isinstance(x, Sequence)]


def _refuse_shared(things: Sequence[Sequence[object]], fault: str) -> None:
    """`things` has what each member must have to itself."""
    owners: dict[object, int] = {}
    for number, own in enumerate(things):
        for thing in own:
            key = thing if isinstance(thing, Path) else id(thing)
            if (owner := owners.setdefault(key, number)) != number:
                raise UsageError(f"The members {owner} and {number} of the population {fault}")
