"""Columns, categories and classes in the header: as macros and inline functions.

So they are the same for source and object, and take no memory unless a program uses them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from netkiln.data.mixed import MixedReader
from netkiln.data.ports import InputPort
from netkiln.data.tables import Reader
from netkiln.interop.c.syntax import array, comment, encoded, indented, string, strings

_MEANINGS = {
    "number": "a number, or NAN",
    "date": "seconds since 1970, or NAN",
    "zoned date": "seconds since 1970 in UTC, or NAN",
    "duration": "seconds, or NAN",
    "category": "an id",
    "unused": "unused",
}

FIND = """\
/* A binary search. `order` has the places of the names, sorted by their bytes. */
static inline long {prefix}_find(
    const char *text, const char *const *names, const int32_t *order, long count) {{
    for (long low = 0; low < count;) {{
        const long middle = (low + count) / 2;
        const char *a = text, *b = names[order[middle]];
        while (*a && *a == *b) a++, b++;
        if (*a == *b) return order[middle];
        if ((unsigned char)*a < (unsigned char)*b) count = middle; else low = middle + 1;
    }}
    return -1;
}}"""


def has_categories(port: InputPort | None) -> bool:
    return bool(port and port.reader and port.reader.all_categories)


def input_labels(port: InputPort, prefix: str, identifier: str) -> Iterator[str]:
    name, reader = f"{prefix}_{identifier}", port.reader
    if port.columns:
        yield strings(f"{name.upper()}_COLUMNS", port.columns)
    if isinstance(reader, MixedReader):
        yield from _mixed(reader, prefix, name)
    elif reader and reader.categories:
        yield from _categories(reader, prefix, name)


def _categories(reader: Reader, prefix: str, name: str) -> Iterator[str]:
    macro, ids = f"{name.upper()}_CATEGORIES", {x: n for n, x in enumerate(reader.categories)}
    missing, unknown = (-1 if x is None else ids[x] for x in (reader.missing, reader.unknown))
    yield strings(macro, reader.categories)
    yield comment(f"The id of a category in UTF-8: {unknown} if unknown, and {missing} for NULL.")
    lines = [
        *_tables(macro, reader.categories),
        f"if (!text) return {missing};",
        f"const long id = {prefix}_find(text, names, order, {len(ids)});",
        f"return id < 0 ? {unknown} : id;",
    ]
    yield f"static inline long {name}_id(const char *text) {{\n{indented(lines)}\n}}"


def _mixed(reader: MixedReader, prefix: str, name: str) -> Iterator[str]:
    lines = []
    for place, (column, kind) in enumerate(reader.kinds.items()):
        yield comment(f"{place} is {string(column)}: {_MEANINGS[kind]}")
        if column in reader.vocabularies:
            macro, texts = f"{name.upper()}_CATEGORIES_{place}", reader.vocabularies[column].ids
            yield strings(macro, texts)
            found = f'return 1 + {prefix}_find(text ? text : "", names, order, {len(texts)});'
            lines += [
                f"if (column == {place}) {{",
                indented([*_tables(macro, [*texts]), found]),
                "}",
            ]
    if lines:
        yield comment(
            "The id of a category in UTF-8, which is 1 for the first and 0 if unknown. NULL is a "
            "missing value. It is -1 for a column without categories."
        )
        body = indented([*lines, "return -1;"])
        yield f"static inline long {name}_id(long column, const char *text) {{\n{body}\n}}"


def _tables(macro: str, texts: Sequence[Any]) -> list[str]:
    order = sorted(range(len(texts)), key=lambda n: encoded(texts[n]))
    return [
        f"static const char *const names[] = {macro};",
        array("order", np.array(order), "int32"),
    ]
