"""Values held in tuples, lists and dicts.

`members` looks one level deep, as the inputs and outputs of layers go. `leaves` looks through any
nesting, in which None stands for nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any


def members(values: Any) -> list[Any]:
    """One value by itself, or those of a tuple, a list or a dict."""
    if isinstance(values, Mapping):
        return list(values.values())
    return list(values) if isinstance(values, list | tuple) else [values]


def arranged(original: Any, parts: Sequence[Any]) -> Any:
    """The inverse of `members`."""
    if isinstance(original, Mapping):
        return dict(zip(original, parts))
    if isinstance(original, list | tuple):
        return list(parts) if isinstance(original, list) else tuple(parts)
    return parts[0]


def map_members(function: Callable[[Any], Any], values: Any) -> Any:
    return arranged(values, [function(x) for x in members(values)])


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, Mapping):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        return [leaf for part in tree for leaf in leaves(part)]
    return [] if tree is None else [tree]


def like(tree: Any, new_leaves: Iterable[Any]) -> Any:
    """The tree with other leaves."""
    return _like(tree, iter(new_leaves))


def _like(tree: Any, new_leaves: Iterator[Any]) -> Any:
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))([_like(part, new_leaves) for part in tree])
    if isinstance(tree, Mapping):
        return {key: _like(part, new_leaves) for key, part in tree.items()}
    return None if tree is None else next(new_leaves)


def outline(tree: Any) -> Any:
    """Equal for trees whose leaves pair up in order."""
    if isinstance(tree, Mapping):
        return [(key, outline(part)) for key, part in tree.items()]
    return tuple(map(outline, tree)) if isinstance(tree, list | tuple) else tree is None
