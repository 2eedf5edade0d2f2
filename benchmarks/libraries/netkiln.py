"""netkiln, through its public interface and with its default settings."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import netkiln as nk
from benchmarks import layers
from benchmarks.libraries import Call
from benchmarks.workloads import LEARNING_RATE, Problem, Weights


def _transformer_block(layer: layers.TransformerBlock, given: Weights) -> tuple[nk.Layer, Weights]:
    weights = {name: x for name, x in given.items() if name.startswith(("up.", "down."))}
    for kind in ("kernel", "bias"):
        parts = [*np.split(given[f"qkv.{kind}"], 3, axis=-1), given[f"out.{kind}"]]
        for name, part in zip(("query", "key", "value", "output"), parts):
            weights[f"attention.{name}.{kind}"] = part
    del weights["attention.key.bias"]  # it has no effect, so netkiln has none
    for ours, theirs in (("attention_norm", "norm1"), ("mlp_norm", "norm2")):
        weights[f"{ours}.scale"] = given[f"{theirs}.gain"]
        weights[f"{ours}.bias"] = given[f"{theirs}.bias"]
    return nk.TransformerBlock(layer.heads, layer.hidden, causal=True), weights


# Each gives netkiln's layer, and the weights under the names that this layer has for them.
_TRANSLATIONS: dict[type[layers.Layer], Callable[[Any, Weights], tuple[nk.Layer, Weights]]] = {
    layers.ReLU: lambda layer, weights: (nk.ReLU(), weights),
    layers.Rescale: lambda layer, weights: (nk.Rescale(layer.factor), weights),
    layers.Flatten: lambda layer, weights: (nk.Flatten(), weights),
    layers.Dense: lambda layer, weights: (nk.Dense(layer.units), weights),
    layers.Conv: lambda layer, weights: (
        nk.Conv(layer.filters, layer.window, stride=layer.stride, padding=layer.padding),
        weights,
    ),
    layers.DepthwiseConv: lambda layer, weights: (
        nk.DepthwiseConv(layer.window, stride=layer.stride, padding=layer.padding),
        weights | {"kernel": weights["kernel"].swapaxes(2, 3)},
    ),
    layers.BatchNorm: lambda layer, weights: (
        nk.BatchNorm(),
        {"scale": weights["gain"], "bias": weights["bias"]},
    ),
    layers.GlobalMeanPool: lambda layer, weights: (nk.GlobalMeanPool(), weights),
    layers.MaxPool: lambda layer, weights: (nk.MaxPool(layer.window), weights),
    layers.LSTM: lambda layer, weights: (nk.LSTM(layer.units), weights),
    layers.LastStep: lambda layer, weights: (nk.LastStep(), weights),
    layers.Embedding: lambda layer, weights: (nk.Embedding(layer.kinds, layer.units), weights),
    layers.TransformerBlock: _transformer_block,
    layers.Euclidean: lambda layer, weights: (nk.Euclidean(layer.count), weights),
}


def version() -> str:
    with nk.settings() as now:
        chosen = f"engine={now.engine}, threads={now.threads}, target={now.target}"
    return f"{nk.__version__} ({chosen})"


def train(problem: Problem) -> Call:
    optimizer = nk.optim.adam(LEARNING_RATE)
    trainer = nk.Trainer(model_of(problem), loss="cross_entropy", optimizer=optimizer, seed=0)
    x = problem.x if problem.valid is None else nk.Masked(problem.x, problem.valid)
    return functools.partial(trainer.step, x, problem.labels)


def inference(problem: Problem) -> Call:
    return functools.partial(model_of(problem).predict, problem.x)


def int8(problem: Problem) -> Call:
    return functools.partial(model_of(problem).quantized().predict, problem.x)


def bfloat16(problem: Problem) -> Call:
    step = train(problem)

    def rounded() -> Any:
        with nk.settings(precision="bfloat16"):
            return step()

    return rounded


def model_of(problem: Problem) -> nk.Model:
    chain = []
    values: Weights = {}
    for index, stage in enumerate(problem.stages):
        layer, weights = _TRANSLATIONS[type(stage.layer)](*stage)
        chain.append(dataclasses.replace(layer, name=f"layer{index}"))
        values |= {f"layer{index}.{name}": array for name, array in weights.items()}
    sizes: dict[str, Any] = dict(problem.axes)
    example = nk.Input(**sizes, dtype=problem.x.dtype.name, name="x")
    model = nk.Sequential(example, *chain, seed=0)
    for name, array in values.items():
        model.weights[name] = array
    return model
