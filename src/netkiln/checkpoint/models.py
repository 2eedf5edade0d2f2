"""A model in a .nk file, alone or with further parts such as a trainer's."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netkiln.checkpoint import container
from netkiln.checkpoint.container import Part
from netkiln.checkpoint.variables import arrays_of, check_fit, frozen_names, set_frozen
from netkiln.errors import FormatError, UsageError
from netkiln.graph import sketches
from netkiln.graph.blueprint import fill, nested_models
from netkiln.graph.model import Model
from netkiln.graph.network import network_of
from netkiln.graph.provenance import declared_names
from netkiln.ir.graph import Array
from netkiln.module.store import abstract_init
from netkiln.serialization import Decoder, Encoder, reading
from netkiln.serialization.kinds import checked
from netkiln.support.disk import PathLike, checked_path

MODEL = "model"


class Extra(NamedTuple):
    """What is saved beside a model.

    `value` holds plain values, tuples, lists, dicts, frozen dataclasses (an optimizer, a loss) and
    the library's own functions, but no model. `arrays` go by any names.
    """

    value: Any
    arrays: Mapping[str, Array]


def save_model(model: Model, path: PathLike, **extras: Extra) -> None:
    """Write a model, and each extra under its keyword: `trainer=Extra(settings, arrays)`.

    What cannot be saved is a UsageError, raised before the disk is touched.
    """
    target, encoder = checked_path(path), Encoder()
    graph = encoder.encode(model)
    _check_no_stray_model(encoder.objects, nested_models(model))
    seen = network_of(model).provenance.as_json()
    data = {"graph": graph, "frozen": frozen_names(model.variables), "seen": seen}
    parts = {MODEL: Part(data, arrays_of(model.variables))}
    for name, (value, arrays) in extras.items():
        encoder = Encoder()
        parts[name] = Part(encoder.encode(value), {k: np.asarray(x) for k, x in arrays.items()})
        _check_no_stray_model(encoder.objects, [])
    container.write(target, parts)


def load_model(path: Path) -> Model:
    """The model of a file. Its extras are left alone, so their classes need not be defined."""
    parts = container.read(path)
    with reading(repr(str(path))):
        return _model(parts)


@contextmanager
def opened(path: PathLike, extra: str) -> Iterator[tuple[Model, Extra]]:
    """The model of a file and one extra: `with opened(path, "trainer") as (model, saved):`.

    Build from them inside the block, where any exception becomes a FormatError that names the file.
    `checkpoint.variables.check_fit` tells whether arrays fit variables.
    """
    source = checked_path(path)
    parts = container.read(source)
    with reading(repr(str(source))):
        model = _model(parts)
        if extra not in parts:
            raise FormatError(f"It holds a model, but no {extra}. Open it with nk.load.")
        yield model, Extra(decoded(parts[extra].data, f"Its {extra}"), parts[extra].arrays)


def decoded(data: Any, what: str) -> Any:
    """A saved value that is no model, and so may hold none: its weights would be missing."""
    decoder = Decoder()
    with abstract_init():
        value = decoder.decode(data)
    if any(isinstance(x, Model) for x in decoder.objects):
        raise FormatError(f"{what} holds a model without weights.")
    return value


def _model(parts: Mapping[str, Part]) -> Model:
    """The model of a file's parts. Its weights get memory only if the file holds them."""
    if MODEL not in parts:
        raise FormatError(
            "It holds the state of a loop, not a model. Read it with nk.restore, or an agent with "
            "nk.rl.load."
        )
    (data, arrays), decoder = parts[MODEL], Decoder()
    checked("Its model", data, {"graph": dict, "frozen": [str]})
    with abstract_init():
        model = decoder.decode(data["graph"])
    if not isinstance(model, Model):
        raise FormatError(f"Its graph is a {type(model).__name__}, not a model.")
    _check_no_stray_model(decoder.objects, nested_models(model))
    check_fit(model.variables, arrays, "the model")
    fill(model, arrays)
    set_frozen(model.variables, data["frozen"])
    network_of(model).provenance.adoption(seen_in(parts), "Its model")()
    return model


def seen_in(parts: Mapping[str, Part]) -> Any:
    """What a file's model knows of its data. In one of release 0.1, that follows from the rest."""
    data = parts[MODEL].data
    if "seen" in data:
        return data["seen"]
    run = _legacy_run(parts["trainer"]) if "trainer" in parts else None
    rows = sketches.as_json((sketches.RowSketch(b"", legacy=run),) if run else ())
    inputs = data["graph"]["inputs"]
    tables = [{"key": x["key"], "table": Decoder().decode(x.get("table", {}))} for x in inputs]
    return {"names": declared_names(tables), "rows": rows}


def _legacy_run(trainer: Part) -> sketches.LegacyRun | None:
    data, arrays = trainer
    checked("Its trainer", data, {"seed": int, "epochs": int, "plan": list | None})
    steps, plan = int(arrays["position/steps"]), data["plan"] or ["none"]
    finished, epochs = steps - int(arrays.get("position/steps_in_epoch", 0)), data["epochs"]
    per_epoch = finished // epochs if epochs and not finished % epochs else 0
    rows = plan[1] if plan[0] == "arrays" else 0
    notes = data.get("notes", ())
    bests = [(key.split(":"), arrays.get(f"notes/{i}/best")) for i, key in enumerate(notes)]
    scores = tuple(
        (key[1].removeprefix("val_"), abs(float(best)))
        for key, best in bests
        if best is not None and key[1:] and key[1].startswith("val_") and np.isfinite(best)
    )
    return sketches.LegacyRun(data["seed"], per_epoch, rows, scores) if steps else None


def _check_no_stray_model(objects: list[Any], known: Collection[object]) -> None:
    for x in objects:
        if isinstance(x, Model) and network_of(x).store.layer not in known:
            raise UsageError(
                f"{x} cannot be saved here, as its weights are not among those of the file's "
                'model. A layer that holds a model must call it as scope.layer("name", model)(x).'
            )
