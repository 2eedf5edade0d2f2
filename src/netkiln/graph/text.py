"""Users' names and layers, as the summary and the drawing show them."""

from __future__ import annotations

from netkiln.module.layer import Layer

LONGEST_DESCRIPTION = 60


def printable(text: str) -> str:
    """One line with no control characters, which a terminal would obey and XML refuses."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def described(layer: Layer) -> str:
    """Its settings, cut short. The name is shown beside them."""
    name = f"name={layer.name!r})"
    text = repr(layer)
    if text.endswith(name):
        text = text.removesuffix(name).removesuffix(", ") + ")"
    if len(text) > LONGEST_DESCRIPTION:
        text = text[: LONGEST_DESCRIPTION - 4] + "...)"
    return printable(text)
