"""Values nested in tuples, lists and dicts, in which None stands for nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any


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
