"""The state of a user's own loop: saved by name, and put back into the same objects."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from netkiln.checkpoint import container
from netkiln.checkpoint.container import Part
from netkiln.checkpoint.models import MODEL, decoded, seen_in
from netkiln.checkpoint.variables import (
    arrays_of,
    check_fit,
    frozen_names,
    set_frozen,
    with_later_slots,
)
from netkiln.errors import FormatError, UsageError
from netkiln.graph.blueprint import array_for
from netkiln.graph.model import Model
from netkiln.graph.network import network_of
from netkiln.ir.graph import Array
from netkiln.jit.step import Step, checked_seed
from netkiln.optim.updater import Updater
from netkiln.serialization import Encoder, Json, reading
from netkiln.support.arguments import listing, whole_number
from netkiln.support.disk import PathLike, checked_path
from netkiln.tensor.trace import is_tracing
from netkiln.tensor.variables import Variable

STATE = "state"
_KINDS = {
    Model: "model",
    Updater: "updater",
    Step: "step",
    Variable: "weight",
    np.random.Generator: "generator",
    np.ndarray: "array",
}


def save_state(objects: Mapping[str, Any], path: Path) -> None:
    entries: dict[str, Json] = {}
    arrays: dict[str, Array] = {}
    for name, x in _checked(objects).items():
        entries[name], own = _saved(name, x)
        arrays |= {f"{name}/{key}": array for key, array in own.items()}
    container.write(path, {STATE: Part(entries, arrays)})


def restore(objects: Model | Mapping[str, Any], path: PathLike) -> dict[str, Any]:
    """Put what `nk.save({name: object, ...}, path)` wrote back into objects built the same way.

    Models, updaters, compiled steps, weights and NumPy generators change in place: all of them, or
    none if one does not fit. Names left out are skipped. The result holds the file's arrays and
    plain values, such as an epoch count. A model alone takes the weights of a model's file.

    >>> rng = np.random.default_rng(0)
    >>> nk.save({"rng": rng, "epoch": 3}, "loop.nk")
    >>> nk.restore({"rng": rng}, "loop.nk")
    {'epoch': 3}
    """
    alone = isinstance(objects, Model)
    targets = {MODEL: objects} if isinstance(objects, Model) else _checked(objects)
    if is_tracing():
        raise UsageError("nk.restore works outside a compiled step.")
    source = checked_path(path)
    parts = container.read(source)
    with reading(repr(str(source))):
        saved = _entries(parts, alone)
        values = {name: _value(x) for name, x in saved.items() if _is_value(x.data["kind"])}
        changes = []
        for name, x in targets.items():
            if name not in saved:
                raise FormatError(f"It holds {listing(saved)}, but no {name!r}.")
            kind = saved[name].data["kind"]
            if kind != _kind(x) and not (_is_value(kind) and _is_value(_kind(x))):
                raise FormatError(f"{name!r} is a {kind} in it, but got a {type(x).__name__}.")
            if name not in values:
                changes.append(_change(name, x, saved[name]))
    for change in changes:
        change()
    return values


def _checked(objects: object) -> Mapping[str, Any]:
    if not isinstance(objects, Mapping):
        raise UsageError(
            f"Expected a model or a dict of objects by name, but got a {type(objects).__name__}."
        )
    for name in objects:
        if not isinstance(name, str) or "/" in name:
            raise UsageError(f"The name of an object is a string without a slash, not {name!r}.")
    return objects


def _kind(x: object) -> str:
    return next((kind for cls, kind in _KINDS.items() if isinstance(x, cls)), "value")


def _is_value(kind: str) -> bool:
    return kind in ("value", "array")


def _variables(x: Model | Updater | Variable) -> Mapping[str, Variable]:
    if isinstance(x, Variable):
        return {"value": x}
    return x.variables if isinstance(x, Model) else x.state


def _saved(name: str, x: Any) -> Part:
    kind = _kind(x)
    if kind == "step":
        return Part({"kind": kind, "seed": x.seed, "calls": int(x.calls)}, {})
    if kind == "generator":
        return Part({"kind": kind, "state": _plain(x.bit_generator.state)}, {})
    if kind == "array":
        if x.dtype.kind not in "biuf" or isinstance(x, np.ma.MaskedArray):
            raise UsageError(f"Cannot save {name!r}: an array must hold plain real numbers.")
        return Part({"kind": kind}, {"value": x})
    if kind == "value":
        encoder = Encoder()
        data = encoder.encode(x, name)
        if any(isinstance(part, Model) for part in encoder.objects):
            raise UsageError(f"Cannot save {name!r}: give each model in it a name of its own.")
        return Part({"kind": kind, "value": data}, {})
    variables = _variables(x)
    data = {"kind": kind, "frozen": frozen_names(variables)}
    seen = {"seen": network_of(x).provenance.as_json()} if kind == "model" else {}
    return Part(data | seen, arrays_of(variables))


def _plain(state: Any) -> Json:
    if isinstance(state, dict):
        return {key: _plain(x) for key, x in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _entries(parts: Mapping[str, Part], alone: bool) -> dict[str, Part]:
    if alone and MODEL in parts:
        data, arrays = parts[MODEL]
        return {MODEL: Part(data | {"kind": "model", "seen": seen_in(parts)}, arrays)}
    if STATE not in parts:
        raise FormatError("It holds one model. Use nk.load(path) or nk.restore(model, path).")
    entries = container.grouped(*parts[STATE])
    if alone:
        raise FormatError(f"It holds {listing(entries)}. Pass a dict of objects by these names.")
    return entries


def _value(saved: Part) -> Any:
    if saved.data["kind"] == "array":
        return saved.arrays["value"]
    return decoded(saved.data["value"], "One of its values")


def _change(name: str, x: Any, saved: Part) -> Callable[[], None]:
    """Check now, and give a function that changes the object and cannot fail."""
    data, arrays = saved
    if isinstance(x, Step):
        seed = checked_seed(whole_number(f"The seed of {name!r}", data["seed"], 0))
        calls = checked_seed(whole_number(f"The call count of {name!r}", data["calls"], 0))

        def set_step() -> None:
            x.seed, x.calls = seed, calls

        return set_step
    if isinstance(x, np.random.Generator):
        copy.deepcopy(x.bit_generator).state = data["state"]
        return lambda: setattr(x.bit_generator, "state", data["state"])
    variables, frozen = _variables(x), set(data["frozen"])
    arrays = with_later_slots(variables, arrays) if isinstance(x, Updater) else arrays
    check_fit(variables, arrays, repr(name))
    adopt = network_of(x).provenance.adoption(data["seen"], repr(name)) if "seen" in data else None

    def set_variables() -> None:
        for key, variable in variables.items():
            variable.assign(array_for(key, variable, arrays))
        set_frozen(variables, frozen)
        if adopt:
            adopt()

    return set_variables
