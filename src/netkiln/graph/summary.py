"""The table that `Model.summary` gives."""

from __future__ import annotations

import io
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from netkiln.graph.inputs import Port
from netkiln.layers.base import Visit
from netkiln.layers.store import Store
from netkiln.tensor.variables import Weight

WIDER_THAN_ANY_ROW = 10_000


def summary(ports: Sequence[Port], visits: Sequence[Visit]) -> str:
    """A row for each layer that runs, after those of its sub-layers."""
    columns = "name", "layer", "output", Column("weights", justify="right")
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for port in ports:
        table.add_row(port.name, "Input", repr(port.type))
    seen: set[Store] = set()
    totals = {"trainable": 0, "frozen": 0, "state": 0}
    for path, store, outputs in visits:
        if store.layer._own_store():
            continue
        variables = [declared.variable for declared in store.declared.values()]
        count = f"{sum(x.cell.array.size for x in variables):,}"
        for x in variables * (store not in seen):
            kind = "state" if not isinstance(x, Weight) else "frozen" if x.frozen else "trainable"
            totals[kind] += x.cell.array.size
        weights = "" if not variables else "shared" if store in seen else count
        table.add_row(path, repr(store.layer), ", ".join(map(repr, outputs)), weights)
        seen.add(store)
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
    parts = ", ".join(f"{count:,} {kind}" for kind, count in totals.items() if count)
    footer = f"{sum(totals.values()):,} weights" + (f": {parts}" if parts else "")
    return "\n".join([*map(str.rstrip, text.getvalue().splitlines()), footer])
