"""An agent's class, settings and task as the plain values that `nk.save` takes, and back."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from netkiln.checkpoint.loops import restore
from netkiln.checkpoint.models import decoded
from netkiln.errors import Error, FormatError, UsageError
from netkiln.graph.model import Model
from netkiln.module.composite import Compose
from netkiln.module.layer import Layer
from netkiln.optim import Updater
from netkiln.rl.envs.base import Environment
from netkiln.rl.migration import migrated
from netkiln.rl.spaces import SpaceField, Spaces
from netkiln.serialization import Encoder, dumps, loads
from netkiln.support.arguments import look_up
from netkiln.support.disk import PathLike
from netkiln.support.trees import members
from netkiln.tensor.variables import Variable

LAYER = "$layer"
_RENEWED = {"optimizer": ["optimizer."], "seed": ["generator", "step."]}
"""The saved objects that start anew if a setting is replaced."""


class KnownSpaces(NamedTuple):
    """Stands for the environment of a loaded agent, which acts without opening any."""

    spaces: Spaces
    source: Any


class SavedTask(NamedTuple):
    """An id or environments on tensors, or else just the name of what made them."""

    env: Any = None
    kwargs: Any = None
    maker: str | None = None

    def is_of(self, source: Any) -> bool:
        return bool(self.maker == _name_of(source) if self.maker else self.env == source)

    def settings_for(self, source: Any) -> dict[str, Any]:
        """A Gymnasium environment that is made already brings its own number."""
        is_made = hasattr(source, "unwrapped") and not callable(source)
        kwargs = self.kwargs if self.is_of(source) else None
        return {"env_kwargs": kwargs, **({"envs": None} if is_made else {})}


def recipe_of(agent: Any, spaces: Spaces) -> dict[str, Any]:
    """What `restored` needs. One text holds all layers, so that those that are shared stay so."""
    kind, layers = type(agent), list[Layer]()
    settings = {x.name: getattr(agent, x.name) for x in dataclasses.fields(agent)[1:] if x.init}
    _check_constructor(kind, settings)
    task = _task_text(agent.env, settings.pop("env_kwargs"))

    def packed(value: Any) -> Any:
        if isinstance(value, Layer):
            layers.append(Compose(value))  # apart, as two may have one name
            return {LAYER: len(layers) - 1}
        return {key: packed(x) for key, x in value.items()} if isinstance(value, Mapping) else value

    return {
        "kind": kind.__qualname__,
        "module": _home(kind),
        "task": task,
        "settings": packed(settings),
        "layers": Compose(*layers).to_json(),
        "spaces": (tuple(map(tuple, spaces.fields)), spaces.action),
    }


def parts_in(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """The models, weights and updaters in an attribute, through any lists, tuples and dicts."""
    if isinstance(value, Model | Variable | Updater):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from parts_in(part, f"{path}.{key}")


def restored(path: PathLike, base: type, env: Any, overrides: Mapping[str, Any]) -> Any:
    """The agent of a file, of a class that is derived from `base` and already defined."""
    values = restore({}, path)
    with _loading(path):
        if "agent" not in values:
            raise FormatError("It holds the state of a loop, but no agent. Use nk.restore.")
        values = migrated(values)
        recipe = values["agent"]
        kind, saved = _kind(recipe["kind"], recipe["module"], base), _settings(recipe)
        fields, action = recipe["spaces"]
        spaces = Spaces(tuple(SpaceField(*field) for field in fields), action)
        task = _task(recipe["task"])
    source = task.env if env is None else env
    settings = _replaced(kind, saved | task.settings_for(source), overrides)
    with contextlib.nullcontext() if overrides else _loading(path):
        agent = kind(KnownSpaces(spaces, source), **settings)
    objects = agent._objects()  # noqa: SLF001
    renewed = [part for name, parts in _RENEWED.items() if name in overrides for part in parts]
    renewed += values.get("lacks", [])
    restore({name: x for name, x in objects.items() if not name.startswith((*renewed,))}, path)
    with _loading(path):
        if task.env is not None and not task.is_of(source):
            values = {name: x for name, x in values.items() if not name.startswith("running.loop.")}
        for name in {"replay.discount", "running.rollout.discount"} & values.keys():
            values[name] = values[name] * np.float32(agent.gamma / (saved["gamma"] or 1))
        agent._resume(values)  # noqa: SLF001
    if env is not None and (pool := agent._task).has_source:  # noqa: SLF001
        pool.training()  # so that other spaces are refused now
    return agent


def _replaced(kind: type, saved: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    for name in overrides:
        look_up("setting", name, {x.name: x for x in dataclasses.fields(kind)[1:]})
    own_rate = {"rate": None} if "optimizer" in overrides else {}
    return {**saved, **own_rate, **overrides}


@contextlib.contextmanager
def _loading(path: PathLike) -> Iterator[None]:
    try:
        yield
    except (Error, LookupError, TypeError, ValueError, AttributeError) as error:
        cause = error if isinstance(error, Error) else f"Its parts do not fit together: {error!r}"
        raise FormatError(f"Cannot load {str(path)!r}. {cause}") from error


def _settings(recipe: Mapping[str, Any]) -> dict[str, Any]:
    layers: Any = Compose.from_json(recipe["layers"]).layers

    def unpacked(value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        if LAYER in value:
            return layers[value[LAYER]].layers[0]
        return {key: unpacked(x) for key, x in value.items()}

    return dict(unpacked(recipe["settings"]))


def _task_text(env: Any, kwargs: Any) -> str:
    """A text of its own, so that an agent opens even if its environment's class is gone."""
    is_plain = all(isinstance(x, str | Environment) for x in members(env))
    try:
        return dumps(Encoder().encode([env if is_plain else None, kwargs, _name_of(env)]))
    except UsageError:
        return dumps([])


def _task(text: str) -> SavedTask:
    """Gymnasium imports the module that an id names before a colon, and loading never imports."""
    try:
        task = SavedTask(*decoded(loads(text), "Its environment"))
    except FormatError:
        return SavedTask()
    is_importing = isinstance(task.env, str) and ":" in task.env
    return task._replace(env=None) if is_importing else task


def _name_of(env: Any) -> str | None:
    return env if isinstance(env, str) else getattr(env, "__qualname__", None)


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
