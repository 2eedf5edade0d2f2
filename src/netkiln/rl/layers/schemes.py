"""What embedders and middleware have in common: a stack of layers that a scheme describes."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, TypeAlias

from netkiln.errors import UsageError
from netkiln.init import Init, resolve
from netkiln.layers.activations import NAMED, Activation, check_activation
from netkiln.layers.convolution import Conv
from netkiln.layers.dense import Dense, Dropout
from netkiln.layers.normalization import BatchNorm, LayerNorm
from netkiln.layers.values import Lambda
from netkiln.module.composite import Compose
from netkiln.module.layer import Layer, Scope, checked_layer
from netkiln.support.arguments import look_up, real_number
from netkiln.tensor.core import Tensor

Stage: TypeAlias = int | tuple[int, int, int] | Layer
"""A dense layer's units, a convolution's (filters, window, stride), or a layer as it is."""


@dataclass(frozen=True)
class Schemed(Layer):
    """A stack of layers that a scheme describes.

    Args:
        scheme: A name, or a list of units, (filters, window, stride) and layers of your own.
        batch_norm, layer_norm, activation, dropout: What follows each stage given as numbers.
        init, bias_init: The first values of its kernel and of its bias.
    """

    schemes: ClassVar[Mapping[str, tuple[Stage, ...]]] = {"empty": ()}

    scheme: str | Sequence[Stage] = "medium"
    _: KW_ONLY
    activation: Activation = "relu"
    batch_norm: bool = False
    layer_norm: bool = False
    dropout: float = 0.0
    init: Init = "glorot_uniform"
    bias_init: Init = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_activation(self.activation)
        resolve(self.init)
        resolve(self.bias_init)
        real_number(f"dropout of {type(self).__name__}", self.dropout, 0, below=1)
        self._layers()

    def _stages(self) -> Sequence[Stage]:
        kind = type(self).__name__
        if isinstance(self.scheme, str):
            return look_up(f"scheme of {kind}", self.scheme, self.schemes)
        if not isinstance(self.scheme, tuple):
            raise UsageError(
                f"The scheme of {kind} is a name, or a list of units, (filters, window, stride) "
                f"and layers, such as [64, 64], but is {self.scheme!r}."
            )
        return self.scheme

    def _layers(self) -> list[Layer]:
        has_norm = self.batch_norm or self.layer_norm

        def own() -> dict[str, Any]:
            """A copy of an activation that has weights, such as PReLU, gets weights of its own."""
            activation = None if has_norm else copy.copy(self.activation)
            return {"activation": activation, "init": self.init, "bias_init": self.bias_init}

        layers: list[Layer] = []
        for stage in self._stages():
            if isinstance(stage, int):
                layers.append(Dense(stage, **own()))
            elif isinstance(stage, tuple) and len(stage) == 3:
                filters, window, stride = stage
                layers.append(Conv(filters, window, stride=stride, **own()))
            else:
                layers.append(checked_layer(stage))
                continue
            layers += [BatchNorm()] if self.batch_norm else []
            layers += [LayerNorm()] if self.layer_norm else []
            layers += _as_layers(self.activation) if has_norm else []
            layers += [Dropout(self.dropout)] if self.dropout else []
        return layers

    def _stack(self, scope: Scope, x: Tensor) -> Tensor:
        y: Tensor = Compose(*self._layers()).forward(scope, x)
        return y


def _as_layers(activation: Activation) -> list[Layer]:
    found = NAMED[activation] if isinstance(activation, str) else activation
    return (
        [] if found is None else [copy.copy(found) if isinstance(found, Layer) else Lambda(found)]
    )
