"""What docs/api.md promises: the names of each namespace, and the members of each class."""

import functools
import re
from pathlib import Path

import netkiln as nk
from netkiln.graph.weights import Transfer, Weights
from netkiln.jit.step import Explanation, Step

TEXT = (Path(__file__).parents[2] / "docs/api.md").read_text(encoding="utf-8")
_, *SECTIONS = re.split(r"^## `?([\w. ]+)`?$", TEXT, flags=re.MULTILINE)
NAMESPACES = {
    title: re.findall(r"`(\w+)", " ".join(re.findall(r"^\|([^|]*)\|", body, re.MULTILINE)))
    for title, body in zip(SECTIONS[::2], SECTIONS[1::2])
    if title.startswith("netkiln")
}
ROWS = re.findall(r"^\| `(.*?)`.*?\|(.*)\|$", TEXT.partition("## Members")[2], re.MULTILINE)
UNNAMED = {
    "model.weights": Weights,
    "model.load_weights(...)": Transfer,
    "compile(...)(function)": Step,
    "step.explain(...)": Explanation,
}
MEMBERS = {
    UNNAMED.get(name) or functools.reduce(getattr, name.split("."), nk): set(
        re.findall(r"`(\w+)`", members)
    )
    for name, members in ROWS
}
