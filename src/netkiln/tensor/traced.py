"""A Python function, traced once for one signature into a program."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from netkiln.engines.reference import ReferenceRunner
from netkiln.errors import Error, ShapeError, UsageError
from netkiln.ir import build
from netkiln.ir import primitives as p
from netkiln.ir.graph import Array, Node, Program, Type, ordered, origin
from netkiln.ir.simplify import simplify
from netkiln.ir.sizes import evaluate
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import tracing


class Signature(NamedTuple):
    """The axes and the type of each argument."""

    axes: tuple[tuple[str, ...], ...]
    types: tuple[Type, ...]


class Traced:
    def __init__(self, function: Callable[..., Any], signature: Signature) -> None:
        arguments = [build.parameter(*type) for type in signature.types]
        results: list[Node] = []
        with tracing() as trace:
            self.structure = _flatten(function(*map(Tensor, arguments, signature.axes)), results)
        self.trace, self.cells = trace, list(trace.versions)
        self.is_random = trace.draws > 0
        checks = []
        for check in trace.checks:
            with origin(check.origin):
                checks.append(build.reduce("minimum", check.holds, range(check.holds.rank)))
        program = Program(
            arguments=(*arguments, trace.key) if self.is_random else tuple(arguments),
            state=tuple(versions[0] for versions in trace.versions.values()),
            results=tuple(results),
            updates={v[0]: v[-1] for v in trace.versions.values() if len(v) > 1},
            checks=tuple(checks),
        )
        _refuse_strangers(program)
        self.program = simplify(program)

    def still_holds(self) -> bool:
        return all(look_up() == value for look_up, value in self.trace.assumptions)

    def check_sizes(self, sizes: Mapping[str, int]) -> None:
        for slack, message, named, where in self.trace.requirements:
            if evaluate(slack, sizes) < 0:
                known = {name: evaluate(size, sizes) for name, size in named.items()}
                raise ShapeError(_located(where, message.format(**known)))

    def failure(self, index: int, arguments: Sequence[Array], sizes: Mapping[str, int]) -> Error:
        """The error of a failed check. Nothing was written, so NumPy can find the culprit."""
        check = self.trace.checks[index]
        found = {}
        if check.values:
            runner = ReferenceRunner(self.program, self.cells, sizes)
            arrays = runner.values([check.holds, *check.values.values()], arguments)
            first = np.argmin(arrays[check.holds])
            found = {name: arrays[node].flat[first] for name, node in check.values.items()}
        return check.error(_located(check.origin, check.message.format(**found)))

    def rebuild(self, arrays: list[Array]) -> Any:
        """The function's own result, with arrays in place of tensors."""
        return _unflatten(self.structure, iter(arrays))


def _located(where: str, message: str) -> str:
    return f"{where}: {message}" if where else message


def _flatten(result: Any, nodes: list[Node]) -> Any:
    if isinstance(result, Tensor):
        nodes.append(result.node)
        return Tensor
    if isinstance(result, Mapping):
        return {key: _flatten(value, nodes) for key, value in result.items()}
    if isinstance(result, list | tuple):
        return _like(result, [_flatten(value, nodes) for value in result])
    if result is not None:
        raise UsageError(
            "A compiled function returns tensors, None, or tuples, lists and dicts of them, "
            f"but this one returned a {type(result).__name__}."
        )
    return None


def _unflatten(structure: Any, arrays: Iterator[Array]) -> Any:
    if structure is Tensor:
        array = next(arrays)
        return array if array.ndim else array[()]
    if isinstance(structure, dict):
        return {key: _unflatten(value, arrays) for key, value in structure.items()}
    return structure and _like(structure, [_unflatten(value, arrays) for value in structure])


def _like(sequence: Any, items: list[Any]) -> Any:
    return getattr(sequence, "_make", type(sequence))(items)


def _refuse_strangers(program: Program) -> None:
    own = {*program.arguments, *program.state}
    if any(isinstance(x.op, p.Parameter) and x not in own for x in ordered(program.roots)):
        raise UsageError(
            "This step uses a tensor that was made while another step or model was traced. "
            "Pass its value as an argument, or keep it in an nk.Weight."
        )
