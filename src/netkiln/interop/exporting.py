"""A model's prediction as one program, which is where every export starts.

An agent's policy is a model too, so its normalization, bounds, masks and memory need no rule here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

from netkiln import config, ops
from netkiln.data.axes import BATCH
from netkiln.data.padding import Layout
from netkiln.data.ports import InputPort
from netkiln.errors import ShapeError, UsageError
from netkiln.graph.carrying import StreamedModel
from netkiln.graph.model import Model
from netkiln.graph.network import network_of
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Type
from netkiln.ir.sizes import Size, symbol
from netkiln.jit.traced import Signature, Traced
from netkiln.module.recurrence import MAX_LENGTH
from netkiln.ops.masks import valid
from netkiln.support.arguments import look_up
from netkiln.support.trees import members
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import is_tracing

Masks: TypeAlias = bool | str | Iterable[str]


@dataclass(frozen=True)
class Export:
    """The program takes the inputs, the states, the inputs' masks and any random key.

    It gives the outputs, the next states and the outputs' masks.
    """

    traced: Traced
    ports: Sequence[InputPort]
    outputs: Sequence[str]
    states: int
    masked_inputs: Sequence[InputPort]
    masked_outputs: Sequence[int]
    input_axes: Sequence[tuple[str, ...]]
    output_axes: Sequence[tuple[str, ...]]
    """Those of each argument of the program, and of each result."""

    def names(self, claim: Callable[[str], str] = str) -> tuple[list[str], list[str]]:
        """Of the arguments and of the results. `claim` makes each unique, the user's own first."""
        inputs = [claim(port.name) for port in self.ports]
        outputs = list(map(claim, self.outputs))
        carried = [claim(f"state_{index}") for index in range(self.states)]
        inputs += carried + [claim(f"{port.name}_mask") for port in self.masked_inputs]
        inputs += [claim("random_key")] if self.traced.is_random else []
        outputs += [claim(f"next_{name}") for name in carried]
        return inputs, outputs + [claim(f"{outputs[index]}_mask") for index in self.masked_outputs]


def trace_export(
    model: Model,
    masks: Masks = False,
    states: bool = False,
    max_length: int = MAX_LENGTH,
    *,
    checks_gaps: bool = False,
) -> Export:
    """Inputs share a variable size only where the model needs that, as cross-attention does not.

    With `checks_gaps`, the program itself refuses the NaN that a port would refuse in Python.
    """
    if is_tracing():
        raise UsageError("A model cannot be exported while a step is traced. Save it outside.")
    ports = network_of(model).ports
    masked = _masked_ports(ports, masks)
    memory = StreamedModel(network_of(model).predictor, max_length) if states else None
    apart: dict[tuple[str, str], str] = {}
    found, seen = _traced(model, masked, memory, apart, checks_gaps), set[str]()
    for index, port in enumerate(() if memory else ports):  # a stream's inputs keep in step
        for axis in sorted(seen & port.argument.variable - {BATCH}):
            attempt = {**apart, (port.name, axis): f"{axis.lower()}_{index}"}
            with suppress(ShapeError):
                found, apart = _traced(model, masked, memory, attempt, checks_gaps), attempt
        seen |= port.argument.variable
    return found


def _traced(
    model: Model,
    masked: Sequence[InputPort],
    memory: StreamedModel | None,
    apart: Mapping[tuple[str, str], str],
    checks_gaps: bool,
) -> Export:
    """`apart` has the symbols of those axes of inputs that do not share their size."""
    ports, infer = network_of(model).ports, network_of(model).infer
    axes, types = (memory.axes, memory.types) if memory else ([], [])
    owners, results = list[int](), list[Tensor]()

    def predict(*inputs: Tensor) -> list[Tensor]:
        for port, x in zip(ports, inputs):
            if checks_gaps and port.reader and port.reader.refuses_gaps and x.dtype in FLOATS:
                label = port.label.replace("{", "{{").replace("}", "}}")
                ops.check(~ops.isnan(x), f"{label} has a NaN, and no missing= to stand in for it.")
        result, states = memory.run(inputs) if memory else (infer(*inputs), [])
        outputs = members(result)
        masks = [valid(y) for y in outputs]
        owners.extend(i for i, mask in enumerate(masks) if masked and set(mask.axes) - {BATCH})
        results.extend([*outputs, *states, *(masks[index] for index in owners)])
        return results

    def shape(port: InputPort) -> tuple[Size, ...]:
        sizes = port.type.sizes.items()
        return tuple(n or symbol(apart.get((port.name, axis), axis)) for axis, n in sizes)

    signature = Signature(
        (*(port.type.axes for port in ports), *axes),
        (*(Type(shape(port), port.type.dtype) for port in ports), *types),
        tuple((Layout(_mask_axes(x), None),) if x in masked else () for x in ports)
        + ((),) * len(axes),
    )
    with config.settings(debug_nans=False):
        traced = Traced(predict, signature, is_fallback=True)  # there is no other to fall back on
    input_axes = [*signature.axes, *map(_mask_axes, masked)]
    input_axes += [("C",)] if traced.is_random else []
    names, output_axes = _output_names(model.outputs), [y.axes for y in results]
    return Export(traced, ports, names, len(axes), masked, owners, input_axes, output_axes)


def _mask_axes(port: InputPort) -> tuple[str, ...]:
    return tuple(axis for axis, size in port.type.sizes.items() if size is None or axis == "T")


def _masked_ports(ports: Sequence[InputPort], masks: Masks) -> list[InputPort]:
    sequences = {port.name: port for port in ports if _mask_axes(port) != (BATCH,)}
    if masks is True and not sequences:
        raise UsageError("masks=True is for sequences, but no input has T or an axis that varies.")
    if isinstance(masks, bool):
        return list(sequences.values()) if masks else []
    if not isinstance(masks, Iterable):
        raise UsageError(f"masks is True, False or the names of inputs, not {masks!r}.")
    names = [masks] if isinstance(masks, str) else masks
    chosen = [look_up("sequence input", name, sequences) for name in names]
    return [port for port in ports if port in chosen]


def _output_names(outputs: Any) -> list[str]:
    if isinstance(outputs, Mapping):
        return [str(name) or "output" for name in outputs]
    count = len(members(outputs))
    return ["output"] if count == 1 else [f"output_{index}" for index in range(count)]
