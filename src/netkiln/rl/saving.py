"""An agent's class, settings and spaces as the plain values that `nk.save` takes, and back."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from netkiln.errors import FormatError, UsageError
from netkiln.module.composite import Compose
from netkiln.module.layer import Layer
from netkiln.rl.spaces import SpaceField, Spaces

LAYER = "$layer"


class KnownSpaces(NamedTuple):
    """Stands for the environment of a loaded agent, which acts without opening any."""

    spaces: Spaces
    source: Any


def recipe_of(agent: Any, spaces: Spaces) -> dict[str, Any]:
    """What `built` needs. One text holds all layers, so that those that are shared stay so."""
    kind, layers = type(agent), list[Layer]()
    settings = {x.name: getattr(agent, x.name) for x in dataclasses.fields(agent)[1:] if x.init}
    _check_constructor(kind, settings)

    def packed(value: Any) -> Any:
        if isinstance(value, Layer):
            layers.append(Compose(value))  # apart, as two may have one name
            return {LAYER: len(layers) - 1}
        return {key: packed(x) for key, x in value.items()} if isinstance(value, Mapping) else value

    return {
        "kind": kind.__qualname__,
        "module": _home(kind),
        "env": agent.env if isinstance(agent.env, str) else None,
        "settings": packed(settings),
        "layers": Compose(*layers).to_json(),
        "spaces": (tuple(map(tuple, spaces.fields)), spaces.action),
    }


def built(recipe: Mapping[str, Any], base: type, env: Any) -> Any:
    """A new agent, of a class that is derived from `base` and already defined."""
    layers: Any = Compose.from_json(recipe["layers"]).layers

    def unpacked(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        if LAYER in value:
            return layers[value[LAYER]].layers[0]
        return {key: unpacked(x) for key, x in value.items()}

    # Gymnasium imports the module that an id names before a colon, and loading never imports.
    if env is None and isinstance(recipe["env"], str) and ":" not in recipe["env"]:
        env = recipe["env"]
    fields, action = recipe["spaces"]
    known = KnownSpaces(Spaces(tuple(SpaceField(*field) for field in fields), action), env)
    return _kind(recipe["kind"], recipe["module"], base)(known, **unpacked(recipe["settings"]))


def _home(kind: type) -> str | None:
    """None for the library's own agents, whose modules may move."""
    return None if kind.__module__.startswith("netkiln.") else kind.__module__


def _kind(name: str, module: str | None, base: type) -> type:
    """The latest definition. A class may have moved into or out of the running script."""
    kinds = [base]
    for kind in kinds:
        kinds += kind.__subclasses__()
    namesakes = {_home(x): x for x in kinds if x.__qualname__ == name}
    if module in namesakes:
        return namesakes[module]
    moved = [x for home, x in namesakes.items() if home and "__main__" in (home, module)]
    if len(moved) != 1:
        raise FormatError(
            f"It needs the agent {name} of the module {module or 'netkiln'}, which is not defined. "
            "Import or define it first: loading never imports anything."
        )
    return moved[0]


def _check_constructor(kind: type, settings: Mapping[str, Any]) -> None:
    _, *parameters = inspect.signature(kind).parameters.values()
    named = {x.name for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
    takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters)
    if not named <= settings.keys() or (not takes_any and named != settings.keys()):
        raise UsageError(
            f"Cannot save {kind.__name__}: it could not be made again, as its __init__ does not "
            "take just its settings. Declare yours as fields of a @dataclass(kw_only=True)."
        )
