"""Public names document their arguments, and the examples in docstrings run."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
from public_names import MEMBERS, NAMESPACES

import netkiln as nk

SOURCE = Path(nk.__file__).parent
WITH_EXAMPLES = sorted(
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in SOURCE.rglob("*.py")
    if ">>> " in path.read_text(encoding="utf-8")
)


def callables():
    for namespace in NAMESPACES:
        module = importlib.import_module(namespace)
        yield from ((f"{namespace}.{x}", getattr(module, x)) for x in module.__all__)
    for cls, names in MEMBERS.items():
        yield from ((f"{cls.__name__}.{x}", getattr(cls, x, None)) for x in sorted(names))


PUBLIC = {
    name: x
    for name, x in callables()
    if inspect.isroutine(x) or (inspect.isclass(x) and not issubclass(x, BaseException | dict))
}


def undocumented(thing):
    """An argument needs an entry under "Args:", also a base's. One of two may stand in the text."""
    docs = [x.__doc__ for x in thing.__mro__] if inspect.isclass(thing) else [inspect.getdoc(thing)]
    text = "\n".join(filter(None, docs))
    names = [x for x in inspect.signature(thing).parameters if x not in ("self", "cls")]
    entries = re.findall(r"^ +([\w*, ]+): ", text.partition("Args:")[2], re.MULTILINE)
    left = [x for x in names if x not in re.findall(r"\w+", " ".join(entries))]
    return [x for x in left if len(left) > 2 or not re.search(rf"\b{x}\b", text)]


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_documented(name):
    assert undocumented(PUBLIC[name]) == []


def test_an_argument_that_is_left_out_is_found():
    def function(size, rate, seed, name):
        """It has a name.

        Args:
            size, rate: Some numbers.
        """

    assert undocumented(function) == ["seed"]


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"nk": nk, "np": np}
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    result = doctest.testmod(importlib.import_module(module), globs=names, optionflags=flags)
    assert result.attempted and not result.failed


def test_few_private_members_are_reached():
    """ruff refuses each reach that is not marked."""
    texts = (path.read_text(encoding="utf-8") for path in SOURCE.rglob("*.py"))
    assert 0 < sum(text.count("noqa: SLF001") for text in texts) <= 40
