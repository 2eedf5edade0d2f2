"""Run the tutorials, or those that are named, and keep their pictures and the notebook's output."""

import contextlib
import sys
import tempfile
from pathlib import Path

import blocks
import nbformat
from PIL import Image

TUTORIALS = Path(__file__).absolute().parents[1] / "tutorials"


def renew(page: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if page.suffix == ".ipynb":
            nbformat.write(blocks.run_notebook(page), page)
            return
        blocks.run_python(page)
        for block in blocks.blocks(page, "c"):
            blocks.run_c(block)
        for path in Path().glob("*.png"):
            with Image.open(path) as picture:  # a palette takes a third of the bytes
                few = picture.convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
                few.save(TUTORIALS / path.name, optimize=True)


if __name__ == "__main__":
    for page in sorted([*TUTORIALS.glob("*.md"), *TUTORIALS.glob("*.ipynb")]):
        if page.stem in sys.argv[1:] or not sys.argv[1:]:
            renew(page)
