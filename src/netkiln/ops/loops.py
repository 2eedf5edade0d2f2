"""Loops, and blocks that the backward pass runs again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

from netkiln.data.axes import axis_names
from netkiln.engines.base import Cell
from netkiln.errors import ShapeError, UsageError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.control import has_while, original
from netkiln.ir.dtypes import FLOATS, promote
from netkiln.ir.graph import Node, Region, dependents, next_serial, ordered, rewrite
from netkiln.ops.control import form, run_turns, snapshot
from netkiln.ops.random import step_key
from netkiln.support import trees
from netkiln.tensor.bodies import Body
from netkiln.tensor.core import Tensor, as_tensor, broadcast, lined_up, masked_by
from netkiln.tensor.factors import Factor, Factors, partition, selected, union
from netkiln.tensor.named import common_dtype, joint_extents
from netkiln.tensor.nans import nan_guard
from netkiln.tensor.taps import Tap, refuse_losses
from netkiln.tensor.trace import active

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def scan(
    cell: Callable[[Any, Any], tuple[Any, Any]],
    initial: Any,
    sequences: Any,
    axis: str = "T",
    *,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run a function along an axis, and give its last carry and its stacked outputs.

    A masked step leaves the carry as it is, and the last carry of a row without steps is masked.

    Args:
        cell: `carry, output = cell(carry, step)`, on tensors or tuples, lists or dicts of them.
            The output may be None. It may write variables, update weights, check and draw.
        initial: The first carry. It may hold numbers, and is repeated along axes that it gains.
        sequences, axis, reverse: What is cut into steps, along which axis, and whether backwards.

    >>> sums = nk.compile(x="T")(lambda x: nk.ops.scan(lambda s, x: (s + x, s + x), 0.0, x)[1])
    >>> sums(np.ones(3))
    array([1., 2., 3.])
    """
    loop = _Loop(lined_up(_tensors(sequences, "The sequences of scan")), axis)
    carries = [loop.by_row(x) for x in trees.leaves(initial)]
    trace, cells = active("nk.ops.scan"), dict[Cell, Node]()
    while True:
        body = Body(trace)
        parameters = [build.parameter(*x.node.type) for x in carries]
        inner = [
            masked_by(Tensor(node, x.axes, x.factors), loop.gates)
            for node, x in zip(parameters, carries)
        ]
        with body.turn(step_key(trace.key, loop.number), cells, is_scan=True):
            returned = cell(trees.like(initial, inner), trees.like(sequences, loop.steps))
            new, outputs = _carry_and_output(returned, initial)
            new = [lined_up(pair)[1] for pair in zip(inner, new)]
            new, emitted = snapshot([new, _tensors(outputs, "The output of a cell")])
        step = _CellTrace(body, parameters, new, emitted)
        widened = [loop.widened(x, y, step) for x, y in zip(carries, new)]
        if list(map(form, widened)) == list(map(form, carries)) and len(body.written) == len(cells):
            last, stacked = loop.run(carries, step, reverse)
            return trees.like(initial, last), trees.like(outputs, stacked)
        carries, cells = widened, body.written


class _CellTrace(NamedTuple):
    """One tracing of a cell."""

    body: Body
    parameters: list[Node]
    carries: list[Tensor]
    outputs: list[Tensor]


class _Loop:
    """The sequences of a scan, and what the cell sees of them and of their masks in one step."""

    def __init__(self, sequences: Sequence[Tensor], axis: str) -> None:
        if not sequences:
            raise UsageError("scan needs a sequence. To count steps, pass nk.ops.arange(axis, n).")
        self.axis, self.axes, self.sequences = axis, sequences[0].axes, sequences
        self.length = sequences[0].node.shape[sequences[0].index(axis)]
        for x in sequences:
            if x.node.shape[x.index(axis)] != self.length:
                joint_extents(sequences[0], x)
        self.stacks: dict[Node, Node] = {}
        self.number = self._one_step(p.Iota(self.length)(), (axis,))[0]
        along = union(x for tensor in sequences for x in partition(tensor.factors, [axis])[0])
        self.sources = {x.remade(*self._one_step(x.node, x.axes)): x for x in along}
        self.gates = union(x.any(x.steps) for x in self.sources)
        """Whether a row takes this step."""
        self.steps = []
        for x in sequences:
            step = Tensor(*self._one_step(x.node, x.axes), partition(x.factors, [axis])[1])
            shared = [f for f in self.sources if f.extents.items() <= step.extents.items()]
            self.steps.append(masked_by(step, shared))

    def _one_step(self, node: Node, axes: Sequence[str]) -> tuple[Node, tuple[str, ...]]:
        stack = Tensor(node, axes).transpose(self.axis, ...)
        step = build.parameter(stack.node.shape[1:], node.dtype)
        self.stacks[step] = stack.node
        return step, stack.axes[1:]

    def by_row(self, value: Any) -> Tensor:
        """A tensor with a copy for each row that may skip steps."""
        peers = self.sequences if isinstance(value, float) else ()
        x = as_tensor(value, common_dtype(value, *peers))
        rows = joint_extents(*(Tensor(gate.node, gate.axes) for gate in self.gates), x)
        return broadcast(x, x.extents if len(rows) == len(x.axes) else rows)

    def widened(self, old: Tensor, new: Tensor, step: _CellTrace) -> Tensor:
        """The first carry, with the axes, dtype and mask that the cell gives the next one."""
        extents = joint_extents(old, new)
        if len(extents) > len(old.axes):
            extents = {axis: extents[axis] for axis in self.axes if axis in extents} | extents
        wide = broadcast(old.astype(promote([old.dtype, new.dtype])), extents)
        masked_axes = {factor.axes for factor in old.factors}
        return masked_by(wide, [x for x in self.lasting(new, step) if x.axes not in masked_axes])

    def lasting(self, x: Tensor, step: _CellTrace) -> Factors:
        """The factors of x that are the same in every step."""
        nodes = ordered(factor.node for factor in x.factors)
        varying = dependents(nodes, [*step.parameters, *self.stacks, *step.body.carried.values()])
        return tuple(factor for factor in x.factors if factor.node not in varying)

    def run(
        self, carries: Sequence[Tensor], step: _CellTrace, reverse: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        nexts = []
        for x, old, new in zip(carries, step.parameters, step.carries):
            new = broadcast(new.astype(x.dtype), x.extents)
            changes = union([*new.factors, *x.factors, *self.gates])
            nexts.append(selected(new.node, x.axes, changes, old))
        taps = [x for x in step.body.taps if self.axis not in x.value.axes]
        refuse_losses(
            (x for x in step.body.taps if self.axis in x.value.axes), "a scan of its axis"
        )
        given = [*step.outputs, *(x.value for x in taps)]
        outputs = [masked_by(self.by_row(x), self.gates) for x in given]
        emitted = [node for x in outputs for node in (x.node, *(f.node for f in x.factors))]
        changed = any(x is not old and original(x) is old for x, old in zip(nexts, step.parameters))
        loops = has_while([*nexts, *emitted], since=step.body.start)
        takes_turns = step.body.written or changed or loops
        taps = [
            x._replace(probe=None if takes_turns else self._probe(x, y))
            for x, y in zip(taps, outputs[len(step.outputs) :])
        ]
        loop = self._as_turns if takes_turns else self._as_scan
        results = loop([x.node for x in carries], step, nexts, emitted, reverse)
        stacks = dict(zip(emitted, results[len(carries) :]))
        rows = (x.any(x.steps | {self.axis}) for x in self.sources.values())
        took_a_step = [x for x in rows if x.axes]
        last = [
            masked_by(Tensor(node, x.axes, x.factors), [*self.lasting(new, step), *took_a_step])
            for node, x, new in zip(results, carries, step.carries)
        ]
        stacked = [self._stacked(x, stacks, self.lasting(x, step)) for x in outputs]
        tapped = zip(taps, stacked[len(step.outputs) :])
        step.body.trace.taps += [x._replace(value=value) for x, value in tapped]
        return last, stacked[: len(step.outputs)]

    def _probe(self, tap: Tap, output: Tensor) -> Tensor | None:
        """The zeros that the cell adds to an output become a sequence, which has a gradient."""
        if (zeros := tap.probe) is None or zeros.extents != output.extents:
            return None
        stack = self.stacks[zeros.node] = build.full(
            (self.length, *zeros.node.shape), 0, zeros.dtype
        )
        return Tensor(stack, (self.axis, *zeros.axes))

    def _as_scan(
        self,
        first: list[Node],
        step: _CellTrace,
        nexts: list[Node],
        emitted: list[Node],
        reverse: bool,
    ) -> list[Node]:
        """The last carries, and the stack of each emitted node."""
        checks = step.body.checks
        emitted = [*emitted, *(node for x in checks for node in (x.holds, *x.values.values()))]
        turn = build.apply("negative", self.number) if reverse else self.number
        printouts = [x.in_turn(step.body.start, turn) for x in step.body.printouts]
        emitted += [node for x in printouts for node in x.nodes]
        parameters = [*step.parameters, *self.stacks]
        body, outer = build.close_over(parameters, [*nexts, *emitted], since=step.body.start)
        op = p.Scan(body, self.length, len(first), len(self.stacks), reverse)
        results = op.results(*first, *self.stacks.values(), *outer)
        stacks = dict(zip(emitted, results[len(first) :]))
        step.body.trace.checks += [
            x._replace(holds=stacks[x.holds], values={k: stacks[v] for k, v in x.values.items()})
            for x in checks
        ]
        step.body.trace.printouts += [
            x.over_steps(map(stacks.__getitem__, x.nodes), self.length) for x in printouts
        ]
        return results

    def _as_turns(
        self,
        first: list[Node],
        step: _CellTrace,
        nexts: list[Node],
        emitted: list[Node],
        reverse: bool,
    ) -> list[Node]:
        """The same from a counted loop, which writes in place and ends at a failed check."""
        turn, length = build.parameter((), "int64"), p.SizeOf(self.length)()
        following = build.apply("add", turn, 1)
        row = build.apply("subtract", length, following) if reverse else turn
        carries = list(zip(first, step.parameters, nexts))
        for x in emitted:
            stack = build.parameter((self.length, *x.shape), x.dtype)
            carries.append((build.zeros_like(stack), stack, build.scatter("set", stack, row, x)))
        steps = {x: p.Gather(0)(stack, row) for x, stack in self.stacks.items()}
        goes_on = build.full((), True, "bool"), build.apply("less", following, length)
        return run_turns("scan", step.body, (build.zeros_like(turn), turn), goes_on, carries, steps)

    def _stacked(self, x: Tensor, stacks: dict[Node, Node], lasting: Factors) -> Tensor:
        def over_all_steps(factor: Factor) -> Factor:
            if factor in lasting or factor in self.sources:
                return self.sources.get(factor, factor)
            axes = (self.axis, *factor.axes)
            return Factor(stacks[factor.node], axes, factor.steps | {self.axis}, role=factor.role)

        axes = axis_names([self.axis, *x.axes])
        stack = Tensor(stacks[x.node], axes, union(map(over_all_steps, x.factors)))
        before = self.axes[: self.axes.index(self.axis)]
        return stack.transpose(*(axis for axis in before if axis in axes), self.axis, ...)


def _tensors(tree: Any, what: str) -> list[Tensor]:
    found = trees.leaves(tree)
    for x in found:
        if not isinstance(x, Tensor):
            raise UsageError(f"{what} must be made of tensors, but has a {type(x).__name__}.")
    return found


def _carry_and_output(returned: Any, initial: Any) -> tuple[list[Tensor], Any]:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise UsageError(
            f"A cell returns (carry, output), but this one returned {returned!r}. "
            "The output may be None."
        )
    carry, output = returned
    if trees.outline(carry) != trees.outline(initial):
        raise ShapeError(
            f"A cell must return a carry that is arranged like the first one, {initial!r}, but "
            f"returned {carry!r}."
        )
    return _tensors(carry, "The carry of a cell"), output


def recompute(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The same function, but its gradient runs it again in place of keeping its values.

    That trades time for memory. Both passes make the same random draws, and writes happen once.
    """

    @functools.wraps(function, updated=())
    def wrapped(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        trace, start = active("nk.ops.recompute"), next_serial()
        earlier = len(trace.taps)
        returned = function(*arguments, **named)
        if nan_guard() or not trace.recomputes:  # a guard could not see the gradients in a block
            return returned
        taps = trace.taps[earlier:]
        if any(x.watcher for x in taps):  # nor could whoever watches a layer in it
            return returned
        leaves = [*(x.value for x in taps), *trees.leaves(returned)]
        results = [x.node for x in leaves if isinstance(x, Tensor) and x.dtype in FLOATS]
        # Gradients are taken at the values of variables, so those stay outside the block.
        versions = {node for nodes in trace.versions.values() for node in nodes}
        given = {x for x in ordered(results) if x.serial < start or isinstance(x.op, p.Parameter)}
        given |= versions
        results = [x for x in results if x not in given]
        outer = [x for x in ordered(results, stop=given) if x in given]
        inner = {x: build.parameter(*x.type) for x in outer}
        copies = rewrite(results, inner)
        body = Region(tuple(inner.values()), tuple(copies[x] for x in results))
        # Masks, checks and writes keep the first nodes, with which `simplify` merges the body.
        block = dict(zip(results, p.Recompute(body).results(*outer)))
        for index, x in enumerate(leaves):
            if isinstance(x, Tensor) and x.node in block:
                leaves[index] = Tensor(block[x.node], x.axes, x.factors, x.zeroed)
        trace.taps[earlier:] = [x._replace(value=value) for x, value in zip(taps, leaves)]
        return cast(Result, trees.like(returned, leaves[len(taps) :]))

    return wrapped
