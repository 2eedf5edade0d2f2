"""What docs/api.md promises: the names of each namespace, and the members of each class."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

import netkiln as nk
from netkiln.graph.weights import Transfer, Weights
from netkiln.jit.step import Explanation, Step

TEXT = (Path(__file__).parents[1] / "api.md").read_text(encoding="utf-8")
NAME_LIST = re.compile(r"(?<=\n\n)(?:`\w+`,\s)*`\w+`(?=\n\n)")


class Section(NamedTuple):
    """A heading, and the paragraph of names under it."""

    namespace: str
    title: str
    names: list[str]


def _sections() -> list[Section]:
    sections = []
    for found in NAME_LIST.finditer(TEXT):
        before = TEXT[: found.start()]
        namespace, title = (re.findall(rf"^{x} (.*)", before, re.M)[-1] for x in ("##", "#+"))
        sections.append(Section(namespace, title, re.findall(r"\w+", found[0])))
    return sections


SECTIONS = _sections()
NAMESPACES = {
    namespace: [name for x in SECTIONS if x.namespace == namespace for name in x.names]
    for namespace, _, _ in SECTIONS
}
ROWS = re.findall(r"^\| `(.*?)`.*?\|(.*)\|$", TEXT.partition("## Members")[2], re.MULTILINE)
UNNAMED = {
    "model.weights": Weights,
    "model.load_weights(...)": Transfer,
    "compile(...)(function)": Step,
    "step.explain(...)": Explanation,
}
MEMBERS = {
    UNNAMED.get(name) or functools.reduce(getattr, name.split("."), nk): re.findall(
        r"`(\w+)`", members
    )
    for name, members in ROWS
}
