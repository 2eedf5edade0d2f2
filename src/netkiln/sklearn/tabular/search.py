"""A race of recipes over the folds of a table, which ends in one model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netkiln.graph.inputs import Input
from netkiln.graph.model import Model, Sequential
from netkiln.ir.graph import Array
from netkiln.layers.convolution import GlobalSumPool
from netkiln.layers.tabular import TabularNetwork
from netkiln.layers.values import Clip, Standardize
from netkiln.module.replicated import Replicated
from netkiln.population import Population
from netkiln.sklearn.tabular.blending import shares_of
from netkiln.sklearn.tabular.folds import deal, fold_of
from netkiln.sklearn.tabular.member import NAME, Member, Workbench
from netkiln.sklearn.tabular.plan import Plan
from netkiln.sklearn.tabular.tasks import Regression, Task, WeightedRows

DECISIVE_ROWS = 2000
"""Once so many are judged, a recipe needs a third of the largest share to stay. Before, less."""


class Outcome(NamedTuple):
    model: Model
    """From features to the ensemble's outputs."""
    held_out: WeightedRows
    outputs: Array
    """For each of those rows, the outputs of the members that were not trained on it."""


def search(
    rows: WeightedRows, counts: tuple[int, ...], task: Task, plan: Plan, seed: int, verbose: bool
) -> Outcome:
    """Train the recipes on one fold after another, and drop those that the ensemble can spare."""
    rng, columns = np.random.default_rng(seed), rows.x.shape[1]
    network = TabularNetwork(task.outputs, counts, width=plan.width, dropout=0.1, name=NAME)
    bounds = (float(rows.y.min()), float(rows.y.max())) if isinstance(task, Regression) else None
    benches = {x: Workbench(network, columns, task, plan) for x in plan.recipes}
    members: dict[object, list[Member]] = {recipe: [] for recipe in benches}
    judged = np.zeros(0, "int64")
    for held in deal(rows, task, plan.folds, rng)[: plan.rounds]:
        fold = fold_of(rows, held, task, len(counts), plan.batch_size, rng)
        each = [x.prepare(recipe, fold, int(rng.integers(2**31))) for recipe, x in benches.items()]
        Population([x.trainer for x in benches.values()]).fit(each=each, progress=verbose)
        for recipe, bench in benches.items():
            members[recipe].append(bench.best)
        judged = np.concatenate([judged, held if len(held) else np.arange(len(rows))])
        outputs = np.array([np.concatenate([x.outputs for x in members[k]]) for k in benches])
        outputs = outputs.clip(*bounds) if bounds else outputs.astype("float64")
        shares = shares_of(outputs, held_out := rows[judged], task)
        is_kept = shares >= shares.max() * min(len(judged) / DECISIVE_ROWS, 1) / 3
        benches = {recipe: x for (recipe, x), keep in zip(benches.items(), is_kept) if keep}
        outputs, shares = outputs[is_kept], shares[is_kept] / shares[is_kept].sum()
    chosen = [(x, share / len(members[k])) for k, share in zip(benches, shares) for x in members[k]]
    model = _packed(network, columns, chosen, bounds)
    return Outcome(model, held_out, np.tensordot(shares, outputs, 1))


def _packed(
    network: TabularNetwork,
    columns: int,
    chosen: Sequence[tuple[Member, float]],
    bounds: tuple[float, float] | None,
) -> Model:
    """The weighted mean of the members, each held within the bounds of the targets."""
    members, shares = zip(*chosen)
    model = Sequential(
        Input(C=columns),
        Replicated(network, len(members), name="ensemble"),
        *([Clip(*bounds)] if bounds else []),
        Standardize(0, 1 / np.array(shares), "Member", name="shares"),
        GlobalSumPool("Member"),
        seed=0,
    )
    for name in members[0].weights:
        stacked = np.stack([x.weights[name] for x in members])
        model.weights[name.replace(NAME, "ensemble.member", 1)] = stacked
    return model
