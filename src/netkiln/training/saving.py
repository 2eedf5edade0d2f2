"""A trainer in a .nk file, as docs/format.md describes it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from netkiln.checkpoint.models import Extra, opened, save_model
from netkiln.checkpoint.variables import arrays_of, check_fit, prefixed, under, with_later_slots
from netkiln.errors import FormatError, UsageError
from netkiln.files import FORMATS
from netkiln.interop import dl4j
from netkiln.metrics.base import Mean
from netkiln.serialization import Encoder
from netkiln.serialization.kinds import checked
from netkiln.support.arguments import listing, whole_number
from netkiln.support.disk import PathLike, checked_path
from netkiln.training.objective import Losses, Metrics
from netkiln.training.position import Epoch

if TYPE_CHECKING:
    from netkiln.training.trainer import Trainer

T = TypeVar("T", bound="Trainer")

_FORM = {
    **dict.fromkeys(["optimizer", "seed", "epochs", "plan"], Any),
    "loss": dict[str, dict],  # type: ignore[type-arg]
    "loss_weights": dict[str, float],
    "metrics": dict[str, Sequence[dict]],  # type: ignore[type-arg]
    "scores": [str],
    "notes": [str],
}


def save_trainer(trainer: Trainer, path: PathLike) -> None:
    check_suffix(path)
    arrays = prefixed("optimizer/", arrays_of(trainer.updater.state))
    arrays |= prefixed("position/", trainer._position.arrays())
    for number, note in enumerate(trainer._notes.values()):
        arrays |= prefixed(f"notes/{number}/", note)
    save_model(trainer.model, path, trainer=Extra(_settings(trainer), arrays))


def check_suffix(path: PathLike) -> None:
    name = checked_path(path).name
    if any(name.lower().endswith(x.suffixes) for key, x in FORMATS.items() if key != "nk"):
        raise UsageError(
            f"A trainer is saved as a .nk file, but {name!r} names another format. For the model "
            "alone, use nk.save(trainer.model, path)."
        )


def check_savable(trainer: Trainer) -> None:
    Encoder().encode(trainer.model)
    Encoder().encode(_settings(trainer))


def load_trainer(
    make: Callable[..., T], path: PathLike, loss: Losses | None, metrics: Metrics | None
) -> T:
    if dl4j.claims(source := checked_path(path)):
        return _taken_over(make, source, loss, metrics)
    with opened(path, "trainer") as (model, (saved, arrays)):
        checked("Its trainer", saved, _FORM)
        if loss is None:
            loss = {output: _score("loss", x) for output, x in saved["loss"].items()}
        if metrics is None:
            groups = saved["metrics"].items()
            metrics = {output: [_score("metrics", x) for x in group] for output, group in groups}
        trainer = make(
            model,
            loss,
            saved["optimizer"],
            metrics=metrics,
            loss_weights=saved["loss_weights"],
            seed=whole_number("The seed", saved["seed"], 0),
        )
        epoch = Epoch(whole_number("The number of epochs", saved["epochs"], 0), saved["plan"])
        if epoch.plan is not None and set(saved["scores"]) != set(trainer._objective.names):
            raise FormatError(
                f"It was saved within an epoch, whose scores are {listing(saved['scores'])}, but "
                f"the loss and metrics given make {listing(trainer._objective.names)}."
            )
        state = with_later_slots(trainer.updater.state, under("optimizer/", arrays))
        check_fit(trainer.updater.state, state, "the optimizer")
        for name, variable in trainer.updater.state.items():
            variable.assign(state[name])
        trainer._truncate = checked("Its truncation", saved.get("truncate"), int | None)
        trainer._position.restore(epoch, under("position/", arrays))
        trainer._notes = {key: under(f"notes/{i}/", arrays) for i, key in enumerate(saved["notes"])}
    return trainer


def _taken_over(
    make: Callable[..., T], path: Path, loss: Losses | None, metrics: Metrics | None
) -> T:
    """The trainer that goes on where DL4J stopped."""
    from netkiln.interop.dl4j import archive, training

    with archive.opened(path) as file:
        found = training.read_training(file, needs_loss=loss is None)
        trainer = make(found.model, loss or found.losses, found.optimizer, metrics=metrics or ())
        found.restore(trainer.updater)
        trainer._position.steps.assign(found.steps)
        trainer._position.epoch, trainer._truncate = Epoch(found.epochs), found.truncate
    return trainer


def _settings(trainer: Trainer) -> dict[str, Any]:
    objective = trainer._objective
    return {
        "optimizer": trainer.updater.optimizer,
        "loss": {output: _entry(x) for output, x in objective.loss_of.items()},
        "loss_weights": objective.factors,
        "metrics": {output: tuple(map(_entry, x)) for output, x in objective.metrics_of.items()},
        "scores": tuple(objective.names),
        "seed": trainer.seed,
        "truncate": trainer._truncate,
        "epochs": trainer.epochs,
        "plan": trainer._position.epoch.plan,
        "notes": tuple(trainer._notes),
    }


def _entry(score: Any) -> dict[str, Any]:
    """A loss or metric by value or, if it is the user's code, by its name alone."""
    function = score.function if isinstance(score, Mean) else score
    entry = {"value": function}
    if isinstance(function, functools.partial) and not function.args:
        entry = {"value": function.func, "keywords": dict(function.keywords)}
    try:
        Encoder().encode(entry)
    except UsageError:
        return {"own": score.name}
    return entry


def _score(keyword: str, entry: Mapping[str, Any]) -> Any:
    if "own" in entry:
        raise FormatError(
            f"The trainer used the function {entry['own']!r}, and a file holds no code. Pass the "
            f"same {keyword} again: nk.Trainer.load(path, {keyword}=...)."
        )
    value = checked(f"Its {keyword}", entry, {"value": Any})["value"]
    if "keywords" not in entry:
        return value
    checked(f"Its {keyword}", entry, {"value": Callable, "keywords": dict})
    return functools.partial(value, **entry["keywords"])
