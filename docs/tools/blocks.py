"""Running a page of the manual: its Python blocks, its C blocks, or a notebook's cells."""

import re
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock


def blocks(page: Path, language: str) -> list[str]:
    """Each block behind as many empty lines as give a traceback the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in found]


def run_python(page: Path) -> None:
    """The blocks are one program, which writes its files into the current folder."""
    module = sys.modules[f"manual_{page.stem}"] = types.ModuleType(f"manual_{page.stem}")
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), vars(module))


def run_c(block: str) -> None:
    """Build and run a `main` with the exported models that it includes."""
    Path("main.c").write_text(block, encoding="utf-8")
    models = [f"{name}.c" for name in re.findall(r'#include "(\w+)\.h"', block)]
    subprocess.run(["cc", "-o", "main", "main.c", *models, "-lm"], check=True)
    subprocess.run([Path("main").absolute()], check=True)


def run_notebook(path: Path) -> dict:
    """The notebook with fresh outputs, from a kernel of this Python."""
    import nbclient
    import nbformat
    from traitlets.config import Config

    notebook = nbformat.read(path, as_version=4)
    with mock.patch.dict("os.environ") as variables:
        variables.pop("MPLBACKEND", None)  # the kernel chooses the one that shows figures
        no_ports = Config(KernelManager={"transport": "ipc"})
        nbclient.execute(notebook, config=no_ports, record_timing=False, coalesce_streams=True)
    return notebook
