"""Middleware: the layers between the merged features and the heads."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from netkiln.layers.recurrent import LSTM
from netkiln.module.layer import Scope
from netkiln.rl.layers.schemes import Schemed, Stage
from netkiln.support.arguments import Count
from netkiln.tensor.core import Tensor


@dataclass(frozen=True)
class DenseMiddleware(Schemed):
    """Dense layers: a list of units and layers, such as [64, 64], or the name of a scheme.

    "medium" is one of 512 units, "shallow" one of 64, "deep" three of 128 and "empty" none.
    """

    schemes: ClassVar[Mapping[str, tuple[Stage, ...]]] = {
        "empty": (),
        "shallow": (64,),
        "medium": (512,),
        "deep": (128, 128, 128),
    }

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        return self._stack(scope, x)


@dataclass(frozen=True)
class LSTMMiddleware(DenseMiddleware):
    """The layers of a `DenseMiddleware`, then an LSTM of `units` cells along T."""

    _: KW_ONLY
    units: Count = 256

    def forward(self, scope: Scope, x: Tensor) -> Tensor:
        y: Tensor = scope.layer("memory", LSTM(self.units, forget_bias=1.0))(self._stack(scope, x))
        return y
