"""Running a PyTorch module under its ONNX exporter, so that what training needs is not lost."""

from __future__ import annotations

import copy
import io
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.overrides import TorchFunctionMode

from netkiln.errors import UsageError
from netkiln.interop.onnx.loading import graph_def
from netkiln.interop.onnx.source import GraphDef

OPSET = 18
STOP = "netkiln.StopGradient"
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)

Tensors = Mapping[str, torch.Tensor]
Forward = Callable[[nn.Module, Tensors], Any]


class Trace(NamedTuple):
    graph: GraphDef
    taps: list[tuple[str, str]]
    """For each call of a sub-module, as it ended: its name, and the tensor that it gave."""
    written: list[str]
    """The buffers that the call changed."""


def twin_of(module: nn.Module) -> nn.Module:
    """A copy on the CPU and in evaluation mode, without 16-bit floats."""
    # What `weight_norm` derives from parameters cannot be copied, and is derived again.
    held = (x for part in module.modules() for x in vars(part).values())
    derived = {id(x): x.detach() for x in held if isinstance(x, torch.Tensor) and x.grad_fn}
    twin = copy.deepcopy(module, derived).cpu().eval()
    is_wide = any(x.dtype == torch.float64 for x in twin.parameters())
    return twin if is_wide else twin.float()


def results_of(returned: Any) -> dict[str, torch.Tensor]:
    """The tensors that a module returned, at any depth, by their keys or their numbers."""
    found = dict(_tensors(returned, ""))
    if not found:
        raise UsageError(f"The module returned a {type(returned).__name__}, with no tensor in it.")
    return found


def _tensors(value: Any, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(part, f"{path}_{key}" if path else str(key))


def trace(
    module: nn.Module,
    forward: Forward,
    example: Tensors,
    variable: Mapping[str, Mapping[int, str]],
    training: bool,
) -> Trace:
    """The graph of a copy of the module, whose inputs may vary along the `variable` axes.

    Its dropout is on, and its norms go by their running statistics. `training` is the mode of all
    other parts.
    """
    twin = twin_of(module)
    for part in twin.modules():
        is_apart = isinstance(part, (*NORMS, nn.RNNBase)) or hasattr(part, "running_mean")
        part.training = (training and not is_apart) or type(part).__name__.startswith("Dropout")
        if getattr(part, "momentum", 0) is None:  # a mean over all batches, which would not move
            part.momentum = 0.1  # type: ignore[assignment]
    tapped, file = _Tapped(twin, forward, list(example)), io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.enable_grad():
        torch.onnx.export(
            tapped,
            tuple(x.clone() for x in example.values()),
            file,  # type: ignore[arg-type]
            input_names=list(example),
            dynamic_axes=variable,
            opset_version=OPSET,
            dynamo=False,
            training=torch.onnx.TrainingMode.PRESERVE,
            export_params=False,
            keep_initializers_as_inputs=True,  # or weights with equal values would become one
            do_constant_folding=False,
        )
    graph = graph_def(onnx.load_model_from_string(file.getvalue()).graph, Path())
    count = len(graph.outputs) - len(tapped.called)
    taps = [(k, x) for k, x in zip(tapped.called, graph.outputs[count:], strict=True) if k]
    before = dict(module.named_buffers())
    written = [k for k, x in twin.named_buffers() if k in before and not x.equal(before[k])]
    return Trace(graph._replace(outputs=graph.outputs[:count]), taps, written)


class _Tapped(nn.Module):
    """A module that returns, after its own results, the first of each of its sub-modules."""

    def __init__(self, module: nn.Module, forward: Forward, names: Sequence[str]) -> None:
        super().__init__()
        self.module, self.run, self.names = module, forward, names
        self.called, self.taps = list[str](), list[torch.Tensor]()
        self.packed: PackedSequence | None = None
        self.paths = {part: name for name, part in module.named_modules() if name}
        for part in self.paths:
            part.register_forward_hook(self.note)

    def note(self, part: nn.Module, arguments: Any, returned: Any) -> None:
        first = returned[0] if isinstance(returned, tuple) and returned else returned
        if isinstance(first, PackedSequence):
            self.packed = first
        elif found := next(_tensors(returned, ""), None):
            self.called.append(self.paths[part])
            self.taps.append(found[1].clone())  # a later ReLU may write into it

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        torch._C._jit_set_onnx_log_enabled(False)  # noqa: SLF001  or a failure prints the graph
        with _Faithful(inputs) as mode:
            results = results_of(self.run(self.module, dict(zip(self.names, inputs))))
        if self.packed is not None and not mode.has_unpacked:  # the exporter needs that
            self.called.append("")
            self.taps.append(pad_packed_sequence(self.packed)[0])
        return (*results.values(), *self.taps)


class _Stop(torch.autograd.Function):
    """`detach`, of which the exporter would leave no trace."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @staticmethod
    def symbolic(graph: Any, x: Any) -> Any:
        return graph.op(STOP.replace(".", "::"), x).setType(x.type())


_stop: Callable[[torch.Tensor], torch.Tensor] = _Stop.apply
_TO_PYTHON = {
    "__bool__",
    "__float__",
    "__index__",
    "__int__",
    "__array__",
    "item",
    "numpy",
    "tolist",
}
_BY_CHANNEL = (functional.dropout1d, functional.dropout2d, functional.dropout3d)


class _Faithful(TorchFunctionMode):
    """Spells out what the exporter would drop, and refuses what it would fix at the example."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.has_unpacked = False
        self._data = {id(x): x for x in inputs}
        """The tensors that follow from the inputs' values, and not just from their sizes."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        name = function.__self__.__name__ if name == "__get__" else name
        operands = [x for _, x in _tensors([args, kwargs], "")]
        is_data = any(id(x) in self._data for x in operands)
        if is_data and name in _TO_PYTHON:
            raise DependsOnData(_users_line())
        self.has_unpacked |= name == "_pad_packed_sequence"
        y = self._spelled_out(function, args, kwargs)
        is_cut = name in ("detach", "data") or not torch.is_grad_enabled()
        is_float = isinstance(y, torch.Tensor) and y.is_floating_point()
        if is_cut and is_float and not name.endswith(("_", "_like")):
            y = _stop(y)
        if is_data and name not in ("size", "shape", "numel", "nelement", "__len__"):
            changed = args[0] if name == "__setitem__" else y
            changed = y[0] if name == "_pack_padded_sequence" else changed  # a GRU reads its sizes
            self._data |= {id(x): x for _, x in _tensors(changed, "")}
        return y

    def _spelled_out(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if function in _BY_CHANNEL and kwargs["training"]:
            (x,) = args
            corner = x[(slice(None), slice(None), *[slice(1)] * (x.dim() - 2))]
            return x * functional.dropout((corner == corner).to(x.dtype), kwargs["p"])
        if function is torch.Tensor.bernoulli_ and isinstance(args[-1], float):  # stochastic depth
            return functional.dropout(torch.ones_like(args[0]), 1 - args[-1]) * args[-1]
        # After `unflatten`, which attention's joint projection uses, the exporter fixes all sizes.
        if function is torch.Tensor.unflatten and len(args) == 3:
            x, axis, sizes = args
            return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis % x.dim() + 1 :])
        if function is functional.multi_head_attention_forward and args[5] is not None:
            apart = zip(("q_proj_weight", "k_proj_weight", "v_proj_weight"), args[5].chunk(3))
            kwargs = {**kwargs, **dict(apart), "use_separate_proj_weight": True}
        y = function(*args, **kwargs)
        if function is functional.embedding and kwargs["padding_idx"] is not None:
            return torch.where((args[0] == kwargs["padding_idx"]).unsqueeze(-1), _stop(y), y)
        return y


class DependsOnData(UsageError):
    def __init__(self, where: str) -> None:
        super().__init__(
            f"The module turns a value of its data into a Python one, at {where}. The model would "
            "keep the example's value for all inputs. Compute with tensors, as with torch.where, "
            "or skip a check while torch.jit.is_tracing()."
        )


def _users_line() -> str:
    own = (str(Path(torch.__file__).parent), __file__)
    frame = [x for x in traceback.extract_stack() if not x.filename.startswith(own)][-1]
    return f"{frame.filename}:{frame.lineno} ({frame.line})"
