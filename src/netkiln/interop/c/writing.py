"""Saving a model as C source or as an object file, each with its header."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from netkiln.engines.native.runtime import jit
from netkiln.engines.native.target import named
from netkiln.errors import UsageError
from netkiln.graph.model import Model
from netkiln.interop.c.header import MARK, Built, Header, files_behind
from netkiln.interop.c.interface import interface_of
from netkiln.interop.c.objects import build_object
from netkiln.interop.c.source import build_source
from netkiln.interop.c.syntax import word
from netkiln.support.disk import explained, write_together

# A header of one of these names would hide the system's from a compiler that looks in its folder.
_STANDARD = """assert complex ctype errno features fenv float inttypes limits locale math
setjmp signal stdarg stdbool stddef stdint stdio stdlib string time wchar"""


def save_source(model: Model, path: Path, **options: Any) -> None:
    _save(build_source, model, path, options)


def save_object(
    model: Model, path: Path, cpu: str = "host", triple: str | None = None, **options: Any
) -> None:
    _save(partial(build_object, target=named(cpu, triple), cpu=cpu), model, path, options)


def _save(
    build: Callable[[Header], Built], model: Model, path: Path, options: Mapping[str, Any]
) -> None:
    """`options` are those of `interface_of`."""
    prefix = _prefix(path)
    others = _other_files(path)
    header = Header(interface_of(model, **options), path.with_suffix(".h"), prefix)
    with jit.LOCK:
        built = build(header)
    text = header.text(others | {path.name: built})
    write_together({path: built.data, header.path: text.encode()})


def _prefix(path: Path) -> str:
    """The stem, as far as an identifier can hold it."""
    stem = word(path.stem)
    is_taken = path.stem.lower() in _STANDARD.split() or path.suffix.lower() == ".h"
    if is_taken or not stem or not re.fullmatch(r"[\w .+-]+", path.name, re.ASCII):
        raise UsageError(
            f"The file's name, {path.name!r}, also names its header and its functions. Make it of "
            "letters, digits and _, as in policy.c, and unlike any header of the C library."
        )
    return f"model_{stem}" if stem[0].isdigit() else stem


def _other_files(path: Path) -> dict[str, Built]:
    """Source and object may lie side by side, so the new header keeps room for the other."""
    header = path.with_suffix(".h")
    with explained(f"Cannot read {str(header)!r}"):
        text = header.read_text("utf-8", "replace") if header.is_file() else ""
    if text and not text.startswith(MARK):
        raise UsageError(
            f"The export's header would replace {str(header)!r}, which netkiln did not write. "
            "Choose another name, or remove that file."
        )
    listed = files_behind(text).items()
    return {name: x for name, x in listed if name != path.name and (path.parent / name).is_file()}
