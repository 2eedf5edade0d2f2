"""`save` and `load`, and the table of formats behind them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from netkiln.arguments import listing, look_up
from netkiln.errors import UsageError
from netkiln.formats.checkpoints import save_state
from netkiln.formats.disk import PathLike, checked_path
from netkiln.formats.models import load_model, save_model
from netkiln.graph.model import Model


class Format(NamedTuple):
    suffix: str
    save: Callable[[Model, Path], None]
    load: Callable[[Path], Model]


FORMATS = {"nk": Format(".nk", save_model, load_model)}


def save(model: Model | Mapping[str, Any], path: PathLike, *, format: str | None = None) -> None:
    """Write a model with its weights. The suffix picks the format, unless `format` names one.

    A dict of models, updaters, compiled steps, weights, NumPy generators, arrays and plain values
    is written for `nk.restore`. Whatever goes wrong, an earlier file at the path stays whole.
    """
    if not isinstance(model, Model | Mapping):
        raise UsageError(
            "nk.save takes a model or a dict of objects by name, then the path, but got a "
            f"{type(model).__name__} first. A trainer has its own save, and a layer has to_json."
        )
    target = checked_path(path)
    chosen = _format(target, format)
    if isinstance(model, Model):
        chosen.save(model, target)
    elif chosen is FORMATS["nk"]:
        save_state(model, target)
    else:
        raise UsageError(f"A {chosen.suffix} file holds one model. Save a dict to a .nk file.")


def load(path: PathLike, *, format: str | None = None) -> Model:
    """The model in a file, a trainer's too. The suffix picks the format, unless `format` names one.

    It never imports, unpickles or evaluates anything, so define or import your own layers first.
    """
    source = checked_path(path)
    return _format(source, format).load(source)


def _format(path: Path, name: str | None) -> Format:
    if name is not None:
        return look_up("format", name, FORMATS)
    for candidate in FORMATS.values():
        if path.name.lower().endswith(candidate.suffix):
            return candidate
    raise UsageError(
        f"The suffix of {str(path)!r} tells no format. End the name in "
        f'{listing(x.suffix for x in FORMATS.values())}, or pass format="nk".'
    )
