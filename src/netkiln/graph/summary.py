"""The table that `Model.summary` gives."""

from __future__ import annotations

import bisect
import html
import io
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from rich import box
from rich.console import Console
from rich.table import Column, Table

from netkiln.data.axes import BATCH
from netkiln.data.ports import Port
from netkiln.graph.text import described, printable
from netkiln.ir.flops import flops
from netkiln.layers.dense import Dense
from netkiln.module.layer import (
    Visit,
    own_store,
)
from netkiln.module.store import Store, is_private
from netkiln.support.arguments import look_up, whole_number
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Weight

ASSUMED_SIZE = 100
WIDER_THAN_ANY_ROW = 10_000
HEADINGS = {"name": "left", "layer": "left", "output": "left", "weights": "right", "FLOPs": "right"}


class Row(NamedTuple):
    name: str
    layer: str
    output: str
    weights: str = ""
    flops: str = ""


class Summary(str):
    """The table as text. A prompt shows it without quotes, and a notebook as HTML."""

    def __new__(cls, rows: Sequence[Row], footer: Sequence[str]) -> Self:
        return super().__new__(cls, "\n".join([*_text_table(rows), *footer]))

    def __init__(self, rows: Sequence[Row], footer: Sequence[str]) -> None:
        self._rows, self._footer = rows, footer

    def __reduce__(self) -> tuple[type[Summary], tuple[Sequence[Row], Sequence[str]]]:
        return Summary, (self._rows, self._footer)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        def line(tag: str, cells: Sequence[str]) -> str:
            parts = (
                f'<{tag} style="text-align: {side}"><code>{html.escape(cell)}</code></{tag}>'
                for cell, side in zip(cells, HEADINGS.values())
            )  # inside <code>, a notebook takes no $ for the start of a formula
            return f"<tr>{''.join(parts)}</tr>"

        body = "".join(line("td", row) for row in self._rows)
        table = f"<table><thead>{line('th', list(HEADINGS))}</thead><tbody>{body}</tbody></table>"
        return f"{table}<p>{'<br/>'.join(map(html.escape, self._footer))}</p>"


def summary(
    ports: Sequence[Port],
    visits: Sequence[Visit],
    outputs: Sequence[Tensor],
    given: Mapping[str, int],
) -> Summary:
    """A row for each layer that runs, after those of its sub-layers."""
    visits = [x for x in visits if not own_store(x.store.layer)]
    inserted = {x.store.children.get("flatten") for x in visits if isinstance(x.store.layer, Dense)}
    rows = [Row(printable(port.name), "Input", repr(port.type)) for port in ports]
    seen: set[Store] = set()
    totals = {"trainable": 0, "frozen": 0, "state": 0}
    sizes = _variable_sizes(ports, given)
    counts = _flops_by_visit(visits, outputs, {**sizes, BATCH: 1})
    for visit, count in zip(visits, counts):
        store = visit.store
        variables = [x.variable for key, x in store.declared.items() if not is_private(key)]
        lengths = [math.prod(x.cell.shape) for x in variables]
        for x, size in zip(variables * (store not in seen), lengths):
            kind = "state" if not isinstance(x, Weight) else "frozen" if x.frozen else "trainable"
            totals[kind] += size
        rows.append(
            Row(
                printable(visit.path),
                described(store.layer) + ", inserted" * (store in inserted),
                ", ".join(map(repr, visit.outputs)),
                "" if not variables else "shared" if store in seen else f"{sum(lengths):,}",
                f"{count:,}" if count else "",
            )
        )
        seen.add(store)
    parts = ", ".join(f"{count:,} {kind}" for kind, count in totals.items() if count)
    at = ", ".join(f"{axis}={size}" for axis, size in sizes.items())
    footer = [
        f"{sum(counts):,} FLOPs to predict one example" + (f" with {at}" if at else ""),
        f"{sum(totals.values()):,} weights" + (f": {parts}" if parts else ""),
    ]
    return Summary(rows, footer)


def _variable_sizes(ports: Sequence[Port], given: Mapping[str, int]) -> dict[str, int]:
    axes = [axis for port in ports for axis, size in port.type.sizes.items() if size is None]
    sizes = {axis: ASSUMED_SIZE for axis in axes if axis != BATCH}
    for axis, size in given.items():
        look_up("variable axis", axis, sizes)
        sizes[axis] = whole_number(f"{axis} of summary", size)
    return sizes


def _flops_by_visit(
    visits: Sequence[Visit], outputs: Sequence[Tensor], sizes: Mapping[str, int]
) -> list[int]:
    """A node belongs to the latest visit before it of the layer that it is labelled with."""
    by_path = defaultdict[str, list[int]](list)
    for index, visit in enumerate(visits):
        by_path[visit.path].append(index)
    counts = [0] * len(visits)
    for node, count in flops([y.node for y in outputs], sizes):
        indices = by_path[node.origin]
        if earlier := bisect.bisect(indices, node.serial, key=lambda index: visits[index].start):
            counts[indices[earlier - 1]] += count
    return counts


def _text_table(rows: Sequence[Row]) -> list[str]:
    columns = [Column(x, justify="right" if HEADINGS[x] == "right" else "left") for x in HEADINGS]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    text = io.StringIO()
    plain = Console(
        file=text,
        width=WIDER_THAN_ANY_ROW,
        markup=False,
        emoji=False,
        color_system=None,
        force_jupyter=False,
    )
    plain.print(table)
    head, rule, *body = (line.rstrip() for line in text.getvalue().splitlines())
    return [head, "-" * len(rule), *body]  # not every console can encode a drawn line
