"""A PyTorch module as a model: the best trace that gives the module's results on another batch."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from netkiln.config import settings
from netkiln.data.axes import BATCH
from netkiln.errors import Error, FormatError, UsageError
from netkiln.graph.model import Model
from netkiln.interop.importing import Inputs, Mask, warn_of_left_out
from netkiln.interop.onnx.batching import Batching, is_no_batch
from netkiln.interop.onnx.loading import mask_among, model_from
from netkiln.interop.onnx.source import Flowing
from netkiln.interop.pytorch.examples import Example, Layout
from netkiln.interop.pytorch.naming import PREFIX, ModuleBuilder, named
from netkiln.interop.pytorch.tracing import DependsOnData, results_of, trace, twin_of
from netkiln.support.arguments import listing
from netkiln.support.trees import members

TOLERANCE = 1e-3
"""As a share of an output's largest value."""


def convert(module: Any, given: Any, inputs: Inputs, mask: Mask) -> Model:
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise UsageError(
            "from_torch takes a torch.nn.Module that is not scripted, then an example of its "
            f"input, but got a {type(module).__name__} first."
        )
    module = module.module if isinstance(module, nn.DataParallel) else module
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        twin = twin_of(getattr(module, "_orig_mod", module))  # behind torch.compile
        example = Example(twin, given)
        try:
            example.run(example.inputs)
        except Exception as error:
            raise UsageError(
                f"The module fails on the example, which is a batch: {error}"
            ) from error
        # A module that reads the size of its batch as a number is traced on one row, and repeated.
        layouts, batchings = list(example.layouts(inputs)), (Batching.AXIS, Batching.UNIT)
        for training, layout, batching in itertools.product((True, False), layouts, batchings):
            try:
                model, left_out = _traced(twin, example, layout, batching, mask, training)
            except Exception as error:  # the module and the exporter may fail in any way
                if isinstance(error, UsageError) and not (
                    training and type(error) is DependsOnData
                ):
                    raise
                if batching is Batching.AXIS:
                    failure = error
            else:
                if inputs is None and is_no_batch(model, None):
                    raise UsageError(
                        "The module sums or loops along the first axis of its input, which so "
                        'seems to be no batch. Name the axes, as in inputs="T N C".'
                    )
                warn_of_left_out("PyTorch", ", and ".join(left_out))
                return model
    raise FormatError(f"Cannot convert the {type(twin).__name__}. {failure}") from failure


def _traced(
    module: nn.Module,
    example: Example,
    layout: Layout,
    batching: Batching,
    mask: Mask,
    training: bool,
) -> tuple[Model, list[str]]:
    """The model, and what the module does in training that it does not."""
    is_unit = batching is Batching.UNIT
    variable = {
        name: {
            at: axis
            for at, (axis, size) in enumerate(sizes.items())
            if size is None and not (is_unit and axis == BATCH)
        }
        for name, sizes in layout.items()
    }
    batch = example.batch(layout, 1 if is_unit else 2)
    traced = trace(module, example.forward, batch, variable, training)
    found = named(traced, module)
    other = example.resized(layout) or example.batch(layout, 3)
    returned = example.run(other)
    expected = results_of(returned)

    def arrange(outputs: Mapping[str, Flowing]) -> Any:
        nodes = [outputs[name].node for name in found.graph.outputs]
        if isinstance(returned, Mapping):
            return dict(zip(expected, nodes, strict=True))
        return nodes[0] if len(nodes) == 1 else tuple(nodes)

    axes = {name: tuple(sizes) for name, sizes in layout.items()}
    mask = mask_among(found.graph, mask, {name: x.numpy() for name, x in example.inputs.items()})
    make = functools.partial(ModuleBuilder, found)
    model, outputs = model_from(found.graph, axes, batching, make, mask, arrange)
    arrays = {k: other[k].movedim(axes[k].index(BATCH), 0).numpy() for k in axes}
    _compare(model, arrays, [outputs[name] for name in found.graph.outputs], expected)
    for name, parameter in module.named_parameters():
        if (own := found.own_names.get(PREFIX + name, name)) in model.variables:
            model.variables[own].frozen = not parameter.requires_grad
    left_out = [] if training else ["what it does only in training, but for its dropout layers"]
    if traced.written:
        left_out.append(f"its writes to {listing(traced.written)}")
    return model, left_out


def _compare(
    model: Model,
    arrays: Mapping[str, Any],
    outputs: list[Flowing],
    expected: Mapping[str, torch.Tensor],
) -> None:
    """Refuse a model whose results are not the module's."""
    problem = "On a batch of another size, the traced model does not give the module's results"
    names = (x.name or "" for x in model.inputs)
    try:
        with settings(engine="numpy"):
            results = members(model.predict({name: arrays[name] for name in names}))
    except Error as error:
        raise FormatError(f"{problem}: {error}") from None
    model.release()
    for actual, y, tensor in zip(results, outputs, expected.values(), strict=True):
        is_moved = BATCH in y.axes and BATCH in y.node.type.axes
        wanted = (tensor.movedim(y.axes.index(BATCH), 0) if is_moved else tensor).detach().numpy()
        margin = TOLERANCE * np.abs(wanted.astype(float)).max(initial=0, where=np.isfinite(wanted))
        if actual.shape != wanted.shape or not np.allclose(actual, wanted, 0, margin, True):
            raise FormatError(
                f"{problem}. It may draw random numbers in evaluation mode, or keep state between "
                'calls. If its batch is not the first axis, say so: inputs="T N C".'
            )
