"""From a BigDL file to a model, whose inputs the file declares or its first modules imply."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from netkiln.checkpoint.variables import set_frozen
from netkiln.data.axes import BATCH
from netkiln.errors import FormatError
from netkiln.graph.inputs import Input
from netkiln.graph.model import Model
from netkiln.interop.bigdl import model_in, recurrent, structure, values
from netkiln.interop.bigdl.builder import Activity, Builder, usual_axes
from netkiln.interop.bigdl.modules import WRAPPER, Module, read
from netkiln.interop.importing import (
    Described,
    Inputs,
    Sizes,
    example_sizes,
    give_weights,
    warn_of_left_out,
)
from netkiln.module.layer import Node
from netkiln.module.store import abstract_init
from netkiln.serialization import reading
from netkiln.support.trees import members

_KEEP_SHAPE = (*values.UNCHANGED, *values.ELEMENTWISE, "Mul", "Reverse")
_FEATURES = ("Linear", "Euclidean", "Cosine", "Add", "BatchNormalization")
_IMAGES = (*values.CONVOLUTIONS, "SpatialFullConvolution", "SpatialBatchNormalization")


Needs: TypeAlias = "list[Sizes | Needs]"
"""The sizes of each input. A table among the inputs has a list of its own."""


def needs_of(root: Module, channels_last: bool) -> Needs:
    return _Needs(channels_last).of(root) or [{}]


def _each(needs: Needs) -> list[Sizes]:
    return [x for need in needs for x in (_each(need) if isinstance(need, list) else [need])]


def in_tables(needs: Needs, nodes: Sequence[Node]) -> Activity:
    """A model takes a flat list, where its modules may take tables of tables."""
    rest = iter(nodes)

    def nested(table: Needs) -> list[Activity]:
        return [nested(need) if isinstance(need, list) else next(rest) for need in table]

    items = nested(needs) if len(_each(needs)) == len(nodes) else list[Activity](nodes)
    return items if len(items) > 1 else items[0]


def inputs_of(needs: Needs, given: Inputs) -> dict[str, Input] | list[Input]:
    """A file has no names for its inputs, so those of a dict are new, and go by their order."""
    found = _each(needs)
    if given is None:
        if not all(found):
            raise FormatError(
                "It does not hold the shape of its input, and its first layers do not tell. Give "
                'it, as in nk.load(path, inputs="N T C=3"), or a list of such for several inputs.'
            )
        return [Input(**sizes) for sizes in found]  # type: ignore[arg-type]
    known = [*found, *[{}] * len(members(given))]
    inputs = list(map(_input, members(given), known))
    return dict(zip(given, inputs)) if isinstance(given, Mapping) else inputs


def _input(given: Described, known: Sizes) -> Input:
    """An axis without a size takes what the file says of that place."""
    if isinstance(given, Input):
        return given
    sizes = example_sizes(given)
    if len(known) == len(sizes):
        sizes = {axis: sizes[axis] or other for axis, other in zip(sizes, known.values())}
    return Input(**sizes)  # type: ignore[arg-type]


class _Needs:
    """Sizes are those of one example, and are empty where nothing is known."""

    def __init__(self, channels_last: bool) -> None:
        self.channels_last = channels_last

    def of(self, m: Module) -> Needs | None:
        """The sizes of each of its inputs, or None if it passes on whatever it is given."""
        shape = m.message.input_shape
        # A Merge, and a Sequential that starts with one, declare what the branches give.
        if branches := m.branches():
            return self._side_by_side(branches)
        if m.kind == WRAPPER and m.java_name == "Sequential" and shape.parts:
            return self.of(m.children[0])
        if declared := [list(part.sizes) for part in shape.parts or [shape] if part.sizes]:
            return [self._named(sizes[1:]) for sizes in declared]
        if m.kind in _KEEP_SHAPE:
            return None
        if m.kind == "BiRecurrent" and not m.get("isSplitInput", default=False):
            return _best(self.of(part) for part in m.walk() if part.kind in recurrent.KINDS)
        if m.kind in (WRAPPER, "Sequential"):
            return next(filter(None, map(self.of, structure.parts(m))), None)
        if m.kind in ("Concat", "ConcatTable"):
            return _best(map(self.of, m.children)) or [{}]
        if m.kind == "ParallelTable":
            return self._side_by_side(m.children)
        if m.kind in structure.GRAPHS:
            return [sizes for name in m.get("inputNames") for sizes in self._of_node(m, name)]
        if m.kind in structure.DISTRIBUTED:
            inner = self.of(structure.parts(m)[0])
            return inner and [{"T": None, **x} if x and "T" not in x else {} for x in _each(inner)]
        if m.kind == "Bilinear":
            return [{"C": m.get("inputSize1")}, {"C": m.get("inputSize2")}]
        return [self._of_leaf(m)]

    def _side_by_side(self, modules: Sequence[Module]) -> Needs:
        each = (self.of(module) or [{}] for module in modules)
        return [needs if len(needs) > 1 else needs[0] for needs in each]

    def _of_node(self, graph: Module, name: str) -> Needs:
        """Follow an input through the nodes that keep its shape."""
        users: dict[str, list[Module]] = {}
        for node in graph.children:
            if len(node.message.sources) == 1:
                users.setdefault(node.message.sources[0], []).append(node)
        reached, answers = [node for node in graph.children if node.name == name], []
        for node in reached:
            answers.append(self.of(node))
            reached += users.pop(node.name, []) if answers[-1] is None else []
        return _best(iter(answers)) or [{}]

    def _of_leaf(self, m: Module) -> Sizes:
        if m.kind in _FEATURES:
            return {"C": m.get("inputSize", "nOutput")}
        if m.kind in _IMAGES:
            sizes = {"C": m.get("nInputPlane", "nOutput"), "H": None, "W": None}
            return {axis: sizes[axis] for axis in ("HWC" if m.channels_last else "CHW")}
        if m.kind in recurrent.KINDS:
            return {"T": None, "C": m.get("topology").get("inputSize")}
        if m.kind == "TemporalConvolution":
            return {"T": None, "C": m.get("inputFrameSize")}
        if m.kind == "LookupTable":
            return {"T": None}
        if m.kind in ("Reshape", "View"):
            shape = m.get("size", "sizes", kind=list[int])
            return self._named(shape) if min(shape, default=0) > 0 else {}
        return {}

    def _named(self, sizes: Sequence[int]) -> Sizes:
        axes = usual_axes(len(sizes) + 1, self.channels_last).split()[1:]
        return {axis: size if size > 0 else None for axis, size in zip(axes, sizes)}


def _best(answers: Iterator[Needs | None]) -> Needs | None:
    """Of several modules on one input, what the one that knows most needs."""
    return max(filter(None, answers), key=lambda needs: sum(map(len, needs)), default=None)


RULES = recurrent.RULES | structure.RULES | values.RULES


def load_bigdl(path: Path, inputs: Inputs = None) -> Model:
    """`path` is a model file, or the folder of one."""
    source = model_in(path) or path
    with reading(repr(str(source))):
        root, dtype = read(source)
        if unsupported := list(dict.fromkeys(_unsupported(root))):
            raise FormatError(f"These parts are not supported: {', '.join(unsupported)}.")
        b = Builder(root, RULES)
        needs = needs_of(root, b.channels_last)
        ports = inputs_of(needs, inputs)
        with abstract_init():
            results = structure.flattened(b.apply(root, in_tables(needs, members(ports))))
            outputs = [_as_output(b, y) for y in results]
            model = Model(ports, outputs if len(outputs) > 1 else outputs[0], dtype=dtype)
        give_weights(model, {k: x for k, x in b.weights.items() if k in model.variables})
        set_frozen(model.variables, b.frozen)
        left_out = ", ".join(dict.fromkeys(_for_training_only(root)))
    warn_of_left_out("BigDL", left_out)
    return model


def _unsupported(m: Module) -> Iterator[str]:
    if m.kind not in RULES:
        yield repr(m)
    elif m.kind in recurrent.KINDS:
        yield from recurrent.objections(m)
    elif m.kind in structure.DISTRIBUTED and m.get("maskZero", default=False):
        yield f"{m} with maskZero"
    for part in structure.parts(m):
        yield from _unsupported(part)


def _for_training_only(root: Module) -> Iterator[str]:
    for m in root.walk():
        if m.kind in recurrent.BLOCKS and m.get("p", default=0):
            yield f"the dropout inside {m}"
        if m.get("shouldScaleGradByFreq", default=False):
            yield f"the scaling by frequency of {m}"


def _as_output(b: Builder, y: Node) -> Node:
    """Models put N first, and losses look for C, so these must be where BigDL has them."""
    axes = y.type.axes
    return y if axes[0] == BATCH and len(axes) != 2 else b.named(y, b.usual_axes(len(axes)))
