"""From an observation space to a model: embedders, a merge, middleware and heads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from netkiln.errors import ShapeError, UsageError
from netkiln.graph.inputs import Input
from netkiln.graph.model import Model
from netkiln.jit.step import checked_seed
from netkiln.layers.merging import Concat
from netkiln.layers.recurrent import Recurrent
from netkiln.layers.shaping import Flatten, Slice
from netkiln.layers.values import OneHot, Rescale
from netkiln.module.composite import Compose
from netkiln.module.layer import Layer, Node, checked_layer
from netkiln.rl.layers import (
    DenseMiddleware,
    ImageEmbedder,
    LSTMMiddleware,
    Normalize,
    VectorEmbedder,
)
from netkiln.rl.layers.schemes import Schemed
from netkiln.rl.spaces import SpaceField, fields_of
from netkiln.support.arguments import look_up
from netkiln.support.trees import members

Embedders: TypeAlias = Layer | Mapping[str, Layer] | None
Layouts: TypeAlias = str | Mapping[str, str] | None
LEAST_SIDE, SMALL_SCHEME = 36, ((16, 3, 1),)


def network(
    space: Any,
    heads: Layer | Mapping[str, Layer],
    *,
    embedders: Embedders = None,
    merge: Layer | None = None,
    middleware: Layer | None = None,
    layout: Layouts = None,
    shared: bool = True,
    seed: int | None = None,
) -> Model:
    """A model of a Gymnasium observation space, with one output, or a dict of them.

    Args:
        space: Each of its arrays is an input, named by its keys joined with dots, or "observation".
        heads, shared: One or a dict of them, and whether they have one trunk or each its own.
        embedders: One for all inputs, or by name. None suits each. Categories are one-hot first.
        merge, middleware: None is `Concat`, and `DenseMiddleware`. A recurrent one adds the axis T.
        layout: The axes of images, such as "H W C". None takes the only order that fits.
        seed: Fixes the first weights. None draws one.
    """
    middleware = DenseMiddleware() if middleware is None else middleware
    plan = Trunk.of(fields_of(space), embedders, VectorEmbedder, merge, middleware, layout)
    return plan.model(heads, shared=shared, seed=checked_seed(seed))


@dataclass(frozen=True)
class Trunk:
    """The layers of a network but its heads. The sequences have an entry for each field."""

    fields: Sequence[SpaceField]
    axes: Sequence[tuple[str, ...]]
    embedders: Sequence[Layer]
    merge: Layer
    middleware: Layer
    takes_action: bool = False

    @staticmethod
    def of(
        fields: Sequence[SpaceField],
        embedders: Embedders,
        for_vectors: Callable[[], Layer],
        merge: Layer | None,
        middleware: Layer,
        layout: Layouts,
    ) -> Trunk:
        layouts = _by_name(layout, fields, [x for x in fields if x.is_image] or fields)
        if not all(isinstance(x, str) for x in layouts.values()):
            raise UsageError(f'layout is a string such as "H W C", or a dict of them: {layout!r}.')
        given = _by_name(embedders, fields, fields)
        layers, axes = [], []
        for field in fields:
            if field.name in given:
                layers.append(checked_layer(given[field.name]))
            elif field.is_image or {"H", "W"} <= set(layouts.get(field.name, "").split()):
                scheme = SMALL_SCHEME if is_small_image(field) else "medium"
                rescaler = 255.0 if field.dtype == "uint8" else 1.0
                layers.append(ImageEmbedder(scheme, input_rescaler=rescaler))
            else:
                layers.append(for_vectors())
            axes.append(_axes(field, layouts.get(field.name), layers[-1]))
        merge = Concat() if merge is None else checked_layer(merge)
        return Trunk(fields, axes, layers, merge, checked_layer(middleware))

    def with_action(self, size: int) -> Trunk:
        """The plan of a critic. Its last input is an action, which joins the merged features."""
        return replace(
            self,
            fields=[*self.fields, SpaceField(("(action)",), (size,), "float32")],
            axes=[*self.axes, ("C",)],
            takes_action=True,
        )

    @property
    def is_recurrent(self) -> bool:
        return _is_recurrent(self.middleware)

    def layers(self) -> Iterator[object]:
        """All of them, with those inside schemes and compositions."""
        pending: list[object] = [*self.embedders, self.merge, self.middleware]
        for layer in pending:
            yield layer
            if isinstance(layer, Schemed | Compose):
                pending += layer.scheme if isinstance(layer, Schemed) else layer.layers

    def normalizers(self) -> dict[int, str]:
        """The name of a `Normalize`, by the place of each field that can have one."""
        return {
            place: f"normalize_{place}"
            for place, (field, axes) in enumerate(zip(self.fields, self.axes))
            if not field.counts and not field.binary and "H" not in axes
        }

    def inputs(self) -> dict[str, Input]:
        time = {"T": None} if self.is_recurrent else {}
        return {
            field.name: _input({**time, **dict(zip(axes, field.shape))}, field.dtype)
            for field, axes in zip(self.fields, self.axes)
        }

    def model(
        self,
        heads: Layer | Mapping[str, Layer],
        *,
        shared: bool,
        seed: int,
        normalize: bool = False,
    ) -> Model:
        inputs = self.inputs()
        nodes = list(map(_encoded, self.fields, inputs.values()))
        for place, name in self.normalizers().items() if normalize else ():
            nodes[place] = Normalize(name=name)(nodes[place])
        if not isinstance(heads, Mapping):
            outputs = checked_layer(heads)(self._trunk(nodes))
        elif shared:
            features = self._trunk(nodes)
            outputs = {name: checked_layer(head)(features) for name, head in heads.items()}
        else:
            outputs = {
                name: self._tower(nodes, name, head, (seed + number) % 2**64)(*nodes)
                for number, (name, head) in enumerate(heads.items(), 1)
            }
        return Model(inputs, outputs, seed=seed)

    def _trunk(self, nodes: Sequence[Node]) -> Node:
        features = [embedder(node) for embedder, node in zip(self.embedders, nodes)]
        merged = self.merge(*features) if features[1:] else features[0]
        output: Node = self.middleware(Concat()(merged, nodes[-1]) if self.takes_action else merged)
        return output

    def _tower(self, nodes: Sequence[Node], name: str, head: Layer, seed: int) -> Model:
        """As a model of its own, it has weights of its own for the same layers."""
        inputs = [_input(x.type.sizes, x.type.dtype) for x in nodes]
        return Model(inputs, checked_layer(head)(self._trunk(inputs)), seed=seed, name=name)


class Heads:
    """The layers that a user has `given` in place of an agent's usual heads, by their names."""

    def __init__(self, given: Mapping[str, Layer] | None) -> None:
        if not isinstance(given, Mapping | None):
            raise UsageError(f"heads is a dict of layers by name, not {given!r}.")
        self._given, self._names = given or {}, dict[str, None]()

    def chosen(self, name: str, usual: Layer) -> Layer:
        self._names[name] = None
        return checked_layer(self._given.get(name, usual))

    def model(self, plan: Trunk, usual: Mapping[str, Layer], **options: Any) -> Model:
        """With one head it has one output, and else a dict."""
        heads = {name: self.chosen(name, head) for name, head in usual.items()}
        model = plan.model(heads if len(heads) > 1 else members(heads)[0], **options)
        for (name, head), output in zip(usual.items(), members(model.outputs)):
            self.check(name, head, output)
        return model

    def check(self, name: str, usual: Layer, output: Node) -> None:
        """A given head must give the axes that the usual one does."""
        if name not in self._given:
            return
        wanted, found = usual.output_type(Input(C=1)), output.type
        own, others = (set(x.axes) - {"N", "T"} for x in (wanted, found))
        if own != others or wanted.sizes.get("C") != found.sizes.get("C"):
            what = f"C={wanted.sizes['C']}" if own else "one value for each example, without C"
            raise ShapeError(
                f"The head {name!r} must give {what}, as {type(usual).__name__} does, but gives "
                f"{found}."
            )

    def check_names(self) -> None:
        for name in self._given:
            look_up("head", name, self._names)


def is_small_image(field: SpaceField) -> bool:
    """Whether the usual convolutions would not fit it, whichever axes are its height and width."""
    return len(field.shape) > 1 and sorted(field.shape)[-2] < LEAST_SIDE


def _input(sizes: Mapping[str, Any], dtype: str) -> Input:
    return Input(**{axis: size for axis, size in sizes.items() if axis != "N"}, dtype=dtype)


def _by_name(
    given: Any, fields: Sequence[SpaceField], all_of: Sequence[SpaceField]
) -> Mapping[str, Any]:
    if not isinstance(given, Mapping):
        return {} if given is None else {field.name: given for field in all_of}
    for name in given:
        look_up("observation", name, {field.name: field for field in fields})
    return given


def _is_recurrent(layer: object) -> bool:
    if isinstance(layer, LSTMMiddleware | Recurrent):
        return True
    if isinstance(layer, DenseMiddleware):
        return any(map(_is_recurrent, layer.scheme))
    if isinstance(layer, Model):
        return any("T" in x.type.axes for x in layer.inputs)
    return isinstance(layer, Compose) and any(map(_is_recurrent, layer.layers))


def _axes(field: SpaceField, layout: str | None, embedder: Layer) -> tuple[str, ...]:
    rank = len(field.shape)
    if layout is not None:
        if len(axes := tuple(layout.split())) != rank or {"N", "T"} & set(axes):
            raise ShapeError(
                f"The layout {layout!r} must name each axis of {field.name!r}, whose shape is "
                f"{field.shape}, and none of them N or T."
            )
        return axes
    is_image = field.is_image or (rank > 1 and isinstance(embedder, ImageEmbedder))
    if not is_image or isinstance(embedder, VectorEmbedder):
        return ("C",) if rank == 1 else tuple(f"C{axis}" for axis in range(rank))
    return ("H", "W") if rank == 2 else _only_layout(field, embedder)


def _only_layout(field: SpaceField, embedder: Layer) -> tuple[str, ...]:
    """Sizes do not tell where the channels are, unless the embedder fits one reading alone."""
    fitting, failures = list[tuple[str, ...]](), []
    for axes in (("C", "H", "W"), ("H", "W", "C")) if len(field.shape) == 3 else ():
        try:
            embedder.output_type(_input(dict(zip(axes, field.shape)), field.dtype))
            fitting.append(axes)
        except ShapeError as error:
            failures.append(error)
    if len(fitting) == 2 and getattr(embedder, "scheme", None) == SMALL_SCHEME:
        sizes = (dict(zip(axes, field.shape)) for axes in fitting)
        fitting = [tuple(x) for x in sizes if x["H"] == x["W"]]  # a small image is taken as square
    if len(fitting) == 1:
        return fitting[0]
    if len(failures) == 2:
        raise ShapeError(
            f"The image {field.name!r} of shape {field.shape} fits its embedder neither with "
            f"channels first nor with channels last. {failures[0]}"
        )
    raise UsageError(
        f"The channel order of the image {field.name!r} of shape {field.shape} is unclear. Pass "
        'layout="C H W" or layout="H W C", or for a stack of colour frames layout="S H W C".'
    )


def _encoded(field: SpaceField, node: Node) -> Node:
    """An image with all that is not space in C, or else a vector. Categories are one-hot."""
    axes = [axis for axis in node.type.axes if axis not in ("N", "T", "D", "H", "W")]
    if axes != ["C"] and (axes or not field.shape):
        node = Flatten(" ".join(axes))(node)
    if not field.counts:
        return node
    parts = [
        OneHot(count)(Rescale(1, -start)(Slice("C", place, place + 1)(node)))
        for place, (count, start) in enumerate(zip(field.counts, field.starts))
    ]
    encoded: Node = Concat()(*parts) if parts[1:] else parts[0]
    return encoded
