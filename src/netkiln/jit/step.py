"""`compile`: from a function on tensors to a function on arrays."""

from __future__ import annotations

import functools
import inspect
import math
import secrets
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np

from netkiln import config
from netkiln.data.frames import Names
from netkiln.data.padding import Argument, Padded, with_twins
from netkiln.engines.base import Cell, CheckFailed, Guards, KernelProfile, Profile, Runner
from netkiln.errors import Error, ShapeError, UsageError
from netkiln.ir.graph import Array, Type
from netkiln.ir.sizes import Size, symbol
from netkiln.jit.columns import noting, with_names
from netkiln.jit.traced import Signature, Traced
from netkiln.ops.operands import explaining_tensors
from netkiln.ops.random import call_key
from netkiln.support import forks
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import is_tracing

MAX_REMEMBERED_SHAPES = 1024

_all: WeakSet[Compiled] = WeakSet()
_listing = forks.new_lock()


class Executable(NamedTuple):
    """A trace, compiled for arrays of one set of shapes."""

    traced: Traced
    sizes: dict[str, int]
    runner: Runner

    def fallback(self, failed: CheckFailed, arrays: Sequence[Array]) -> Executable:
        """The call to make in place of one whose assumption failed. Any other failure raises."""
        if error := self.traced.failure(failed.index, arrays, self.sizes):
            raise error from None
        traced = self.traced.fallback
        return Executable(traced, self.sizes, traced.prepare(self.sizes))

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        try:
            return self.runner(arrays)
        except CheckFailed as failed:
            return self.fallback(failed, arrays).run(arrays)

    def profile(self, arrays: Sequence[Array]) -> Profile:
        try:
            return self.runner.profile(arrays)
        except CheckFailed as failed:
            return self.fallback(failed, arrays).profile(arrays)


def checked_seed(seed: int | None) -> int:
    """The seed itself, or a fresh one for None."""
    if seed is None:
        return secrets.randbits(63)
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= seed < 2**64:
        raise UsageError(f"A seed is None or a whole number from 0 to 2**64 - 1, not {seed!r}.")
    return int(seed)


class Compiled:
    """A function with its traces, its code for each set of shapes, and its count of random draws.

    A call draws by `seed` and by its number: `calls`, or else what `counter` gives. That reads a
    variable which the program itself advances, so that the count is saved and undone with it.
    A `tracer` gets a signature with the function that traces it, and may know the result already.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Argument],
        seed: int,
        counter: Callable[[], int] | None = None,
        tracer: Callable[[Any, Callable[..., Traced]], Traced] | None = None,
    ) -> None:
        self.function, self.arguments = function, tuple(arguments)
        self.seed, self.calls, self._counter, self._tracer = seed, 0, counter, tracer
        self.traces: dict[tuple[Any, ...], list[Traced]] = {}
        self._known: dict[tuple[Any, ...], Executable] = {}
        self._changes = Guards.changes
        self._preparing, self.running = forks.new_reentrant_lock(), forks.new_lock()
        with _listing:
            _all.add(self)

    def run(self, values: Sequence[Any], number: int | None = None) -> Any:
        """The results for these arguments. With a `number`, it draws as the call of that number."""
        if is_tracing():
            return self._inlined(values)
        arrays, code = self.look_up(values)
        traced = code.traced
        if traced.is_random:
            return traced.rebuild(self._run_with_key(code, arrays, number))
        try:  # the usual case, without the Python calls of `code.run` and `rebuild`
            if traced.takes_turns:
                with self.running:
                    results = code.runner(arrays)
            else:
                results = code.runner(arrays)
        except CheckFailed as failed:
            with self.turn(code):
                results = code.fallback(failed, arrays).run(arrays)
        if traced.is_one_tensor:
            return results[0] if results[0].ndim else results[0][()]
        return traced.rebuild(results)

    def turn(self, code: Executable) -> AbstractContextManager[Any]:
        """The lock to hold while this code runs, if calls of it must not overlap."""
        return self.running if code.traced.takes_turns else nullcontext()

    def explain(self, values: Sequence[Any]) -> Explanation:
        arrays, code = self.look_up(values)
        if code.traced.is_random:
            arrays.append(call_key(self.seed, self.calls))
        return Explanation(*code.profile(arrays))

    def release(self) -> None:
        with self._preparing:
            self.traces, self._known = {}, {}

    def uses(self, cells: Set[Cell]) -> bool:
        with self._preparing:
            traces = (x for candidates in self.traces.values() for x in candidates)
            return any(not cells.isdisjoint(x.cells) for x in traces)

    def reserve_number(self) -> int:
        """Count a call before it runs, since others may start before it ends."""
        with self.running:
            self.calls += 1
            return self.calls - 1

    def return_number(self, number: int) -> None:
        """Take back the number of a call that had no effect, unless a later one is in use."""
        with self.running:
            self.calls -= self.calls == number + 1

    def look_up(self, values: Sequence[Any]) -> tuple[list[Array], Executable]:
        """The arrays to pass, and the code for their shapes, which is compiled if need be."""
        if self._changes != Guards.changes:
            self._changes, self._known = Guards.changes, {}
        known = self._known  # if another thread freezes a weight meanwhile, it drops this dict
        key: list[Any] = [config.current()]
        for value in values:
            if type(value) is not np.ndarray or not value.flags.carray:
                break
            key += value.shape, value.dtype
        else:
            if call := known.get(tuple(key)):
                return list(values), call
        columns: tuple[Names, ...] = ()
        if not {np.ndarray, Padded}.issuperset(map(type, values)):
            values, columns = zip(*map(with_names, values))
            columns = columns if any(columns) else ()
        batches = with_twins(list(map(Argument.padded, self.arguments, values)))
        arrays = [batch.values for batch in batches]
        exact = (key[0], *(part for x in arrays for part in (x.shape, x.dtype)))
        if masks := [mask for batch in batches for mask in batch.masks.values()]:
            exact += tuple(tuple(batch.masks) for batch in batches)
        exact += (columns,) if columns else ()
        call = known.get(exact)
        if call is None:
            with self._preparing:
                call = self._prepare(batches, columns)
                if len(known) >= MAX_REMEMBERED_SHAPES:
                    known.clear()
                known[exact] = call
        return arrays + masks, call

    def _prepare(self, batches: Sequence[Padded], columns: tuple[Names, ...]) -> Executable:
        arrays = [batch.values for batch in batches]
        signature, sizes = _signature(self.arguments, batches)
        candidates = self.traces.setdefault((*signature, *columns), [])
        traced = next((x for x in candidates if x.still_holds()), None)
        if traced is None:
            try:
                function = noting(self.function, columns)
                names = [x.name for x in self.arguments]
                make = functools.partial(Traced, function, signature, names)
                traced = self._tracer((signature, columns), make) if self._tracer else make()
            except ShapeError as error:
                if any(name.endswith("'") for name in sizes):
                    shapes = (
                        f"{a.name!r} has shape {x.shape}" for a, x in zip(self.arguments, arrays)
                    )
                    error.args = (f"{error} Here {', '.join(shapes)}.",)
                raise
            candidates.append(traced)
        traced.check_sizes(sizes)
        return Executable(traced, sizes, traced.prepare(sizes))

    def _run_with_key(
        self, code: Executable, arrays: list[Array], number: int | None
    ) -> list[Array]:
        if code.traced.takes_turns:
            with self.running:
                if number is None:
                    number = self._counter() if self._counter else self.calls
                results = code.run([*arrays, call_key(self.seed, number)])
                self.calls += 1
                return results
        reserved = self.reserve_number()
        try:
            return code.run([*arrays, call_key(self.seed, reserved if number is None else number)])
        except Error:
            self.return_number(reserved)
            raise

    def _inlined(self, values: Sequence[Any]) -> Any:
        """Called inside another step, a step becomes part of it."""
        if not all(isinstance(x, Tensor) for x in values):
            raise UsageError(
                "Arrays cannot be computed on while a step is traced. Pass tensors, and call a "
                "model as model(x), not model.predict(x)."
            )
        return self.function(*values)


class Step:
    """A compiled function: NumPy in, NumPy out, in one call of the engine.

    Its random draws depend only on `seed` and on `calls`, the number of calls that have drawn.

    Args:
        function, arguments: The function on tensors, and the name and axes of each argument.
        seed: Fixes the draws. None takes a fresh one.
    """

    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Argument], seed: int | None = None
    ) -> None:
        self.function, self.arguments, self._arity = function, tuple(arguments), len(arguments)
        self._compiled = Compiled(function, arguments, checked_seed(seed))

    def __call__(self, *values: Any, **named: Any) -> Any:
        if named or len(values) != self._arity:
            values = self._in_order(values, named)
        return self._compiled.run(values)

    @property
    def seed(self) -> int:
        """It fixes the random draws, and may be assigned."""
        return self._compiled.seed

    @seed.setter
    def seed(self, value: int) -> None:
        self._compiled.seed = value

    @property
    def calls(self) -> int:
        """The number of calls that have drawn. Assign it to repeat or to resume their draws."""
        return self._compiled.calls

    @calls.setter
    def calls(self, value: int) -> None:
        self._compiled.calls = value

    def explain(self, *values: Any, **named: Any) -> Explanation:
        """The kernels that a call runs, what is fused in each, and its time. Changes nothing.

        Args:
            values, named: The arguments of that call.
        """
        return self._compiled.explain(self._in_order(values, named))

    def release(self) -> None:
        """Free the traces, code and workspaces. The next call makes them again."""
        self._compiled.release()

    def _in_order(self, values: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
        names = [argument.name for argument in self.arguments]
        if len(values) > len(names) or set(named) != set(names[len(values) :]):
            given = [f"{len(values)} by position", *map(repr, named)]
            raise UsageError(
                f"The step takes the arguments ({', '.join(names)}), but got {', '.join(given)}."
            )
        return (*values, *(named[name] for name in names[len(values) :]))


def compiled_of(step: Step) -> Compiled:
    """The library's own view of a step."""
    return step._compiled  # noqa: SLF001


def release_steps_on(cells: Set[Cell]) -> None:
    """Release every step that reads or writes one of these variables."""
    with _listing:
        found = list(_all)
    for compiled in found:
        if compiled.uses(cells):
            compiled.release()


def _signature(
    arguments: Sequence[Argument], batches: Sequence[Padded]
) -> tuple[Signature, dict[str, int]]:
    """Variable axes of one name share a symbol where their sizes agree."""
    sizes: dict[str, int] = {}
    types = []
    for (name, axes, variable), batch in zip(arguments, batches):
        array = batch.values
        if array.ndim != len(axes):
            raise ShapeError(
                f"The argument {name!r} must have the axes ({', '.join(axes)}), but has the shape "
                f"{array.shape}."
            )
        shape: list[Size] = []
        for axis, size in zip(axes, array.shape):
            if size == 0:
                raise ShapeError(
                    f"The argument {name!r} is empty along {axis}: its shape is {array.shape}. "
                    "Every axis needs at least one element."
                )
            letter = axis
            while axis in variable and sizes.setdefault(letter, size) != size:
                letter += "'"
            shape.append(symbol(letter) if axis in variable else size)
        types.append(Type(tuple(shape), array.dtype.name))
    masks = tuple(tuple(batch.masks) for batch in batches)
    return Signature(tuple(argument.axes for argument in arguments), tuple(types), masks), sizes


def compile(*, seed: int | None = None, **axes: str) -> Callable[[Callable[..., Any]], Step]:
    """Compile a function on tensors, given the axes of each argument ("" for a scalar).

    The function is traced once for each set of dtypes and sizes. N, and any axis written with a
    question mark ("N T? C"), may change size without a new trace. An argument may be `nk.Masked`,
    or, if it has such an axis, a list of examples of different lengths.

    Args:
        seed: Fixes the random draws. None takes a fresh one.
        axes: The axes of each argument, under its name.

    >>> @nk.compile(x="N C")
    ... def row_sums(x):
    ...     return x.sum("C")
    >>> row_sums(np.ones((2, 3))).tolist()
    [3.0, 3.0]
    """

    def decorate(function: Callable[..., Any]) -> Step:
        parameters = inspect.signature(function).parameters
        unnamed = [n for n, p in parameters.items() if n not in axes and p.default is p.empty]
        if unnamed or not axes.keys() <= parameters.keys():
            raise UsageError(
                f"nk.compile needs the axes of each argument ({', '.join(parameters)}) of the "
                f'function, as in x="N C", but got those of ({", ".join(axes)}).'
            )
        names = [name for name in parameters if name in axes]
        arguments = [Argument.parse(name, axes[name]) for name in names]
        explained = explaining_tensors()(function)
        step = Step(lambda *tensors: explained(**dict(zip(names, tensors))), arguments, seed)
        functools.update_wrapper(step, function, updated=())
        return step

    return decorate


@dataclass(frozen=True, repr=False)
class Explanation:
    """The kernels of a step in running order, its workspace and its time. Print it."""

    engine: str
    workspace_bytes: int
    kernels: tuple[KernelProfile, ...]
    seconds: float

    def __repr__(self) -> str:
        header = (
            f"{self.engine}: {len(self.kernels)} kernels, {self.workspace_bytes:,} bytes of "
            f"workspace, {self.seconds * 1e6:,.1f} us a call"
        )
        rows: list[tuple[str, ...]] = [("us", "GFLOP/s", "pieces", "from", "schedule", "work")]
        for kernel in self.kernels:
            rate = f"{kernel.flops / max(kernel.seconds, 1e-9) / 1e9:.1f}"
            time, pieces = f"{kernel.seconds * 1e6:.1f}", str(kernel.pieces)
            rows.append((time, rate, pieces, kernel.origin, kernel.schedule, kernel.work))
        sides = ">>><<<"
        if any(math.isnan(kernel.seconds) for kernel in self.kernels):
            rows, sides = [("from", "gives", "work"), *(row[3:] for row in rows[1:])], "<<<"
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = (
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths))
            for row in rows
        )
        return "\n".join([header, *map(str.rstrip, lines)] if self.kernels else [header])
