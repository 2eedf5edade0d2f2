"""PyTorch sorts a batch by length to pack it, and restores the order after the recurrent layers.

Their rows do not meet, so the sorting changes no result. Without it the first axis is a batch.
"""

from __future__ import annotations

import numpy as np

from netkiln.interop.onnx.source import Graph, Step

_RECURRENT = ("RNN", "GRU", "LSTM")
_BETWEEN = ("Cast", "Concat", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
"""What else PyTorch does to a packed batch and to its states."""


def without_sorting(graph: Graph) -> Graph:
    for step in graph.steps:
        if step.kind == "TopK" and len(step.outputs) == len(step.inputs) == 2:
            graph = _without(step, graph) or graph
    return graph


def _without(sort: Step, graph: Graph) -> Graph | None:
    """None unless all that is sorted by this step is only packed, and then put back."""
    makers = {name: step for step in graph.steps for name in step.outputs}

    def comes_from(name: str, *kinds: str) -> str | None:
        """What it was made of by a chain of these kinds, casts aside."""
        maker = makers.get(name)
        if not maker or not maker.inputs or maker.kind not in ("Cast", *kinds[:1]):
            return None if kinds else name
        return comes_from(maker.inputs[0], *kinds[maker.kind != "Cast" :])

    def is_inverse(name: str) -> bool:
        maker = makers.get(name)
        if not maker or maker.kind not in ("Scatter", "ScatterElements") or len(maker.inputs) != 3:
            return False
        return comes_from(maker.inputs[1]) == order and counts(maker.inputs[2])

    def counts(name: str) -> bool:
        """0, 1, 2, ..., which is a constant where the size of the batch is fixed."""
        known = makers[name].attributes.get("value") if name in makers else None
        if isinstance(known, np.ndarray):
            return np.array_equal(known, range(known.size))
        return bool(comes_from(name, "Range"))

    (lengths, count), (values, order) = sort.inputs, sort.outputs
    is_whole = comes_from(lengths) in (
        comes_from(count, "Gather", "Shape"),
        comes_from(count, "Reshape", "Gather", "Shape"),
    )
    steps, is_sorted, is_packed = [], {values}, False
    for step in graph.steps:
        if step is sort:
            step = Step(step.name, "Identity", [lengths], [values], {})
        elif (
            step.kind == "Gather"
            and len(step.inputs) == 2
            and ((sorts := comes_from(step.inputs[1]) == order) or is_inverse(step.inputs[1]))
        ):
            if sorts == (step.inputs[0] in is_sorted):
                return None
            is_sorted.update(step.outputs * sorts)
            step = Step(step.name, "Identity", step.inputs[:1], step.outputs, {})
        elif step.kind != "Shape" and not is_sorted.isdisjoint(step.reads()):
            takes_both = len(step.inputs) > 4 and {step.inputs[0], step.inputs[4]} <= is_sorted
            if step.kind not in _BETWEEN and not (step.kind in _RECURRENT and takes_both):
                return None
            is_packed |= step.kind in _RECURRENT
            is_sorted.update(filter(None, step.outputs))
        steps.append(step)
    lean = graph._replace(steps=steps)
    reads = {*lean.outputs, *(name for step in lean.needed_steps() for name in step.reads())}
    is_restored = is_sorted.isdisjoint(graph.outputs) and order not in reads
    return lean if is_whole and is_packed and is_restored else None
