"""A trainer in a .nk file, as docs/saving.md describes it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from netkiln.checkpoint.models import Extra, opened, save_model
from netkiln.errors import FormatError, UsageError
from netkiln.files import FORMATS
from netkiln.interop import dl4j
from netkiln.metrics.base import MeanMetric
from netkiln.serialization import Encoder
from netkiln.serialization.kinds import checked
from netkiln.support.arguments import listing, whole_number
from netkiln.support.disk import PathLike, checked_path
from netkiln.training.objective import Losses, Metrics
from netkiln.training.state import Epoch, TrainState

T = TypeVar("T")

_FORM = {
    **dict.fromkeys(["optimizer", "seed", "epochs", "plan"], Any),
    "loss": dict[str, dict],  # type: ignore[type-arg]
    "loss_weights": dict[str, float],
    "metrics": dict[str, Sequence[dict]],  # type: ignore[type-arg]
    "scores": [str],
    "notes": [str],
}


def save_trainer(state: TrainState, path: PathLike) -> None:
    check_suffix(path)
    values, arrays = state.export(with_model=False)
    save_model(state.model, path, trainer=Extra(_build(state) | values, arrays))


def check_suffix(path: PathLike) -> None:
    name = checked_path(path).name
    if any(name.lower().endswith(x.suffixes) for key, x in FORMATS.items() if key != "nk"):
        raise UsageError(
            f"A trainer is saved as a .nk file, but {name!r} names another format. For the model "
            "alone, use nk.save(trainer.model, path)."
        )


def check_savable(state: TrainState) -> None:
    Encoder().encode(state.model)
    Encoder().encode(_build(state))


def load_trainer(
    make: Callable[..., T],
    state_of: Callable[[T], TrainState],
    path: PathLike,
    loss: Losses | None,
    metrics: Metrics | None,
) -> T:
    """`make` takes the arguments of `Trainer`."""
    if dl4j.claims(source := checked_path(path)):
        from netkiln.interop.dl4j import archive, training

        with archive.opened(source) as file:
            found = training.read_training(file, needs_loss=loss is None)
            trainer = make(
                found.model, loss or found.losses, found.optimizer, metrics=metrics or ()
            )
            state = state_of(trainer)
            found.restore(state.updater)
            state.steps.assign(found.steps)
            state.epoch, state.truncate = Epoch(found.epochs), found.truncate
        return trainer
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
        state = state_of(trainer)
        if saved["plan"] is not None and set(saved["scores"]) != set(state.objective.names):
            raise FormatError(
                f"It was saved within an epoch, whose scores are {listing(saved['scores'])}, but "
                f"the loss and metrics given make {listing(state.objective.names)}."
            )
        state.restore(saved, arrays, with_model=False)
    return trainer


def _build(state: TrainState) -> dict[str, Any]:
    """What it takes to make the trainer again, besides its model."""
    objective = state.objective
    return {
        "optimizer": state.updater.optimizer,
        "loss": {output: _entry(x) for output, x in objective.loss_of.items()},
        "loss_weights": objective.factors,
        "metrics": {output: tuple(map(_entry, x)) for output, x in objective.metrics_of.items()},
        "scores": tuple(objective.names),
    }


def _entry(score: Any) -> dict[str, Any]:
    """A loss or metric by value or, if it is the user's code, by its name alone."""
    function = score.function if isinstance(score, MeanMetric) else score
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
