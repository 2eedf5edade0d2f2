"""The picture that `Model.draw` gives."""

from __future__ import annotations

import html
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from netkiln.errors import UsageError
from netkiln.graph.base import Graph
from netkiln.graph.text import described, printable
from netkiln.module.layer import (
    Call,
    Node,
    own_store,
    unwrapped,
)
from netkiln.module.store import joined
from netkiln.support.trees import members

_TEXT = {"fontname": "Helvetica", "fontsize": "10"}


class _Source(NamedTuple):
    """The box that a value comes from, and the value's type."""

    box: str
    type: str


def draw(model: Graph) -> Any:
    try:
        import graphviz
    except ImportError:
        raise UsageError(
            'Drawing needs the graphviz package: pip install "netkiln[draw]".'
        ) from None

    graph = graphviz.Digraph("model", graph_attr=_TEXT, node_attr=_TEXT, edge_attr=_TEXT)
    drawing = _Drawing(graph)
    inputs = [_Source(drawing.box(graph, [x.name], "ellipse"), repr(x.type)) for x in model._ports]
    outputs = drawing.layers(graph, model, inputs, "")
    names = list(model.outputs) if isinstance(model.outputs, dict) else ["output"] * len(outputs)
    for name, source in zip(names, outputs):
        drawing.arrow(source, drawing.box(graph, [str(name)], "ellipse"))
    return graph


class _Drawing:
    """Boxes go by number, so that users' names appear only in labels."""

    def __init__(self, graph: Any) -> None:
        self.graph, self.numbers = graph, itertools.count()

    def layers(
        self, frame: Any, model: Graph, inputs: Sequence[_Source], path: str
    ) -> list[_Source]:
        """A box for each use of a layer, and a frame around those of a nested model."""
        given: dict[Node, _Source] = dict(zip(model.inputs, inputs))
        results: dict[Call, list[_Source]] = {}
        boxes: dict[Call, str] = {}

        def source(node: Node) -> _Source:
            if node.call is None:
                return given[node]
            if node.call in results:
                return results[node.call][node.index]
            return _Source(boxes[node.call], repr(node.type))

        for call in model._calls:
            name, sources = joined(path, model._keys[call]), list(map(source, call.inputs))
            if own_store(call.layer):
                with frame.subgraph(name=f"cluster{next(self.numbers)}") as inner:
                    inner.attr(label=_label(name) if name != path else "", labeljust="l")
                    nested = cast(Graph, unwrapped(call.layer))
                    results[call] = self.layers(inner, nested, sources, name)
            else:
                boxes[call] = self.box(frame, [name, described(call.layer)], "box")
                for x in sources:
                    self.arrow(x, boxes[call])
        return [source(node) for node in members(model.outputs)]

    def box(self, frame: Any, lines: Sequence[str], shape: str) -> str:
        box = str(next(self.numbers))
        frame.node(box, _label(*lines), shape=shape, style="rounded")
        return box

    def arrow(self, source: _Source, box: str) -> None:
        self.graph.edge(source.box, box, label=f" {source.type}")


def _label(title: str, *lines: str) -> str:
    """Graphviz reads markup and entities in a label, and also backslash codes such as \\N."""
    title, *rest = (html.escape(printable(x)).replace("\\", "\\\\") for x in (title, *lines))
    return "<" + "<BR/>".join([f"<B> {title} </B>", *rest]) + ">"
