"""Weights from outside: a plain safetensors file, and PyTorch's names and orders of axes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from netkiln.data.arrays import numeric
from netkiln.data.axes import BATCH, TensorType
from netkiln.errors import FormatError, UsageError
from netkiln.graph.network import Network, dry_run
from netkiln.graph.weights import Transfer, load_by_name
from netkiln.ir.graph import Array, Node, ordered
from netkiln.layers.common import SPACE
from netkiln.layers.convolution import Conv, ConvTranspose
from netkiln.layers.dense import Dense
from netkiln.layers.embedding import Embedding
from netkiln.layers.normalization import Norm
from netkiln.layers.shaping import Flatten
from netkiln.module.layer import Run, TypedLayer
from netkiln.module.store import joined
from netkiln.support.disk import explained
from netkiln.tensor.variables import Variable

_NORM_NAMES = {"scale": "weight", "bias": "bias", "mean": "running_mean", "variance": "running_var"}
_DTYPES = {"BOOL": "?", "BF16": "<u2"} | {
    f"{kind}{bits}": f"<{kind.lower()}{bits // 8}"
    for kind, sizes in (("F", (16, 32, 64)), ("I", (8, 16, 32, 64)), ("U", (8, 16, 32, 64)))
    for bits in sizes
}


def load_arrays(
    network: Network, source: Mapping[str, Any] | Path, strict: bool | None
) -> Transfer:
    """What comes from a file or from PyTorch must by default fit as a whole."""
    arrays = read_arrays(source) if isinstance(source, Path) else source
    renamed = from_state_dict(network, arrays)
    modules = (type(x).__module__ for name, x in arrays.items() if str(name).endswith("weight"))
    if renamed is None and not isinstance(source, Path) and "torch" not in modules:
        return load_by_name(network.variables, arrays, bool(strict))
    found = arrays if renamed is None else renamed
    spare = [name for name in found if name not in network.variables]
    taken = [x for name, x in arrays.items() if name not in spare]
    idle = {name for name in spare if _says_nothing(found[name], taken)}
    found = {name: x for name, x in found.items() if name not in idle}
    return load_by_name(network.variables, found, strict is not False, by_layer=True)


def _says_nothing(extra: Any, taken: Sequence[Any]) -> bool:
    """Whether it is a count, a table of positions, or another name of a tied weight."""
    x = numeric(extra, "A weight")
    alike = (numeric(y, "A weight") for y in taken if np.shape(y) == x.shape)
    return x.dtype == "int64" or any(np.array_equal(x, y) for y in alike)


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays of a safetensors file. Its 16-bit floats become float32."""
    if path.suffix in (".nk", ".onnx"):
        raise UsageError(f"{str(path)!r} holds a whole model. Open it with nk.load first.")
    with explained(f"Cannot read {str(path)!r}"):
        data = path.read_bytes()
    try:
        entries = safetensors.deserialize(data)  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise FormatError(
            f"{str(path)!r} is cut short, or no safetensors file ({error}). For a file of "
            "torch.save, pass the dict that torch.load gives."
        ) from None
    arrays = {}
    for name, entry in sorted(entries):
        if (kind := entry["dtype"]) not in _DTYPES:
            raise FormatError(f"{name!r} of {str(path)!r} is {kind}, which is not supported.")
        x = np.frombuffer(entry["data"], _DTYPES[kind]).reshape(entry["shape"])
        if kind == "BF16":  # the upper half of a float32
            x = (x.astype("uint32") << 16).view("float32")
        arrays[name] = x.astype("float32") if kind == "F16" else x
    return arrays


def from_state_dict(network: Network, source: Mapping[str, Any]) -> dict[str, Any] | None:
    """The source under the model's names and in its orders of axes. None if it has those already.

    The name alone decides, and never the shape: a `weight` is PyTorch's, and a `kernel` is not.
    """
    found, converted = dict(source), set[str]()
    for path, store in network.store.walk():
        for key, (variable, _) in store.declared.items():
            name = joined(path, key)
            for theirs, order in _in_pytorch(store.layer, path, key, variable):
                if name not in source and theirs in found and theirs not in network.variables:
                    x = numeric(found.pop(theirs), f"The new value of {name!r}")
                    found[name] = x.transpose(order) if order and x.ndim == len(order) else x
                    converted.add(path)
    if not converted:
        return None
    _refuse_other_flattening(network, converted)
    return found


def _in_pytorch(
    layer: object, path: str, key: str, variable: Variable
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """PyTorch's name for a weight, if it has one, and the axes of that array in our order."""
    window = tuple(range(2, len(variable.axes)))
    if isinstance(layer, Norm) and key in _NORM_NAMES:
        yield joined(path.removesuffix("BatchNormalization").rstrip("."), _NORM_NAMES[key]), ()
    elif isinstance(layer, Embedding) and key == "table":
        yield joined(path, "weight"), ()
    elif isinstance(layer, ConvTranspose) and key == "kernel":
        yield joined(path, "weight"), (*window, 0, 1)
    elif key == "kernel":
        is_imported = isinstance(layer, TypedLayer) and variable.axes[-2:] == ("Dim1", "Dim0")
        if is_imported or isinstance(layer, Dense | Conv):
            yield joined(path, "weight"), (*window, 1, 0)


def _refuse_other_flattening(network: Network, converted: set[str]) -> None:
    """PyTorch flattens (C, H, W). Its kernel would fit the features of (H, W, C), and be wrong."""
    dry_run(network.store, run := Run())
    shuffled, mixed = set[Node](), set[Node]()
    for visit in run.visits:
        layer, inputs = visit.store.layer, visit.inputs
        if isinstance(layer, Flatten) and _has_channels_after_space(inputs[0].type):
            shuffled.add(visit.results[0].node)
        elif visit.path in converted and not shuffled.isdisjoint(
            ordered([y.node for y in visit.results], stop=mixed)
        ):
            raise UsageError(
                f"load_weights changed nothing. {visit.path!r} gets features that were flattened "
                "with C after H and W, but PyTorch's weights are for C first. Put "
                'nk.Permute("C H W") before the flattening, or use nk.from_torch.'
            )
        elif isinstance(layer, Dense):
            mixed.add(visit.results[0].node)


def _has_channels_after_space(x: TensorType) -> bool:
    axes = [axis for axis, size in x.sizes.items() if size != 1 and axis != BATCH]
    return "C" in axes and any(axis in (*SPACE, "T") for axis in axes[: axes.index("C")])
