"""BigDL's protobuf models, as docs/bigdl.md describes them."""

from contextlib import suppress
from pathlib import Path


def claims(path: Path) -> bool:
    """Whether it is the file "module" that Spark pipelines write, or the folder of a model."""
    return path.name == "module" or model_in(path) is not None


def model_in(folder: Path) -> Path | None:
    """The file "module" of a folder, or else its only model."""
    with suppress(OSError):
        if (folder / "module").is_file():
            return folder / "module"
        found = [x for x in folder.iterdir() if x.suffix in (".bigdl", ".model")]
        return found[0] if len(found) == 1 else None
    return None
