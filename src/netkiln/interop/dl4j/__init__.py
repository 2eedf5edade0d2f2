"""Deeplearning4j's model zips, as docs/dl4j.md describes them."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path


def claims(path: Path) -> bool:
    """DL4J's files have any suffix, and no other format here starts as a zip archive does."""
    with suppress(OSError):
        if path.suffix.lower() != ".nk" and path.is_file():
            with open(path, "rb") as file:
                return file.read(4) == b"PK\3\4"
    return False
