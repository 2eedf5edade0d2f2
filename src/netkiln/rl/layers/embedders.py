"""Embedders: the layers that turn one observation into features."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from netkiln import ops
from netkiln.errors import ShapeError, UsageError
from netkiln.layers.common import as_float
from netkiln.module.layer import Scope
from netkiln.rl.layers.schemes import Schemed, Stage
from netkiln.support.arguments import real_number
from netkiln.tensor.core import Tensor


@dataclass(frozen=True)
class InputEmbedder(Schemed):
    """clip(x / input_rescaler - input_offset), then the layers of `scheme`, then flattening.

    Args:
        input_rescaler, input_offset: What the input is divided by, and what is then taken off.
        input_clipping, flatten: (low, high) or None, and whether the result is flattened.
    """

    scheme: str | Sequence[Stage] = "empty"
    _: KW_ONLY
    input_rescaler: float = 1.0
    input_offset: float = 0.0
    input_clipping: tuple[float, float] | None = None
    flatten: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        kind, bounds = type(self).__name__, self.input_clipping
        real_number(f"input_offset of {kind}", self.input_offset)
        if not real_number(f"input_rescaler of {kind}", self.input_rescaler):
            raise UsageError(f"input_rescaler of {kind} divides the input, so it cannot be 0.")
        if bounds is not None:
            if not isinstance(bounds, tuple) or len(bounds) != 2:
                raise UsageError(f"input_clipping of {kind} is (low, high), but is {bounds!r}.")
            low = real_number(f"The low input_clipping of {kind}", bounds[0])
            real_number(f"The high input_clipping of {kind}", bounds[1], low)

    def embed(self, scope: Scope, x: Tensor) -> Tensor:
        """The features of the rescaled input x, by weights of the scope. It may be overridden."""
        return self._stack(scope, x)

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        x = as_float(scope, x)
        x = x / self.input_rescaler if self.input_rescaler != 1 else x
        x = x - self.input_offset if self.input_offset else x
        x = ops.clip(x, *self.input_clipping) if self.input_clipping else x
        x = self.embed(scope, x)
        return _flattened(x) if self.flatten else x


@dataclass(frozen=True)
class ImageEmbedder(InputEmbedder):
    """Convolutions on (H, W), (C, H, W) or (H, W, C), after a division by 255.

    As (filters, window, stride), "medium" is (32, 8, 4), (64, 4, 2), (64, 3, 1), "shallow" is
    (32, 3, 1), "deep" has eight layers and "empty" none. The rest is as in `InputEmbedder`.
    """

    schemes: ClassVar[Mapping[str, tuple[Stage, ...]]] = {
        "empty": (),
        "shallow": ((32, 3, 1),),
        "medium": ((32, 8, 4), (64, 4, 2), (64, 3, 1)),
        "deep": (
            *((32, 5, 2), (32, 3, 1), (64, 3, 2), (64, 3, 1)),
            *((128, 3, 2), (128, 3, 1), (256, 3, 2), (256, 3, 1)),
        ),
    }

    scheme: str | Sequence[Stage] = "medium"
    _: KW_ONLY
    input_rescaler: float = 255.0

    def embed(self, scope: Scope, x: Tensor) -> Tensor:
        if not {"H", "W"} <= set(x.axes):
            raise ShapeError(
                f"An image has the axes H and W, but the input is {x}. Declare them, as in "
                "nk.Input(C=4, H=84, W=84), or use a VectorEmbedder."
            )
        least = self._least_side()
        if any(isinstance(size := x.extents[axis], int) and size < least for axis in "HW"):
            raise ShapeError(
                f"The scheme {self.scheme!r} needs an image of at least {least} by {least}, but "
                f"the input is {x}. Enlarge the image, or choose smaller convolutions, such as "
                'ImageEmbedder("shallow") or ImageEmbedder([(16, 3, 1)]).'
            )
        return super().embed(scope, x)

    def _least_side(self) -> int:
        """For the convolutions at the start of the scheme. Other layers check for themselves."""
        side = 1
        for stage in reversed(self._stages()):
            is_square = isinstance(stage, tuple) and all(isinstance(x, int) for x in stage)
            side = (side - 1) * stage[2] + stage[1] if isinstance(stage, tuple) and is_square else 1
        return side


@dataclass(frozen=True)
class VectorEmbedder(InputEmbedder):
    """Dense layers on the flattened input.

    "medium" is one of 256 units, "shallow" one of 128, "deep" three of 128 and "empty" none. The
    rest is as in `InputEmbedder`.
    """

    schemes: ClassVar[Mapping[str, tuple[Stage, ...]]] = {
        "empty": (),
        "shallow": (128,),
        "medium": (256,),
        "deep": (128, 128, 128),
    }

    scheme: str | Sequence[Stage] = "medium"

    def embed(self, scope: Scope, x: Tensor) -> Tensor:
        return super().embed(scope, _flattened(x))


def _flattened(x: Tensor) -> Tensor:
    return x.merge(C=[axis for axis in x.axes if axis not in ("N", "T")])
