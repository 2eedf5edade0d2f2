"""The manual runs, and lists exactly the public names."""

import importlib
import inspect
import re
import shutil
from pathlib import Path

import blocks
import pytest
from public_names import NAMESPACES

import netkiln as nk

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.mark.parametrize(
    "page", [x for x in PAGES if blocks.blocks(x, "python")], ids=lambda x: x.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks.run_python(page)
    if page.parent.name == "tutorials":
        shown = re.findall(r"!\[.*\]\((.*)\)", page.read_text(encoding="utf-8"))
        assert sorted(shown) == sorted(x.name for x in tmp_path.glob("*.png"))
    for block in blocks.blocks(page, "c"):
        if not shutil.which("cc"):
            pytest.skip("The page's C program needs a compiler.")
        blocks.run_c(block)


@pytest.mark.skipif(not shutil.which("dot"), reason="The notebook's drawing needs Graphviz.")
def test_a_notebook_shows_each_thing_once_and_no_warning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = blocks.run_notebook(ROOT / "docs/tutorials/notebook.ipynb").cells
    summary, drawing, fit, plot, learn = (x.outputs for x in cells if x.cell_type == "code")

    def kinds(outputs):
        return [x.get("name") or min(x.data) for x in outputs]

    assert kinds(summary) == ["text/html"] and kinds(drawing) == ["image/svg+xml"]
    assert kinds(fit) == ["text/plain", "stdout", "text/plain"]
    bar, epochs, history = fit
    assert bar.data == {"text/plain": ""} and len(epochs.text.splitlines()) == 6
    assert history.data["text/plain"].startswith("History(6 epochs of loss, accuracy")
    assert kinds(plot) == ["image/png"]
    assert kinds(learn) == ["text/html", "image/png"] and "100%" in learn[0].data["text/html"]


def test_every_public_namespace_has_a_section():
    modules = {x.__name__ for name in nk.__all__ if inspect.ismodule(x := getattr(nk, name))}
    assert {"netkiln", *modules} <= set(NAMESPACES)


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_the_reference_lists_the_public_names(namespace):
    assert sorted(NAMESPACES[namespace]) == sorted(importlib.import_module(namespace).__all__)


@pytest.mark.parametrize("namespace", NAMESPACES)
def test_every_public_name_has_a_docstring(namespace):
    module = importlib.import_module(namespace)
    docs = {name: getattr(module, name).__doc__ for name in module.__all__}
    # A dataclass without a docstring is given its signature as one.
    assert [name for name, doc in docs.items() if not doc or doc.startswith(f"{name}(")] == []
