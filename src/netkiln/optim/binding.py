"""An optimizer's state for some weights, and the update that a step traces."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeAlias, runtime_checkable

from netkiln import ops
from netkiln.errors import ShapeError, UsageError
from netkiln.ir import build
from netkiln.ir.sizes import symbol
from netkiln.module.layer import Layer, own_store
from netkiln.module.quantized import Levels, refuse_to_train
from netkiln.module.regularizers import Regularizer
from netkiln.module.settings import Setting
from netkiln.module.store import WeightStore, joined
from netkiln.module.tables import is_sparse
from netkiln.ops.gradient import gradients_or_none
from netkiln.ops.operands import labelled
from netkiln.optim import guard
from netkiln.optim.concurrency import REFUSAL, refuse_unsafe
from netkiln.optim.gating import Accumulate, SkipNonFinite
from netkiln.optim.plugin import Plugin, leaves
from netkiln.optim.rows import (
    ENTRIES,
    AllRows,
    MaskedRows,
    PickedRows,
    likely_count,
    look_ups,
    summed_by_id,
)
from netkiln.optim.schedules import Scheduled
from netkiln.optim.settings import Settings
from netkiln.optim.update import COUNT, ChainState, Term, Update, chain_of
from netkiln.support.arguments import listing
from netkiln.tensor.core import Operand, Tensor, as_tensor, fill_masked, placeholder
from netkiln.tensor.trace import active, tracing
from netkiln.tensor.variables import Variable, Weight

LARGE_TABLE = 4096, 2**16
"""The rows and the elements from which picking a batch's rows beats a pass over all."""
ROWS_AN_ID = 3
"""The rows that such a pass updates in the time that it takes to pick one."""


@runtime_checkable
class HasVariables(Protocol):
    @property
    def variables(self) -> Mapping[str, Variable]: ...


Trainable: TypeAlias = "HasVariables | Weight | Setting | Mapping[str, Trainable]"
Mean: TypeAlias = tuple[Mapping[str, Tensor], Tensor]
"""The gradients of one mean in a loss, and the count that it divides by."""


class Binding:
    """The inside of an `Updater`."""

    def __init__(self, optimizer: Plugin, trainable: Trainable, concurrent: bool) -> None:
        self.optimizer, self.concurrent = optimizer, concurrent
        self.plugins = [plugin for _, plugin in leaves(optimizer)]
        self.variables = found = _by_name(trainable)
        outside = {name: x for name, x in found.items() if isinstance(x, Setting)}
        variables = {name: x for name, x in found.items() if name not in outside}
        self.weights = {name: x for name, x in variables.items() if isinstance(x, Weight)}
        self.statistics = {name: x for name, x in variables.items() if name not in self.weights}
        """State that layers write themselves. An update that is not made takes that back too."""
        self.regularizers: list[tuple[Regularizer, dict[str, str]]]
        self.regularizers = _regularizers(trainable, self.weights)
        """Each with the names of its weights here, by those within its layer."""
        self.skips = any(isinstance(plugin, SkipNonFinite) for plugin in self.plugins)
        self.skipped = Variable(0, dtype="int64", name="skipped")
        self.lent = 0
        """The number of open `averaged` blocks."""
        self.recalibrate: Callable[[], None] | None = None
        """Measures `statistics` for the weights as they are. A trainer leaves it here."""
        self.state: dict[str, Variable] = {}
        self.terms = 0
        """The number of further means in the loss that the chain wants to be told apart."""
        self._picks: dict[tuple[str, str, bool], bool] = {}
        for name, weight in self.weights.items():
            step = self.state[f"{name}:step"] = Variable(0, dtype="int64", name=f"{name}:step")
            step.lock = weight.lock
        with tracing() as trace:  # a dry run, in which plugins make state for frozen weights too
            self._write(self._placeholders(), {})
        self.settings = Settings(optimizer, self.state, outside)
        if concurrent:
            if any(isinstance(plugin, Scheduled) for plugin in self.plugins):
                raise UsageError(f"{REFUSAL}: no weight's lock guards what Scheduled writes.")
            refuse_unsafe(trace, self.weights, self.state)
        self.settings.refresh()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"recalibrate": None}  # it holds compiled steps, and data

    def concurrently(self) -> Binding:
        """A twin on the same state that takes each weight's lock."""
        twin = Binding(self.optimizer, self, concurrent=True)
        twin.state, twin.skipped, twin.settings = self.state, self.skipped, self.settings
        twin.terms = self.terms
        return twin

    def expect_means(self, count: int) -> None:
        """Make the state for a loss that sums so many means, which `Accumulate` weighs apart."""
        if count > 1 and any(isinstance(plugin, Accumulate) for plugin in self.plugins):
            self.terms = count - 1
            with tracing():
                self._write(self._placeholders(), {})

    def term(self, loss: Tensor) -> dict[str, Tensor]:
        """As `gradients`, for a part of a loss, which may well reach no weight."""
        trained = {name: weight for name, weight in self.weights.items() if not weight.frozen}
        found = gradients_or_none(loss, list(trained.values()))
        return {name: g for name, g in zip(trained, found) if g is not None}

    def gradients(self, loss: Tensor) -> dict[str, Tensor]:
        """Those of the weights that are not frozen, and that the loss depends on."""
        gradients = self.term(loss)
        if not gradients and self.weights:
            reached = gradients_or_none(loss, list(self.weights.values()))
            if all(g is None for g in reached):
                raise UsageError(
                    f"The loss has no gradient for any of the weights {listing(self.weights)}. "
                    "Bind the optimizer to the model that the loss is computed from."
                )
        return gradients

    def update(
        self,
        given: Mapping[str, Tensor],
        examples: Operand = 1,
        step: Tensor | None = None,
        further: Sequence[Mean] = (),
    ) -> Tensor | None:
        """Update by gradients that are means over `examples`. `step` is a number for errors.

        `further` has the parts of both that come from each mean but the first, if they are known.
        It gives whether the update is made, or None in a program that never skips one.
        """
        trace, given = active("An update"), dict(given)
        for regularizer, names in self.regularizers:
            weights = {key: self.weights[name].value for key, name in names.items()}
            for key, penalty in regularizer.penalties(weights).items():
                if names[key] in given:
                    given[names[key]] = fill_masked(given[names[key]]) + penalty
        gradients, further = self._as_deltas(given), [(self._as_deltas(x), n) for x, n in further]
        trace.gradients.update(x.node for own, _ in further for x in own.values())
        picked = {}
        for name, gradient in gradients.items():
            terms, weight = look_ups(gradient), self.weights[name]
            if terms and self.picks_rows(name, terms[0].axes[0], likely_count(terms)):
                gradients[name], ids = summed_by_id(terms, weight)
                picked[name] = PickedRows(gradients[name], ids, is_sparse(weight))
                trace.gradients.add(ids.node)
        trace.gradients.update(x.node for x in gradients.values())
        trace.concurrent.add(self.concurrent)
        return self._write_guarded(gradients, picked, step, examples=examples, further=further)

    def _as_deltas(self, given: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: ops.stop_gradient(fill_masked(given[name]).astype(x.dtype).transpose(*x.axes))
            for name, x in self.weights.items()
            if name in given and not x.frozen
        }

    def picks_rows(self, name: str, axis: str, ids: int = 0) -> bool:
        """Whether a weight in which a step only looks up about so many ids is updated by rows."""
        weight = self.weights[name]
        if any(name in names.values() for _, names in self.regularizers):
            return False
        if is_sparse(weight):
            is_table = axis == weight.axes[0]
        else:
            rows, elements = max(LARGE_TABLE[0], ROWS_AN_ID * ids), LARGE_TABLE[1]
            is_table = (
                weight.cell.shape[weight.index(axis)] >= rows
                and math.prod(weight.cell.shape) >= elements
            )
        if is_table and (key := (name, axis, is_sparse(weight))) not in self._picks:
            self._picks[key] = self._works_by_rows(*key)
        return is_table and self._picks[key]

    def _works_by_rows(self, name: str, axis: str, sparse: bool) -> bool:
        """Find out by a dry run of the chain on any number of rows."""
        weight, count = self.weights[name], symbol(ENTRIES)
        shape = tuple((weight.extents | {axis: count}).values())
        with tracing() as trace:
            gradient = Tensor(build.parameter(shape, weight.dtype), weight.axes)
            rows = PickedRows(gradient, Tensor(build.parameter((count,), "int64"), (axis,)), sparse)
            try:
                chains = self._write(self._placeholders() | {name: gradient}, {name: rows})
            except Exception:  # it has run on the whole weight, so a plugin needs that
                return False
        roots = [*(x[-1] for x in trace.versions.values()), *(x.holds for x in trace.checks)]
        return not chains[name].afterwards and rows.suffice(roots)

    def _placeholders(self) -> dict[str, Tensor]:
        return {name: placeholder(x.type) for name, x in self.weights.items()}

    def flush(self) -> None:
        """Update by what `Accumulate` holds."""
        zeros = {name: ops.full_like(x, 0) for name, x in self.weights.items() if not x.frozen}
        self._write_guarded(zeros, {}, None, is_flush=True, condition=ops.constant(False))

    def rates(self) -> dict[str, Tensor]:
        """Each weight's rate in its next update."""
        with ops.only_if(ops.constant(False)):
            chains = self._write({name: weight.value for name, weight in self.weights.items()}, {})
        return {name: chain.rate for name, chain in chains.items()}

    def _write_guarded(
        self,
        gradients: Mapping[str, Tensor],
        picked: Mapping[str, PickedRows],
        step: Tensor | None,
        **start: Any,
    ) -> Tensor | None:
        trace = active("An update")
        refuse_to_train(self.statistics)
        before = {cell: versions[-1] for cell, versions in trace.versions.items()}
        for x in self.statistics.values():  # back to before the forward pass
            before.pop(x.cell, None)
        chains = self._write(gradients, picked, **start).values()
        self.settings.follow_schedules()
        statistics = guard.writes_since(before, self.statistics)
        own = guard.writes_since(before, self.weights | self.state, picked.values())
        deltas = [delta for chain in chains for delta in chain.bound.must_be_finite]
        with labelled("optimizer"):
            if not trace.is_fallback:
                bounds = [(chain.bound, chain.rate) for chain in chains]
                guard.assume_sound(gradients.values(), bounds, own, deltas, statistics)
            elif not self.skips:
                guard.refuse_unsound(own + statistics, step)
            else:
                is_made = guard.undo_unsound(own + statistics, deltas)
                self.skipped.set(self.skipped + ~is_made)
                return is_made
        return None

    def _write(
        self,
        gradients: Mapping[str, Tensor],
        picked: Mapping[str, PickedRows],
        examples: Operand = 1,
        further: Sequence[Mean] = (),
        **start: Any,
    ) -> dict[str, ChainState]:
        if (count := as_tensor(examples, "float64")).axes:
            raise ShapeError(f"examples is a number, or a tensor without axes, but is {examples}.")
        updates, has_terms = {}, bool(further)
        further = further or [({}, ops.constant(0)) for _ in range(self.terms)]
        for name, x in gradients.items():
            whole = MaskedRows(x, x.axes[0]) if is_sparse(self.weights[name]) else AllRows()
            rows = picked.get(name, whole)
            terms = [Term(own.get(name, 0), n.astype("float64")) for own, n in further]
            chain = ChainState(self.weights, self.state, count, rows, terms, has_terms, **start)
            updates[name] = Update(name, chain)
        chains = {name: chain_of(update) for name, update in updates.items()}
        with labelled("optimizer"):
            deltas = self.optimizer.deltas(gradients, updates) if updates else {}
            moved = {
                name: update.weight - math.prod(chains[name].postponed, start=deltas[name])
                for name, update in updates.items()
            }
            for regularizer, names in self.regularizers:
                own = {k: moved.get(name, self.weights[name].value) for k, name in names.items()}
                moved |= {names[k]: x for k, x in regularizer.constrained(own).items()}
            for (name, update), chain in zip(updates.items(), chains.values()):
                with _only_if_any([chain]):
                    weight = chain.rows.write(self.weights[name], moved[name])
                    self.state[f"{name}:step"].set(update.step)
                    for function in chain.afterwards:
                        function(weight)
            if updates and COUNT in self.state:
                with _only_if_any(chains.values()):
                    self.state[COUNT].set(self.state[COUNT] + 1)
        return chains


def _only_if_any(chains: Iterable[ChainState]) -> AbstractContextManager[None]:
    conditions: list[Any] = [chain.condition for chain in chains]
    if any(condition is None for condition in conditions):
        return nullcontext()
    return ops.only_if(functools.reduce(operator.or_, conditions))


def _by_name(trainable: Any) -> dict[str, Variable]:
    """Each variable once, under the first name that it has."""
    names: dict[Variable, str] = {}
    for name, variable in _walk(trainable, ""):
        names.setdefault(variable, name)
    variables = {name: variable for variable, name in names.items()}
    if len(variables) < len(names):
        raise UsageError(f"Two of the weights {listing(names.values())} have one name.")
    return variables


def _regularizers(
    trainable: Any, weights: Mapping[str, Weight]
) -> list[tuple[Regularizer, dict[str, str]]]:
    if isinstance(trainable, Binding):
        return trainable.regularizers
    names: dict[Variable, str] = {weight: name for name, weight in weights.items()}
    return [
        (regularizer, {k: names[x] for k, (x, _) in store.by_name().items() if x in names})
        for store in dict.fromkeys(_stores(trainable))
        if not any(isinstance(x, Levels) for x, _ in store.by_name().values())  # it never trains
        for regularizer in store.regularizers
    ]


def _stores(trainable: Any) -> Iterator[WeightStore]:
    root = own_store(trainable) if isinstance(trainable, Layer) else trainable
    if isinstance(root, WeightStore):
        yield from (store for _, store in root.walk() if store.regularizers)
    elif isinstance(trainable, Mapping):
        for part in trainable.values():
            yield from _stores(part)


def _walk(trainable: Any, path: str) -> Iterator[tuple[str, Variable]]:
    if isinstance(trainable, Weight) or (path and isinstance(trainable, Variable)):
        yield path or trainable.name, trainable
    elif isinstance(trainable, WeightStore):  # a model without its settings, as a trainer has it
        yield from _walk({name: x for name, (x, _) in trainable.by_name().items()}, path)
    elif isinstance(trainable, HasVariables):
        yield from _walk(trainable.variables, path)
        if isinstance(trainable, Layer) and (store := own_store(trainable)):
            yield from ((joined(path, name), x) for name, x in store.settings_by_name().items())
    elif isinstance(trainable, Mapping):
        for key, part in trainable.items():
            yield from _walk(part, f"{path}.{key}" if path else str(key))
    else:
        raise UsageError(
            "An optimizer is bound to a model, an nk.Weight, or a dict of those, but got a "
            f"{type(trainable).__name__}."
        )
