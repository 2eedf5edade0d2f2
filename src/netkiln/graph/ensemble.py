"""`Ensemble`: several models on the same inputs, and the mean of their outputs."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from netkiln.data.axes import BATCH
from netkiln.data.frames import Names, are_places
from netkiln.errors import UsageError
from netkiln.graph.graph import graph_of
from netkiln.graph.inputs import Input, table_arguments
from netkiln.graph.model import Model
from netkiln.graph.network import network_of, on_store
from netkiln.ir.dtypes import FLOATS
from netkiln.layers.activations import LogSoftmax
from netkiln.layers.merging import Mean
from netkiln.losses.meaning import made_by
from netkiln.module.layer import Node
from netkiln.serialization.equality import comparable
from netkiln.support.trees import arranged, map_members, members


class Ensemble(Model):
    """A model that gives the mean of several models' outputs, and shares their weights.

    The mean is of the same kind as what they give: logits, probabilities or estimates.

    Args:
        models: They have the same inputs and outputs. One that stands twice counts twice.
        name: Its name as a layer of another model.

    >>> models = [nk.Sequential(nk.Input(C=4), nk.Dense(2), seed=seed) for seed in range(3)]
    >>> ensemble = nk.Ensemble(models)
    >>> ensemble, list(ensemble.layers)
    (Ensemble(float32(N, C=4) -> float32(N, C=2)), ['member_0', 'member_1', 'member_2', 'mean'])
    """

    def __init__(self, models: Iterable[Model], *, name: str | None = None) -> None:
        given = list(models) if isinstance(models, Iterable) else []
        if not given or not all(isinstance(x, Model) for x in given):
            raise UsageError(
                "An ensemble takes a list of one or more models, such as [trainer.model for "
                f"trainer in population], but got {given or models!r}."
            )
        _check_alike(given)
        targets, first = _target_names(given), given[0]
        inputs = {key: _input_like(x) for key, x in graph_of(first).inputs.items()}
        nodes = {
            model: members(_renamed(model, f"member_{given.index(model)}")(*inputs.values()))
            for model in dict.fromkeys(given)
        }
        means = [_mean(first, i, x) for i, x in enumerate(zip(*(nodes[x] for x in given)))]
        super().__init__(inputs, arranged(first.outputs, means), seed=0, name=name)
        network_of(self).store.targets.update(targets)


def _input_like(x: Input) -> Input:
    sizes: dict[str, Any] = {axis: size for axis, size in x.type.sizes.items() if axis != BATCH}
    return Input(dtype=x.dtype, name=x.name, **sizes, **table_arguments(x))


def _renamed(model: Model, name: str) -> Model:
    """A twin on the same weights and column names, as members may well have the same name."""
    twin = on_store(model, replace(network_of(model).store))
    object.__setattr__(twin, "name", name)
    return twin


def _mean(model: Model, place: int, nodes: Sequence[Node]) -> Any:
    """A mean of log-probabilities is normalized again, so that it stands for probabilities."""
    mean = Mean()(*nodes)
    if made_by(members(network_of(model).training_outputs)[place]) != "log_softmax":
        return mean
    last = members(model.outputs)[place].call.layer
    return (replace(last, name=None) if isinstance(last, LogSoftmax) else LogSoftmax())(mean)


def _check_alike(models: Sequence[Model]) -> None:
    def traits(model: Model) -> dict[str, Any]:
        network, inputs = network_of(model), graph_of(model).inputs.items()
        sources = [made_by(x) or "" for x in members(network.training_outputs)]
        return {
            "the inputs": [(key, x.type, table_arguments(x)) for key, x in inputs],
            "the columns": [port.reader and port.reader.columns for port in network.ports],
            "the outputs": map_members(lambda x: list(x.sizes.items()), network.output_types),
            "the names of outputs": list(model.outputs) if isinstance(model.outputs, dict) else [],
            "outputs that are": [_KINDS.get(source, "plain values") for source in sources],
        }

    if len(found := dict.fromkeys(model.classes for model in models if model.classes)) > 1:
        raise UsageError(
            f"The models of an ensemble must have the same classes, in one order, but have "
            f"{' and '.join(map(reprlib.repr, found))}."
        )
    first = traits(models[0])
    for number, model in enumerate(models):
        for what, own in traits(model).items():
            if comparable(own) != comparable(first[what]):
                raise UsageError(
                    f"The models of an ensemble must be alike, but model {number} has {what} "
                    f"{own}, and model 0 {first[what]}."
                )
        for output in members(network_of(model).output_types):
            if output.dtype not in FLOATS:
                raise UsageError(
                    f"An ensemble takes the mean of floats, but model {number} gives {output}. "
                    "Average the scores, and choose a class after that."
                )


_KINDS = {
    **dict.fromkeys(["sigmoid", "softmax"], "probabilities"),
    **dict.fromkeys(["log_sigmoid", "log_softmax"], "log-probabilities"),
}


def _target_names(models: Sequence[Model]) -> dict[int, Names]:
    """The column names of the targets that the models were trained on, by the place of each."""
    found: dict[int, Names] = {}
    for number, model in enumerate(models):
        for place, flow in enumerate(network_of(model).provenance.columns().outputs):
            names = () if flow.is_sure or are_places(flow.names) else flow.names
            if names and len(known := found.setdefault(place, names)) > 1 and known != names:
                raise UsageError(
                    f"Model {number} gives the columns {list(names)}, but an earlier one "
                    f"{list(known)}, so they have no mean. Train all on the same, in one order."
                )
    return found
