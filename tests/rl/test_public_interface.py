"""The agents are written as a user could write them. Only their layers are built-in ones."""

import ast
from pathlib import Path

import pytest

import netkiln as nk

PUBLIC = {"netkiln": nk} | {
    x.__name__: x for name in nk.__all__ if isinstance(x := getattr(nk, name), type(nk))
}
GUARDS = (
    "netkiln.support.arguments",
    "netkiln.support.limits",
)  # they refuse bad settings, and compute nothing


def private_uses(source):
    """Imports of what docs/api.md does not list, and hidden attributes of others' objects."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (x.name for x in node.names if x.name.startswith("netkiln"))
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("netkiln"):
            if not node.module.startswith(("netkiln.rl", *GUARDS)):
                listed = PUBLIC[node.module].__all__ if node.module in PUBLIC else ()
                yield from (x.name for x in node.names if x.name not in listed)
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            if (space := PUBLIC.get(f"netkiln.{owner}")) and node.attr not in space.__all__:
                yield node.attr
            is_hidden = node.attr.startswith("_") and not node.attr.startswith(("__", "_replace"))
            if is_hidden and owner not in ("self", "super()", "agent"):
                yield node.attr


@pytest.mark.parametrize(
    "path", sorted(Path(nk.rl.__file__).parent.glob("*.py")), ids=lambda x: x.name
)
def test_the_agents_use_public_names_alone(path):
    assert list(private_uses(path.read_text(encoding="utf-8"))) == []


def test_each_kind_of_private_use_is_found():
    source = "from netkiln.jit.step import Step\nimport netkiln.ir\nops.spread(model._store)"
    assert sorted(private_uses(source)) == ["Step", "_store", "netkiln.ir", "spread"]
