"""The names that classes and functions are saved under, and the way back from a name.

No name makes anything be imported: it is looked up in the library's own namespaces, or among what
the program has already defined.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from netkiln.errors import FormatError

_PRIVATE_HOMES = {
    "bigdl.": "interop.bigdl.layers",
    "cut.": "graph.halves",
    "dl4j.": "interop.dl4j.saved",
    "onnx.": "interop.onnx.layer",
    "rl.": "rl.layers",
}
_NAMESPACES = ("", "init.", "losses.", "metrics.", "ops.", "optim.", *_PRIVATE_HOMES)
_ENVIRONMENTS = "rl.envs."
"""A namespace that is imported only if a file names it, so that no model waits for it."""
_FUNCTION_NAMESPACES = ("losses.", "metrics.", "ops.")
_SCRIPTS = {"__main__", "__mp_main__"}


def is_frozen_dataclass(cls: object) -> bool:
    parameters = getattr(cls, "__dataclass_params__", None) if isinstance(cls, type) else None
    return parameters is not None and bool(parameters.frozen)


def is_built_in(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "netkiln"


def built_in_classes(wanted: str = "") -> dict[str, type]:
    """Layers, and the values of the namespaces, by public names such as "Dense" or "optim.Adam".

    Callbacks are left out on purpose: a file must not bring one that writes to a path.
    Environments are among them once they are imported, or if the `wanted` name is of one.
    """
    has_environments = wanted.startswith(_ENVIRONMENTS) or _has_environments()
    namespaces = (*_NAMESPACES, _ENVIRONMENTS) if has_environments else _NAMESPACES
    values = ((tag, x) for tag, x in _public(namespaces) if is_frozen_dataclass(x))
    return {tag: cls for tag, cls in values if "." in tag or hasattr(cls, "forward")}


def _has_environments() -> bool:
    return "netkiln.rl.envs" in sys.modules


def built_in_functions() -> dict[str, Callable[..., Any]]:
    """The library's functions on tensors, by public names such as "ops.tanh"."""
    public = _public(_FUNCTION_NAMESPACES)
    return {tag: x for tag, x in public if callable(x) and not isinstance(x, type)}


def _public(namespaces: Iterable[str]) -> Iterator[tuple[str, Any]]:
    for prefix in namespaces:
        home = f"netkiln.{_PRIVATE_HOMES.get(prefix, prefix)}".rstrip(".")
        names = vars(importlib.import_module(home))
        yield from ((prefix + name, names.get(name)) for name in names.get("__all__", ()))


def own_class(name: str, module: str) -> type:
    """The latest definition of a user's frozen dataclass.

    A script is `__main__` only while it is the one that runs, so a class may move into or out of
    that module. It never stands in for a namesake between two other modules.
    """
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # a module's __getattr__ might import
    if _is_own(found):
        return found  # type: ignore[no-any-return]
    namesakes = {x.__module__: x for x in _all_classes() if x.__qualname__ == name and _is_own(x)}
    if module in namesakes:
        return namesakes[module]
    moved = [cls for home, cls in namesakes.items() if _SCRIPTS & {home, module}]
    if len(moved) == 1:
        return moved[0]
    others = f" There is one of that name in {' and in '.join(namesakes)}." if namesakes else ""
    raise FormatError(
        f"It needs the class {name} of the module {module}, but no such frozen dataclass is "
        f"defined.{others} Import or define it first: loading never imports anything."
    )


def may_stand_in(cls: type, owner: type | None, field: str) -> bool:
    """Whether a file may build a user's class for a field of another class, or with None alone.

    Layers, plugins, metrics and environments may stand anywhere, and so may what is called as an
    activation, an initializer or a loss is. Any other class must be named by the field's
    annotation.
    """
    if not _extensible(_has_environments()).isdisjoint(cls.__mro__) or _is_formula(cls):
        return True
    names = {base.__name__ for base in cls.__mro__[:-1]}
    return owner is not None and not names.isdisjoint(_declared(owner, field))


@functools.cache
def _extensible(has_environments: bool) -> set[type]:
    """The library's classes that files hold, and their bases, wherever those are defined."""
    return {x for cls in built_in_classes().values() for x in cls.__mro__ if is_built_in(x)}


def _is_formula(cls: type) -> bool:
    call = inspect.getattr_static(cls, "__call__", None)
    if not inspect.isfunction(call):
        return False
    _, *given = inspect.signature(call).parameters.values()
    needed = [x for x in given if x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD]
    return len(needed) in (1, 2)


def _declared(owner: type, field: str) -> set[str]:
    """The words of an annotation, and of the aliases in it. As text, it is never evaluated."""
    home = next((x for x in owner.__mro__ if field in inspect.get_annotations(x)), None)
    if home is None or is_built_in(home):
        return set()
    words = re.findall(r"\w+", str(inspect.get_annotations(home)[field]))
    known = getattr(sys.modules.get(home.__module__), "__dict__", {})
    meanings = (getattr(known[x], "__value__", known[x]) for x in words if x in known)
    return {*words, *re.findall(r"\w+", " ".join(map(str, meanings)))}


def _is_own(cls: Any) -> bool:
    return is_frozen_dataclass(cls) and not is_built_in(cls)


def _all_classes() -> Iterator[type]:
    """Classes of one base come in the order of their definition."""
    classes: list[type] = [object]
    seen = {id(object)}
    for cls in classes:
        yield cls
        children: list[type] = type.__subclasses__(cls)
        classes += (child for child in children if id(child) not in seen)
        seen.update(map(id, children))
