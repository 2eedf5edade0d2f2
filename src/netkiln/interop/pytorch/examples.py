"""The example that a module is traced on: its inputs, their axes, and batches of other sizes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from netkiln.data.axes import BATCH
from netkiln.errors import UsageError
from netkiln.interop.importing import Inputs, Sizes, by_name, sizes_of
from netkiln.interop.pytorch.tracing import Tensors
from netkiln.module.composite import claim

Layout = dict[str, Sizes]
"""The axes of each input, with None for a size that varies."""

_OTHER_LENGTHS: list[Callable[[int], int]] = [lambda n: n + 1, lambda n: n - 1, lambda n: 2 * n]


class Example:
    """The arguments of one call of a module. Those that are no arrays stay as they are."""

    def __init__(self, module: nn.Module, given: Any) -> None:
        self._module, self._is_by_name = module, isinstance(given, Mapping)
        if not self._is_by_name:
            values = given if isinstance(given, tuple | list) else (given,)
            given = dict(zip(_argument_names(module, len(values)), values))
        self._arguments = dict(given)
        is_wide = any(x.dtype == torch.float64 for x in module.parameters())
        self.inputs = {
            name: _tensor(x, torch.float64 if is_wide else torch.float32)
            for name, x in given.items()
            if isinstance(x, torch.Tensor | np.ndarray)
        }
        if not self.inputs or any(not x.dim() or not x.numel() for x in self.inputs.values()):
            raise UsageError(
                "The example is a batch that the module takes: a tensor or an array, or a tuple or "
                "a dict of them, each with at least one row."
            )

    def forward(self, module: nn.Module, inputs: Tensors) -> Any:
        arguments = self._arguments | dict(inputs)
        return module(**arguments) if self._is_by_name else module(*arguments.values())

    def run(self, inputs: Tensors) -> Any:
        with torch.enable_grad():  # without it, a transformer takes a way that clears its padding
            return self.forward(self._module, {k: x.clone() for k, x in inputs.items()})

    def layouts(self, described: Inputs) -> Iterator[Layout]:
        """Those to try, best first. Unless the user says, T varies if the module lets it."""
        chosen = by_name(described, list(self.inputs))
        own = {name: self._as_described(name, sizes_of(x)) for name, x in chosen.items()}
        orders = ["T C", "C T"]
        if any(isinstance(part, nn.Conv1d) for part in self._module.modules()):
            orders.reverse()
        for order in orders:
            layout = self._usual(order, varies=True) | own
            if layout != self._usual(order, varies=False) | own and self.resized(layout):
                yield layout
                yield self._usual(order, varies=False) | own
                return
        yield self._usual(orders[0], varies=False) | own

    def batch(self, layout: Layout, rows: int, length: Callable[[int], int] = int) -> Tensors:
        """So many rows, all different if they are floats, with each variable size changed."""
        found = {}
        for name, x in self.inputs.items():
            for at, (axis, size) in enumerate(layout[name].items()):
                old = x.shape[at]
                places = torch.arange(rows if axis == BATCH else size or max(length(old), 1))
                x = x.index_select(at, places % old)
                if axis == BATCH and x.is_floating_point() and "mask" not in name:
                    x = (x.movedim(at, -1) * 0.75 ** (places // old)).movedim(-1, at)
            found[name] = x.contiguous()
        return found

    def resized(self, layout: Layout) -> Tensors | None:
        """Three rows with other variable sizes than the example's, if the module takes any."""
        for length in _OTHER_LENGTHS:
            with suppress(Exception):
                self.run(batch := self.batch(layout, 3, length))
                return batch
        return None

    def _as_described(self, name: str, sizes: Sizes) -> Sizes:
        shape = self.inputs[name].shape
        fits = len(sizes) == len(shape) and all(
            a in (None, b) for a, b in zip(sizes.values(), shape)
        )
        if not fits or BATCH not in sizes:
            raise UsageError(
                f"The example's {name!r} has the shape {tuple(shape)}, which the axes "
                f"({', '.join(sizes)}) and their sizes do not fit. Name each, {BATCH} among them."
            )
        return {axis: n if axis == "C" else size for (axis, size), n in zip(sizes.items(), shape)}

    def _usual(self, order: str, varies: bool) -> Layout:
        """Sequences that have one length in the example share their axis."""
        layout, lengths, taken = Layout(), dict[int, str](), set[str]()
        for name, x in self.inputs.items():
            is_ids = not x.is_floating_point() or "mask" in name
            usual = {2: "T" if is_ids else "C", 3: order, 4: "C H W", 5: "C D H W"}
            axes = usual.get(x.dim(), "").split() or [f"A{at}" for at in range(1, x.dim())]
            layout[name] = {BATCH: None}
            for axis, size in zip(axes, x.shape[1:]):
                if axis == "T" and size not in lengths:
                    lengths[size] = claim(axis, taken)
                is_free = axis == "T" and varies
                layout[name][lengths[size] if is_free else axis] = None if is_free else size
        return layout


def _argument_names(module: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(module.forward).parameters.values()
    names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD][:count]
    taken = set(names)
    return names + [claim("input", taken) for _ in range(count - len(names))]


def _tensor(x: Any, floats: torch.dtype) -> torch.Tensor:
    tensor = x.detach().cpu() if isinstance(x, torch.Tensor) else torch.from_numpy(np.array(x))
    return tensor.to(floats) if tensor.is_floating_point() else tensor
