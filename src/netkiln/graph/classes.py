"""The class labels of a model: its own, or those of the models whose scores it passes on."""

from __future__ import annotations

from typing import Any

from netkiln.data.frames import Names
from netkiln.data.tables import distinct
from netkiln.errors import UsageError
from netkiln.graph.graph import graph_of
from netkiln.layers.activations import LogSoftmax, Sigmoid, Softmax
from netkiln.layers.merging import Mean
from netkiln.layers.values import Rescale
from netkiln.module.layer import Node, own_store, unwrapped
from netkiln.module.store import WeightStore
from netkiln.support.arguments import listing
from netkiln.support.trees import members

_KEEP_CLASSES = Softmax, LogSoftmax, Sigmoid, Rescale, Mean


def classes_of(store: WeightStore) -> Names:
    """Those of the model that a store belongs to. Empty if it has none."""
    graph = graph_of(store.layer)

    def behind(node: Node) -> Names:
        if not (call := node.call):
            return ()
        if own := own_store(call.layer):
            return classes_of(store.children.get(graph.calls[call], own))
        if not isinstance(unwrapped(call.layer), _KEEP_CLASSES):
            return ()
        found = set(map(behind, call.inputs)) - {()}
        return found.pop() if len(found) == 1 else ()

    outputs = members(graph.outputs)
    return store.classes or (behind(outputs[0]) if len(outputs) == 1 else ())


def set_classes(store: WeightStore, labels: Any) -> None:
    if labels is None:
        store.classes = ()
        return
    classes, outputs = (
        distinct("classes of a model", labels),
        members(graph_of(store.layer).outputs),
    )
    size = outputs[0].type.sizes.get("C", 1)
    if len(outputs) > 1 or len(classes) not in (size, max(size, 2)):
        raise UsageError(
            "classes needs one output, with a score along C for each label or one for the second "
            f"of two. The model gives {', '.join(str(x.type) for x in outputs)}, and the "
            f"{len(classes)} labels are {listing(classes)}."
        )
    store.classes = classes
