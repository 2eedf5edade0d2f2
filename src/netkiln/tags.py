"""The names that classes and functions are saved under, and the way back from a name.

Nothing here imports: a name is looked up among what the program has already defined.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from netkiln.errors import FormatError

# A tag follows the namespace that users see, so classes may move among the files of a package.
_PREFIXES = {
    "layers": "",
    "graph": "",
    "training": "",
    "init": "init.",
    "losses": "losses.",
    "metrics": "metrics.",
    "optim": "optim.",
    "rl": "rl.",
}
_FUNCTION_NAMESPACES = ("ops", "losses", "metrics")
_SCRIPTS = {"__main__", "__mp_main__"}


def is_frozen_dataclass(cls: object) -> bool:
    parameters = getattr(cls, "__dataclass_params__", None) if isinstance(cls, type) else None
    return parameters is not None and bool(parameters.frozen)


def built_in_tag(cls: type) -> str | None:
    """Such as "Dense" or "optim.Adam", and None for a user's class."""
    library, package, *_ = *cls.__module__.split("."), ""
    if library != "netkiln" or package not in _PREFIXES:
        return None
    return _PREFIXES[package] + cls.__name__


def built_in_classes() -> dict[str, type]:
    """The library's values by tag."""
    modules = [x for name, x in sys.modules.copy().items() if name.startswith("netkiln.") and x]
    return {
        tag: cls
        for module in modules
        for cls in list(vars(module).values())
        if is_frozen_dataclass(cls) and cls.__dataclass_params__.eq and (tag := built_in_tag(cls))
    }


def built_in_functions() -> dict[str, Callable[..., Any]]:
    """The library's public functions on tensors, by tags such as "ops.tanh"."""
    return {
        f"{namespace}.{name}": function
        for namespace in _FUNCTION_NAMESPACES
        if (module := sys.modules.get(f"netkiln.{namespace}"))
        for name in module.__all__
        if callable(function := getattr(module, name)) and not isinstance(function, type)
    }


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


def _is_own(cls: Any) -> bool:
    return is_frozen_dataclass(cls) and cls.__module__.partition(".")[0] != "netkiln"


def _all_classes() -> Iterator[type]:
    """Classes of one base come in the order of their definition."""
    classes: list[type] = [object]
    seen = {id(object)}
    for cls in classes:
        yield cls
        children: list[type] = type.__subclasses__(cls)
        classes += (child for child in children if id(child) not in seen)
        seen.update(map(id, children))
