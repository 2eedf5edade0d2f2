"""The members that docs/api.md promises exist, and no class shows another by mistake."""

import dataclasses
import inspect
import re

import pytest
from public_names import MEMBERS

import netkiln as nk
from netkiln.jit.step import Step

# Much of the library reads these, so they go without an underscore.
INTERNAL = {
    nk.Node: {"call", "index"},
    nk.Tensor: {"node", "factors", "zeroed", "extents", "index"},
    nk.Weight: {"cell", "lock"},
    nk.rl.InputEmbedder: {"schemes"},
    Step: {"function", "arguments"},
}


def members_of(cls):
    """Those of the library's own classes, with the attributes that their methods assign."""
    names = set()
    for base in (x for x in cls.__mro__ if x.__module__.startswith("netkiln")):
        assigned = re.findall(r"self\.(\w+)(?=(?:, [\w.]+)*(?:: .*)? = )", inspect.getsource(base))
        names.update(vars(base), inspect.get_annotations(base), assigned)
    return {name for name in names if not name.startswith("_")}


def inherited(table, cls):
    return {name for base in cls.__mro__ for name in table.get(base, ())}


@pytest.mark.parametrize("cls", MEMBERS, ids=lambda cls: cls.__name__)
def test_the_reference_lists_the_members(cls):
    settings = {x.name for x in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    found = members_of(cls)
    assert set(MEMBERS[cls]) - found == set()
    assert found - settings - inherited(INTERNAL, cls) - inherited(MEMBERS, cls) == set()


def test_every_promised_method_has_a_docstring():
    methods = [(cls, x) for cls, names in MEMBERS.items() for x in names]
    found = {(cls.__name__, x): getattr(cls, x, None) for cls, x in methods}
    assert [key for key, x in found.items() if inspect.isroutine(x) and not inspect.getdoc(x)] == []
