"""Deeplearning4j's model zips, as docs/dl4j.md describes them."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

from netkiln.graph.model import Model
from netkiln.interop.importing import Inputs


def claims(path: Path) -> bool:
    """DL4J's files have any suffix, and no other format here starts as a zip archive does."""
    with suppress(OSError):
        if path.suffix.lower() != ".nk" and path.is_file():
            with open(path, "rb") as file:
                return file.read(4) == b"PK\3\4"
    return False


def load_model(path: Path, inputs: Inputs = None, normalize: bool = True) -> Model:
    """The reader is imported here, so that `import netkiln` does not pay for it."""
    from netkiln.interop.dl4j.archive import opened
    from netkiln.interop.dl4j.models import read_model

    with opened(path) as archive:
        model, network, _ = read_model(archive, inputs, normalize)
    network.warn()
    return model
