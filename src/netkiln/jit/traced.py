"""A Python function, traced once for one signature into a program."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from netkiln import config, engines
from netkiln.data.padding import Layout, Padded
from netkiln.engines.base import Runner
from netkiln.engines.reference import ReferenceRunner
from netkiln.errors import Error, ShapeError, UsageError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.control import has_while
from netkiln.ir.graph import Array, Node, Program, Type, ordered
from netkiln.ir.simplify import simplify
from netkiln.ir.sizes import evaluate
from netkiln.jit.printing import PrintingRunner, show
from netkiln.support import trees
from netkiln.tensor.bodies import verdict
from netkiln.tensor.core import Tensor, fill_masked, masked_by
from netkiln.tensor.factors import Factor, joined, new_factor
from netkiln.tensor.trace import tracing, with_locks


class Signature(NamedTuple):
    """The axes, the type and the factors of the mask of each argument."""

    axes: tuple[tuple[str, ...], ...]
    types: tuple[Type, ...]
    masks: tuple[tuple[Layout, ...], ...]


class WithMask:
    """Returned from a step in place of the tensor, it gives a `Padded`: the array and its mask."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Traced:
    """The program takes the arguments, then the factors of their masks, then any random key."""

    def __init__(
        self,
        function: Callable[..., Any],
        signature: Signature,
        names: Sequence[str] = (),
        is_fallback: bool = False,
    ) -> None:
        self._again = functools.partial(Traced, function, signature, names)
        arguments = [build.parameter(*type) for type in signature.types]
        self._names = dict(zip(arguments, names))
        with tracing() as trace:
            trace.is_fallback = is_fallback
            trace.assumptions.append((_debugs_nans, _debugs_nans()))
            trace.debug_nans = _debugs_nans()
            tensors = list(map(Tensor, arguments, signature.axes))
            masks = [[_factor(x, at) for at in mask] for x, mask in zip(tensors, signature.masks)]
            arguments += [factor.node for mask in masks for factor in mask]
            for own, layouts in zip(masks, signature.masks):
                twin = masks[layouts[0].twin] if own and layouts[0].twin is not None else own
                if own and twin[0].extents == own[0].extents:
                    own[:] = twin
            returned = function(*map(masked_by, tensors, masks))
            outputs = [_output(x) for x in trees.leaves(returned)]
        results = [node for nodes, _ in outputs for node in nodes]
        self._forms = [form for _, form in outputs]
        self._structure = trees.like(returned, range(len(outputs)))
        self.is_one_tensor = isinstance(returned, Tensor)
        self._is_flat = type(returned) in (tuple, list) and all(
            isinstance(x, Tensor) for x in returned
        )
        self.trace, self.cells = trace, list(trace.versions)
        self.is_random = trace.draws > 0
        program = Program(
            arguments=(*arguments, trace.key) if self.is_random else tuple(arguments),
            state=tuple(versions[0] for versions in trace.versions.values()),
            results=(*results, *self._printed),
            updates={v[0]: v[-1] for v in trace.versions.values() if len(v) > 1},
            checks=tuple(map(verdict, trace.checks)),
        )
        _refuse_strangers(program)
        if True in trace.concurrent:
            program, self.cells = with_locks(program, self.cells, trace.locks, trace.gradients)
        self.program = self._printing = simplify(program)
        if self._printed:
            self.program = simplify(replace(program, results=tuple(results)))
        self.takes_turns = trace.concurrent != {True} and bool(self.program.updates or trace.draws)
        """Whether calls must wait for each other."""

    @functools.cached_property
    def fallback(self) -> Traced:
        """The program that assumes nothing about values."""
        return self._again(is_fallback=True)

    @property
    def _printed(self) -> list[Node]:
        return [node for x in self.trace.printouts for node in x.nodes]

    def prepare(self, sizes: Mapping[str, int]) -> Runner:
        """A runner on the engine in force. Unlike `program`, it does what `ops.print` asks."""
        runner = engines.prepare(self._printing, self.cells, sizes, config.current())
        return PrintingRunner(runner, self.trace.printouts) if self.trace.printouts else runner

    def still_holds(self) -> bool:
        return all(look_up() == value for look_up, value in self.trace.assumptions)

    def check_sizes(self, sizes: Mapping[str, int]) -> None:
        for slack, message, named, where in self.trace.requirements:
            if evaluate(slack, sizes) < 0:
                known = {name: evaluate(size, sizes) for name, size in named.items()}
                raise ShapeError(_located(where, message.format(**known)))

    def failure(
        self, index: int, arguments: Sequence[Array], sizes: Mapping[str, int]
    ) -> Error | None:
        """The error of a failed check, or None if only an assumption has failed.

        Nothing was written, so the culprit can be found by computing it again.
        """
        check = self.trace.checks[index]
        if check.error is None:
            return None
        if printed := self._printed:
            show(
                self.trace.printouts,
                map(self._values(printed, arguments, sizes).__getitem__, printed),
            )
        found = {}
        if check.values:
            arrays = self._values([check.holds, *check.values.values()], arguments, sizes)
            first = np.argmin(arrays[check.holds])
            found = {name: arrays[node].flat[first] for name, node in check.values.items()}
        source = self._source(check.values["value"]) if "value" in check.values else ""
        return check.error(_located(check.origin, check.message.format(**found) + source))

    def _values(
        self, nodes: Sequence[Node], arguments: Sequence[Array], sizes: Mapping[str, int]
    ) -> Mapping[Node, Array]:
        """NumPy needs no compilation, but in a loop it is slow, and its rounding might stray."""
        if not has_while(nodes):
            return ReferenceRunner(self.program, self.cells, sizes).values(nodes, arguments)
        program = simplify(Program(self.program.arguments, self.program.state, tuple(nodes)))
        return dict(
            zip(nodes, engines.prepare(program, self.cells, sizes, config.current())(arguments))
        )

    def _source(self, value: Node) -> str:
        """A sentence that names the argument, if the value follows from just that one."""
        nodes = set(ordered([value]))
        names = [name for node, name in self._names.items() if node in nodes]
        is_data = len(names) == 1 and nodes.isdisjoint(self.program.state)
        is_data &= not any(isinstance(x.op, p.While | p.Cond) for x in nodes)
        return f" It comes from the array for {names[0]!r}." if is_data else ""

    def rebuild(self, arrays: list[Array]) -> Any:
        """The function's own result, with arrays in place of tensors."""
        if self.is_one_tensor:
            return arrays[0] if arrays[0].ndim else arrays[0][()]
        if self._is_flat:  # walking a tree takes longer than a small step does
            return type(self._structure)([x if x.ndim else x[()] for x in arrays])
        found, outputs = iter(arrays), list[Any]()
        for form in self._forms:
            array = next(found)
            if form is None:
                outputs.append(array if array.ndim else array[()])
            else:
                outputs.append(Padded(array, form[0], {at: next(found) for at in form[1]}))
        return trees.like(self._structure, outputs)


def _debugs_nans() -> bool:
    return config.current().debug_nans


def _located(where: str, message: str) -> str:
    return f"{where}: {message}" if where else message


def _factor(x: Tensor, layout: Layout) -> Factor:
    shape = tuple(x.extents[axis] for axis in layout.axes)
    return new_factor(build.parameter(shape, "bool"), layout.axes, layout.packed, layout.role)


def _output(result: Any) -> tuple[list[Node], tuple[tuple[str, ...], list[Layout]] | None]:
    """The nodes that a returned value needs; and for `WithMask`, its axes and its factors'."""
    x = result.tensor if isinstance(result, WithMask) else result
    if not isinstance(x, Tensor):
        raise UsageError(
            "A compiled function returns tensors, None, or tuples, lists and dicts of them, "
            f"but this one returned a {type(x).__name__}."
        )
    if x is result:
        return [fill_masked(x).node], None
    factors = [joined(x.factors)] if x.factors else []
    layouts = [Layout(factor.axes, factor.packed) for factor in factors]
    return [fill_masked(x).node, *(factor.node for factor in factors)], (x.axes, layouts)


def _refuse_strangers(program: Program) -> None:
    own = {*program.arguments, *program.state}
    if any(isinstance(x.op, p.Parameter) and x not in own for x in ordered(program.roots)):
        raise UsageError(
            "This step uses a tensor that was made while another step or model was traced, or "
            "inside a loop. Pass its value as an argument or a carry, or keep it in an nk.Weight."
        )
