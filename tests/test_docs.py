"""The manual runs, and lists exactly the public names."""

import importlib
import inspect
import re
import sys
import types
from pathlib import Path

import pytest
from public_names import NAMESPACES

import netkiln as nk

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [x for x in PAGES if BLOCK.search(x.read_text(encoding="utf-8"))], ids=lambda x: x.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType(f"manual_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    text = page.read_text(encoding="utf-8")
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_before + block[1], str(page), "exec"), vars(module))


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
