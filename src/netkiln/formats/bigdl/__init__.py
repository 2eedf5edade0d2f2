"""BigDL's protobuf models, as docs/bigdl.md describes them."""

import os
from pathlib import Path


def claims(path: Path) -> bool:
    """Whether it is the file "module" that Spark pipelines write, or its folder."""
    return path.name == "module" or os.path.isfile(path / "module")
