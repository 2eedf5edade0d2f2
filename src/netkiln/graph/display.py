"""The table that `Model.summary` gives, and the picture that `Model.draw` gives."""

from __future__ import annotations

import bisect
import html
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from netkiln.data.axes import BATCH
from netkiln.data.ports import InputPort
from netkiln.errors import UsageError
from netkiln.graph.graph import Graph, graph_of
from netkiln.ir.flops import flops
from netkiln.layers.dense import Dense
from netkiln.module.layer import Call, Layer, Node, Visit, own_store
from netkiln.module.store import WeightStore, is_private, joined
from netkiln.support.arguments import look_up, whole_number
from netkiln.support.trees import members
from netkiln.tensor.core import Tensor
from netkiln.tensor.variables import Weight

ASSUMED_SIZE = 100
LONGEST_DESCRIPTION = 60
_FONT = {"fontname": "Helvetica", "fontsize": "10"}
HEADINGS = {"name": "left", "layer": "left", "output": "left", "weights": "right", "FLOPs": "right"}


class _Line(NamedTuple):
    name: str
    layer: str
    output: str
    weights: str = ""
    flops: str = ""


class Summary(str):
    """The table as text. A prompt shows it without quotes, and a notebook as HTML."""

    def __new__(cls, rows: Sequence[_Line], footer: Sequence[str]) -> Self:
        return super().__new__(cls, "\n".join([*_text_table(rows), *footer]))

    def __init__(self, rows: Sequence[_Line], footer: Sequence[str]) -> None:
        self._rows, self._footer = rows, footer

    def __reduce__(self) -> tuple[type[Summary], tuple[Sequence[_Line], Sequence[str]]]:
        return Summary, (self._rows, self._footer)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        def code(cell: str) -> str:
            """Inside <code>, a notebook takes no $ for the start of a formula."""
            return cell and f"<code>{html.escape(cell)}</code>"

        def line(tag: str, cells: Sequence[str]) -> str:
            parts = (
                f'<{tag} style="text-align: {side}">{code(cell)}</{tag}>'
                for cell, side in zip(cells, HEADINGS.values())
            )
            return f"<tr>{''.join(parts)}</tr>"

        body = "".join(line("td", row) for row in self._rows)
        table = f"<table><thead>{line('th', list(HEADINGS))}</thead><tbody>{body}</tbody></table>"
        return f"{table}<p>{'<br/>'.join(map(html.escape, self._footer))}</p>"


def summary(
    ports: Sequence[InputPort],
    visits: Sequence[Visit],
    outputs: Sequence[Tensor],
    given: Mapping[str, int],
) -> Summary:
    """A row for each layer that runs, after those of its sub-layers."""
    visits = [x for x in visits if not own_store(x.store.layer)]
    inserted = {x.store.children.get("flatten") for x in visits if isinstance(x.store.layer, Dense)}
    rows = [_Line(_printable(port.name), "Input", repr(port.type)) for port in ports]
    seen: set[WeightStore] = set()
    totals = {"trainable": 0, "frozen": 0, "state": 0}
    sizes = _variable_sizes(ports, given)
    counts = _flops_by_visit(visits, outputs, {**sizes, BATCH: 1})
    for visit, count in zip(visits, counts):
        store = visit.store
        variables = [x.variable for key, x in store.declared.items() if not is_private(key)]
        lengths = [math.prod(x.cell.shape) for x in variables]
        for x, size in zip(variables, lengths) if store not in seen else ():
            kind = "state" if not isinstance(x, Weight) else "frozen" if x.frozen else "trainable"
            totals[kind] += size
        rows.append(
            _Line(
                _printable(visit.path),
                _described(store.layer) + (", inserted" if store in inserted else ""),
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


def _variable_sizes(ports: Sequence[InputPort], given: Mapping[str, int]) -> dict[str, int]:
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


def _text_table(rows: Sequence[_Line]) -> list[str]:
    from rich.cells import cell_len  # rich is slow to import

    widths = [max(map(cell_len, column)) for column in zip(HEADINGS, *rows)]

    def padded(cell: str, width: int, side: str) -> str:
        room = " " * (width - cell_len(cell))
        return cell + room if side == "left" else room + cell

    head, *body = ("   ".join(map(padded, x, widths, HEADINGS.values())) for x in (HEADINGS, *rows))
    return [head, "-" * cell_len(head), *map(str.rstrip, body)]


class _Source(NamedTuple):
    """The box that a value comes from, and the value's type."""

    box: str
    type: str


def draw(graph: Graph) -> Any:
    try:
        import graphviz
    except ImportError:
        raise UsageError("Drawing needs the graphviz package: pip install graphviz") from None

    picture = graphviz.Digraph("model", graph_attr=_FONT, node_attr=_FONT, edge_attr=_FONT)
    drawing = _Drawing(picture)
    inputs = [_Source(drawing.box(picture, [x.name], "ellipse"), repr(x.type)) for x in graph.ports]
    outputs = drawing.layers(picture, graph, inputs, "")
    names = list(graph.outputs) if isinstance(graph.outputs, dict) else ["output"] * len(outputs)
    for name, source in zip(names, outputs):
        drawing.arrow(source, drawing.box(picture, [str(name)], "ellipse"))
    return picture


class _Drawing:
    """A Graphviz graph in the making. Boxes go by number, so users' names are only in labels."""

    def __init__(self, picture: Any) -> None:
        self.picture, self.numbers = picture, itertools.count()

    def layers(
        self, frame: Any, graph: Graph, inputs: Sequence[_Source], path: str
    ) -> list[_Source]:
        """A box for each use of a layer, and a frame around those of a nested model."""
        given: dict[Node, _Source] = dict(zip(graph.inputs.values(), inputs))
        results: dict[Call, list[_Source]] = {}
        boxes: dict[Call, str] = {}

        def source(node: Node) -> _Source:
            if node.call is None:
                return given[node]
            if node.call in results:
                return results[node.call][node.index]
            return _Source(boxes[node.call], repr(node.type))

        for call, key in graph.calls.items():
            name, sources = joined(path, key), list(map(source, call.inputs))
            if own_store(call.layer):
                with frame.subgraph(name=f"cluster{next(self.numbers)}") as inner:
                    inner.attr(label=_label(name) if name != path else "", labeljust="l")
                    results[call] = self.layers(inner, graph_of(call.layer), sources, name)
            else:
                boxes[call] = self.box(frame, [name, _described(call.layer)], "box")
                for x in sources:
                    self.arrow(x, boxes[call])
        return [source(node) for node in members(graph.outputs)]

    def box(self, frame: Any, lines: Sequence[str], shape: str) -> str:
        box = str(next(self.numbers))
        frame.node(box, _label(*lines), shape=shape, style="rounded")
        return box

    def arrow(self, source: _Source, box: str) -> None:
        self.picture.edge(source.box, box, label=f" {source.type}")


def _label(title: str, *lines: str) -> str:
    """Graphviz reads markup and entities in a label, and also backslash codes such as \\N."""
    title, *rest = (html.escape(_printable(x)).replace("\\", "\\\\") for x in (title, *lines))
    return "<" + "<BR/>".join([f"<B> {title} </B>", *rest]) + ">"


def _printable(text: str) -> str:
    """One line with no control characters, which a terminal would obey and XML refuses."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def _described(layer: Layer) -> str:
    """A layer's settings, cut short and without its name, which is shown beside them."""
    name = f"name={layer.name!r})"
    text = repr(layer)
    if text.endswith(name):
        text = text.removesuffix(name).removesuffix(", ") + ")"
    if len(text) > LONGEST_DESCRIPTION:
        text = text[: LONGEST_DESCRIPTION - 4] + "...)"
    return _printable(text)
