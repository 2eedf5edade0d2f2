"""How users translate Java classes of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from netkiln.errors import UsageError
from netkiln.interop.dl4j import configs
from netkiln.interop.dl4j.configs import Config, Role
from netkiln.ir.graph import Array
from netkiln.module.layer import Layer

Builder = TypeVar("Builder", bound=Callable[["Source"], Layer])


class Source:
    """A layer of a DL4J file: `source["nin"]` reads its JSON, and `kind` is its class's name."""

    def __init__(self, config: Config) -> None:
        self._config, self.kind = config, config.kind

    def __getitem__(self, key: str) -> Any:
        return self._config[key]

    def get(self, key: str, default: Any = None) -> Any:
        """A setting, or the default if it is absent, null or "NaN"."""
        return self._config.get(key, default)

    def activation(self, key: str = "activationFn") -> Layer | None:
        """The activation under a key, as a layer. The identity is None."""
        return self._config.activation(key)

    def parameter(
        self,
        name: str | None,
        shape: Sequence[int],
        order: Literal["C", "F"] = "C",
        *,
        role: Role = "weight",
        convert: Callable[[Array], Array] | None = None,
    ) -> None:
        """Claim the next run of the file's parameters for the layer's weight of this name.

        It has `shape` and `order` in the file, and `convert` may rearrange it. The `role` picks the
        penalty and the updater. A run without a name is skipped.
        """
        self._config.parameter(name, shape, order, role=role, convert=convert)


def register(java_class: str) -> Callable[[Builder], Builder]:
    """Decorate a function from a `Source` to the layer that stands for a Java class of your own.

    The class is a layer, an activation, a preprocessor or a vertex, by its full or simple name.
    """
    if not isinstance(java_class, str):
        raise UsageError('register takes the name of a Java class: @register("com.acme.MyLayer").')

    def keep(builder: Builder) -> Builder:
        configs.CUSTOM[java_class] = lambda config: builder(Source(config))
        return builder

    return keep
