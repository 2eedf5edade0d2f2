"""Loops and branches that values decide on, and in which variables may be written."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

from netkiln.errors import ShapeError, UsageError
from netkiln.ir import build, control
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import FLOATS, INTEGERS, promote
from netkiln.ir.graph import Node, dependents, ordered
from netkiln.ops.operands import check_fill
from netkiln.ops.random import step_key
from netkiln.support import trees
from netkiln.tensor.bodies import Body, all_checks_hold, all_of
from netkiln.tensor.core import (
    Operand,
    Tensor,
    as_tensor,
    broadcast,
    fill_masked,
    lined_up,
    masked_by,
)
from netkiln.tensor.factors import Factor, joint_role, selected, union
from netkiln.tensor.named import common_dtype, joint_extents
from netkiln.tensor.trace import active


def fori_loop(
    lower: Tensor | int,
    upper: Tensor | int,
    body: Callable[[Tensor, Any], Any],
    initial: Any = None,
) -> Any:
    """`carry = body(i, carry)` for each i in `range(lower, upper)`, as one compiled loop.

    The body may write variables, update weights, check and draw. Gradients flow through it.

    Args:
        lower, upper: Whole numbers, or such tensors without axes.
        body: It gets i as an int64 tensor, and gives the next carry.
        initial: The first carry: tensors, or tuples, lists or dicts of them. None carries nothing.
            A tensor keeps its axes and dtype. A number takes those that the body gives it.

    >>> total = nk.compile(n="")(lambda n: nk.ops.fori_loop(0, n, lambda i, s: s + i, 0))
    >>> int(total(101))
    5050
    """
    start, stop = _bound(lower), _bound(upper)
    goes_on = (start < stop).node
    if isinstance(lower, Tensor) or isinstance(upper, Tensor):
        goes_on = _if_sound(goes_on)

    def turn(number: Tensor, carry: Any) -> tuple[Any, Node]:
        return body(number, carry), (number + 1 < stop).node

    return _loop("fori_loop", turn, initial, start.node, lambda _: goes_on)


def while_loop(
    condition: Callable[[Any], Tensor], body: Callable[[Any], Any], initial: Any = None
) -> Any:
    """`carry = body(carry)` as long as `condition(carry)` holds, as one compiled loop.

    No gradient flows through it. Ctrl-C ends the call, which has then written nothing.

    Args:
        condition: It gives a bool tensor without axes.
        body, initial: As for `fori_loop`.

    >>> @nk.compile(x="")
    ... def below_one(x):
    ...     return nk.ops.while_loop(lambda x: x >= 1, lambda x: x / 2, x)
    >>> float(below_one(12.0))
    0.75
    """
    return run_while(condition, body, initial, hoists=False)


def run_while(
    condition: Callable[[Any], Tensor], body: Callable[[Any], Any], initial: Any, *, hoists: bool
) -> Any:
    """If it `hoists`, what all turns share is computed once before them, even if there are none."""

    def test(carry: Any) -> Node:
        return _predicate(condition(carry), "The condition of while_loop must give")

    def turn(_: Tensor, carry: Any) -> tuple[Any, Node]:
        carry = _tensors(_like_carry(body(carry), initial, "while_loop"))
        return carry, test(carry)

    start = build.full((), 0, "int64")
    return _loop("while_loop", turn, initial, start, lambda x: _if_sound(test(x)), hoists)


def cond(
    condition: Tensor,
    then: Callable[..., Any],
    otherwise: Callable[..., Any] | None = None,
    *operands: Any,
) -> Any:
    """`then(*operands)` if the condition holds, else `otherwise(*operands)`. Only that one runs.

    A branch may write variables, update weights, check and draw. Gradients flow through it.

    Args:
        condition: A bool tensor without axes. To choose element by element, use `where`.
        then, otherwise, operands: Functions that give tensors of the same axes and dtypes, in the
            same tuples, lists or dicts, and their arguments. With None, the result is None.

    >>> root = nk.compile(x="")(lambda x: nk.ops.cond(x > 0, lambda: nk.ops.sqrt(x), lambda: 0))
    >>> float(root(9.0)), float(root(-9.0))
    (3.0, 0.0)
    """
    trace = active("nk.ops.cond")
    holds = _predicate(condition, "The condition of cond must be")
    bodies, returned = (Body(trace), Body(trace)), []
    for body, branch in zip(bodies, (then, (lambda *_: None) if otherwise is None else otherwise)):
        if not callable(branch):
            raise UsageError(
                f"The branches of cond are functions, such as lambda: x, not {branch!r}."
            )
        with body.recording():
            result = branch(*operands)
            returned.append(None if otherwise is None else snapshot(result))
    if trees.outline(returned[0]) != trees.outline(returned[1]):
        raise ShapeError(
            f"The branches of cond must give values that are arranged alike, but give "
            f"{returned[0]!r} and {returned[1]!r}."
        )
    places = _places(returned[0], "result")
    pairs = list(map(_alike, places, *map(trees.leaves, returned)))
    cells = list(bodies[0].written | bodies[1].written)

    def given(side: int) -> list[Node]:
        own = bodies[side]
        return [
            *(node for pair in pairs for node in (pair[side].node, *_own_mask(pair, side))),
            *(own.written.get(cell) or trace.read(cell) for cell in cells),
            *(node for x in bodies for node in (x.findings() if x is own else x.no_findings())),
            *(
                node if x is own else build.zeros_like(node)
                for x in bodies
                for printout in x.printouts
                for node in printout.nodes
            ),
        ]

    results = iter(control.cond(holds, given(0), given(1), bodies[0].start))
    chosen = []
    for a, b in pairs:
        node, factors = next(results), a.factors
        if a.factors != b.factors:
            both = [*a.factors, *b.factors]
            steps = frozenset().union(*(factor.steps for factor in both))
            factors = (Factor(next(results), _masked_axes(a, b), steps, role=joint_role(both)),)
        chosen.append(Tensor(node, a.axes, factors))
    for cell in cells:
        trace.advance(cell, next(results))
    for body in bodies:
        trace.checks += body.checks_on(results)
        body.close()
    trace.printouts += [x.on(results) for body in bodies for x in body.printouts]
    return trees.like(returned[0], chosen)


def run_turns(
    name: str,
    body: Body,
    counter: tuple[Node, Node],
    goes_on: tuple[Node, Node],
    carries: Sequence[tuple[Node, Node, Node]],
    steps: Mapping[Node, Node] | None = None,
    hoists: bool = False,
) -> list[Node]:
    """The last carries of a loop whose body is traced. Its writes and checks reach the trace.

    Args:
        counter: The first number, and the parameter that stands for it in the body.
        goes_on: Whether there is a first turn, and whether there is a next. A failed check ends it.
        carries: The first value of each, its parameter, and its next value.
        steps: Further parameters of the body, each with the way to work it out in a turn.
        hoists: As for `run_while`.
    """
    trace, number = body.trace, counter[1]
    key = f"turn{body.start}"
    body.checks[:] = [
        x._replace(
            message=f"{x.message} That was in turn {{{key}}} of {name}.",
            values={**x.values, key: build.broadcast(number, x.holds.shape, ())},
        )
        if x.error
        else x
        for x in body.checks
    ]
    findings, printouts = body.findings(), [x.in_turn(body.start, number) for x in body.printouts]
    verdicts = [x.holds for x in body.checks_on(iter(findings))]
    every = [
        (goes_on[0], build.parameter((), "bool"), all_of([goes_on[1], *verdicts])),
        (counter[0], number, build.apply("add", number, 1)),
        *carries,
        *(
            (p.StopGradient()(trace.read(x)), old, body.written[x])
            for x, old in body.carried.items()
        ),
        *((x, build.parameter(*x.type), new) for x, new in zip(body.no_findings(), findings)),
        *(carry for x in printouts for carry in x.carries()),
    ]
    first, parameters, nexts = zip(*every)
    if steps:
        region, outer = build.close_over([*parameters, *steps], nexts, body.start, hoists=False)
        nexts = tuple(region.inline([*parameters, *steps.values(), *outer]))
    region, outer = build.close_over(parameters, nexts, body.start, hoists=hoists)
    results = iter(p.While(region, len(first), name != "while_loop").results(*first, *outer)[2:])
    last = [next(results) for _ in carries]
    for cell in body.carried:
        trace.advance(cell, next(results))
    trace.checks += body.checks_on(results)
    trace.printouts += [x.on(results) for x in printouts]
    return last


def _loop(
    name: str,
    turn: Callable[[Tensor, Any], tuple[Any, Node]],
    initial: Any,
    start: Node,
    begins: Callable[[Any], Node],
    hoists: bool = False,
) -> Any:
    """The body is traced again until its carries have their types and its writes are all known."""
    trace, given = active(f"nk.ops.{name}"), trees.leaves(snapshot(initial))
    places, carries = _places(initial, "carry"), trees.leaves(_tensors(given))
    draws, place = trace.draws, trace.loops
    # When an outer body is traced again, this one likely writes what it did the last time.
    cells = guessed = trace.loop_writes.get(place, [])
    while True:
        trace.draws, trace.loops = draws, place + 1
        body, number = Body(trace), build.parameter((), "int64")
        inner = [Tensor(build.parameter(*x.node.type), x.axes, x.factors) for x in carries]
        with body.turn(step_key(trace.key, number), cells):
            returned, goes_on = turn(Tensor(number, ()), trees.like(initial, inner))
            new = trees.leaves(snapshot(_like_carry(returned, initial, name)))
            new = [lined_up(pair)[1] for pair in zip(inner, new)]
        varying = [number, *(x.node for x in inner), *body.carried.values()]
        fitted = [_first_carry(name, *x, varying) for x in zip(places, given, carries, new)]
        written = body.changed() if cells is guessed else list(body.written)
        if list(map(form, fitted)) == list(map(form, carries)) and {*written} == {*cells}:
            break
        carries, cells = fitted, written
        trace.loop_writes[place] = cells
        body.close()
    nexts = []
    for old, x in zip(inner, new):
        x = broadcast(as_tensor(x, old.dtype), old.extents)
        nexts.append(selected(x.node, old.axes, union([*x.factors, *old.factors]), old.node))
    triples = [(x.node, old.node, following) for x, old, following in zip(carries, inner, nexts)]
    first_turn = begins(trees.like(initial, carries))
    last = run_turns(name, body, (start, number), (first_turn, goes_on), triples, hoists=hoists)
    body.close()
    return trees.like(initial, (Tensor(node, x.axes, x.factors) for node, x in zip(last, carries)))


def form(x: Tensor) -> tuple[Any, ...]:
    return x.axes, x.dtype, x.factors


def _first_carry(
    name: str, place: str, given: Operand, old: Tensor, new: Operand, varying: Sequence[Node]
) -> Tensor:
    """The first carry, with the mask that every turn gives it, and for a number with its type."""
    if not isinstance(new, Tensor):
        if isinstance(given, Tensor):
            check_fill(new, old)
        new = as_tensor(new, old.dtype if old.dtype in FLOATS else common_dtype(old, new))
        new = broadcast(new.astype(old.dtype) if isinstance(given, Tensor) else new, old.extents)
    if not isinstance(given, Tensor):
        wide = as_tensor(given, promote([old.dtype, new.dtype]))
        old = masked_by(broadcast(wide, joint_extents(old, new)), old.factors)
    elif (old.extents, old.dtype) != (new.extents, new.dtype):
        raise ShapeError(
            f"The {place} of {name} starts as {old}, but a turn makes it {new}. It must keep its "
            "axes, their sizes and its dtype: start with a tensor of that type, or with a number."
        )
    changing = dependents(ordered(x.node for x in new.factors), varying)
    masked_axes = {x.axes for x in old.factors}
    return masked_by(
        old, [x for x in new.factors if x.node not in changing and x.axes not in masked_axes]
    )


def _like_carry(returned: Any, initial: Any, name: str) -> Any:
    if initial is None:
        return None
    if trees.outline(returned) != trees.outline(initial):
        raise ShapeError(
            f"The body of {name} must return a carry that is arranged like the first one, "
            f"{initial!r}, but returned {returned!r}."
        )
    return returned


def _alike(place: str, a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    """What two branches give, with its axes in one order. A number takes the other's type."""
    dtype, extents = (
        common_dtype(a, b),
        joint_extents(*[x for x in (a, b) if isinstance(x, Tensor)][:1]),
    )
    if (
        isinstance(a, Tensor)
        and isinstance(b, Tensor)
        and (a.extents, a.dtype) != (b.extents, b.dtype)
    ):
        raise ShapeError(
            f"The {place} of cond is {a} in one branch and {b} in the other. Both need the same "
            "axes, sizes and dtype."
        )
    return broadcast(as_tensor(a, dtype), extents), broadcast(as_tensor(b, dtype), extents)


def _masked_axes(a: Tensor, b: Tensor) -> tuple[str, ...]:
    return tuple(axis for axis in a.axes if any(axis in x.axes for x in (*a.factors, *b.factors)))


def _own_mask(pair: tuple[Tensor, Tensor], side: int) -> list[Node]:
    """Where the branches differ in their masks, each gives its own."""
    if pair[0].factors == pair[1].factors:
        return []
    axes = _masked_axes(*pair)
    everywhere = build.full(tuple(pair[0].extents[axis] for axis in axes), True, "bool")
    return [selected(everywhere, axes, pair[side].factors, False)]


def _if_sound(goes_on: Node) -> Node:
    """After a failed check no loop starts, as it might never end."""
    return build.apply("and", goes_on, all_checks_hold(active("A loop")))


def _bound(x: Any) -> Tensor:
    is_tensor = isinstance(x, Tensor) and x.dtype in INTEGERS and not x.axes
    if not is_tensor and (
        isinstance(x, bool) or not isinstance(x, Integral) or abs(int(x)) >= 2**63
    ):
        raise ShapeError(
            f"The bounds of fori_loop are whole numbers, or such tensors without axes, not {x!r}."
        )
    return fill_masked(as_tensor(x, "int64"))


def _predicate(x: Any, what: str) -> Node:
    if not isinstance(x, Tensor) or x.dtype != "bool" or x.axes:
        raise ShapeError(
            f"{what} a bool tensor without axes, not {x!r}. Reduce one that has axes with .any() "
            "or .all()."
        )
    return selected(x.node, (), x.factors, False)


def snapshot(tree: Any) -> Any:
    """The tree, with each variable's value at this point."""
    found = trees.leaves(tree)
    common_dtype(0, *found)  # it refuses what is neither a tensor nor a number
    return trees.like(
        tree,
        [
            Tensor(x.node, x.axes, x.factors, x.zeroed) if isinstance(x, Tensor) else x
            for x in found
        ],
    )


def _tensors(tree: Any) -> Any:
    return trees.like(tree, [as_tensor(x, common_dtype(x)) for x in trees.leaves(tree)])


def _places(tree: Any, name: str) -> list[str]:
    """How Python would name each leaf."""
    if isinstance(tree, Mapping | list | tuple):
        keys = tree if isinstance(tree, Mapping) else range(len(tree))
        names = [f".{x}" for x in getattr(tree, "_fields", ())] or [f"[{x!r}]" for x in keys]
        return [
            x for end, part in zip(names, trees.members(tree)) for x in _places(part, name + end)
        ]
    return [] if tree is None else [name]
