"""`save` and `load`. A new format is a package in `interop`, and a row of `FORMATS`."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from netkiln.checkpoint.loops import save_state
from netkiln.checkpoint.models import load_model, save_model
from netkiln.errors import UsageError
from netkiln.graph.model import Model
from netkiln.interop import bigdl, dl4j
from netkiln.interop.importing import Inputs, Mask
from netkiln.support.arguments import listing, look_up, true_or_false
from netkiln.support.disk import PathLike, checked_path


class Format(NamedTuple):
    """`save` takes a model, a path and its `options`, and `load` a path. Either may be missing."""

    title: str
    suffixes: tuple[str, ...]
    save: Callable[..., None] | None = None
    load: Callable[..., Model] | None = None
    options: tuple[str, ...] = ()


def _deferred(module: str, function: str, packages: str = "") -> Callable[..., Any]:
    """A function of a format that is imported, with the packages that it needs, when it is used."""

    def call(*arguments: Any, **options: Any) -> Any:
        try:
            found = importlib.import_module(f"netkiln.interop.{module}")
        except ModuleNotFoundError as error:
            raise UsageError(
                f"This format needs the module {error.name}: pip install {packages}"
            ) from None
        return getattr(found, function)(*arguments, **options)

    return call


_EXPORT_OPTIONS = ("masks", "states", "max_length")

FORMATS = {
    "nk": Format(".nk files", (".nk",), save_model, load_model),
    "bigdl": Format(
        "BigDL files",
        (".model", ".bigdl"),
        load=_deferred("bigdl.reader", "load_bigdl", "protobuf"),
    ),
    "dl4j": Format("DL4J files", (".zip",), load=_deferred("dl4j.models", "load_dl4j")),
    "onnx": Format(
        "ONNX files",
        (".onnx",),
        _deferred("onnx.export.writing", "save_onnx", "onnx"),
        _deferred("onnx.loading", "load_onnx", "onnx"),
        _EXPORT_OPTIONS,
    ),
    "c": Format(
        "C source",
        (".c",),
        _deferred("c.writing", "save_source"),
        options=(*_EXPORT_OPTIONS, "sizes"),
    ),
    "object": Format(
        "object files",
        (".o", ".obj"),
        _deferred("c.writing", "save_object"),
        options=(*_EXPORT_OPTIONS, "sizes", "cpu", "triple"),
    ),
}


def save(
    model: Model | Mapping[str, Any],
    path: PathLike,
    *,
    format: str | None = None,
    masks: bool | str | Iterable[str] = False,
    states: bool = False,
    max_length: int | None = None,
    sizes: Mapping[str, int] | None = None,
    cpu: str | None = None,
    triple: str | None = None,
) -> None:
    """Write a model with its weights. If that fails, an earlier file at the path stays whole.

    Args:
        model: A model or, for `nk.restore`, a dict of models, updaters, compiled steps, weights,
            NumPy generators, arrays and plain values.
        path, format: The file, and "nk", "onnx", "c" or "object". None goes by the suffix. C source
            and an object file get a header beside them.
        masks: Give an export a mask input for each sequence input, or for those named.
        states: Have an export carry the recurrent states, to run it as `nk.Stream` does.
        max_length: The steps that such a stream's attention has room for. None is 1,024.
        sizes: For C and objects, those of axes that vary, as in {"T": 32}. A T without one streams.
        cpu, triple: What an object is for, as in "cortex-a72" and "aarch64-linux-gnu". None is this
            CPU, and this system.

    >>> nk.save(nk.Sequential(nk.Input(C=4), nk.Dense(2)), "model.nk")
    >>> nk.load("model.nk")
    Sequential(float32(N, C=4) -> float32(N, C=2))
    """
    if not isinstance(model, Model | Mapping):
        raise UsageError(
            "nk.save takes a model or a dict of objects by name, then the path, but got a "
            f"{type(model).__name__} first. Trainers and agents have their own save, "
            "agent.policy is a model, and a layer has to_json."
        )
    target = checked_path(path)
    chosen = _format(target, format)
    if chosen.save is None:
        writable = listing(x.suffixes[0] for x in FORMATS.values() if x.save)
        raise UsageError(f"{str(target)!r} is in a format that is only read. Save as {writable}.")
    true_or_false("states", states)
    options: dict[str, Any] = {"masks": masks, "states": states, "max_length": max_length}
    options |= {"sizes": sizes, "cpu": cpu, "triple": triple}
    given = {name: x for name, x in options.items() if x is not None and x is not False}
    for name in sorted(given.keys() - chosen.options):
        takers = ", ".join(x.title for x in FORMATS.values() if name in x.options)
        raise UsageError(f"{name} is for {takers}, not for {chosen.title}. Leave it out.")
    if isinstance(model, Model):
        chosen.save(model, target, **given)
    elif chosen is FORMATS["nk"]:
        save_state(model, target)
    else:
        raise UsageError(f"A {chosen.suffixes[0]} file holds one model. Save a dict to a .nk file.")


def load(
    path: PathLike, *, format: str | None = None, inputs: Inputs = None, mask: Mask = None
) -> Model:
    """The model in a file, a trainer's too.

    It never imports, unpickles or evaluates anything, so define or import your own layers first.

    Args:
        path, format: The file, and "nk", "onnx", "dl4j" or "bigdl". None goes by the file.
        inputs: The axes of an imported model's inputs with any sizes, or an `nk.Input` for each: by
            name as in {"input": "N C H=28 W=28"}, or all in order. None goes by the file.
        mask: The input of an ONNX model that is zero at padding, which added layers then skip.
            None is one called attention_mask, and False is none.
    """
    source = checked_path(path)
    claimed = "bigdl" if bigdl.claims(source) else "dl4j" if dl4j.claims(source) else None
    chosen = _format(source, format or claimed)
    if chosen.load is None:
        raise UsageError(f"{str(source)!r} is in a format that is only written.")
    if inputs is not None and chosen is FORMATS["nk"]:
        raise UsageError("inputs is for other formats. A .nk file tells its axes itself.")
    if mask is not None and chosen is not FORMATS["onnx"]:
        raise UsageError("mask is for ONNX files. Other models take an nk.Masked as it is.")
    options = {"inputs": inputs, "mask": mask}
    return chosen.load(source, **{key: x for key, x in options.items() if x is not None})


def from_torch(module: Any, example: Any, *, inputs: Inputs = None, mask: Mask = None) -> Model:
    """A model with the results, the weights and the names of a PyTorch module, for any batch.

    Its batch norms and dropout train as they did. The module is left as it is.

    Args:
        module: A `torch.nn.Module`.
        example: A batch that it takes: a tensor or an array, a tuple of arguments, or a dict.
        inputs: The axes of the inputs, as for `nk.load`. But for C, one without a size may vary.
            With None only the batch does, and the length of sequences if the module lets it.
        mask: As for `nk.load`.

    >>> import torch
    >>> module = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
    >>> list(nk.from_torch(module, torch.ones(1, 4)).weights)
    ['0.kernel', '0.bias', '1.scale', '1.bias', '1.mean', '1.variance']
    """
    model: Model = _deferred("pytorch.loading", "convert", "torch")(module, example, inputs, mask)
    return model


def _format(path: Path, name: str | None) -> Format:
    if name is not None:
        return look_up("format", name, FORMATS)
    for candidate in FORMATS.values():
        if path.name.lower().endswith(candidate.suffixes):
            return candidate
    suffixes = listing(suffix for x in FORMATS.values() for suffix in x.suffixes)
    raise UsageError(
        f"The suffix of {str(path)!r} tells no format. End the name in {suffixes}, or pass one of "
        f'{listing(FORMATS)}, as in format="nk".'
    )
