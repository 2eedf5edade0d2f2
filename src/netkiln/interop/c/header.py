"""The header, which is the same for C source and for an object file."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from netkiln.interop.c.interface import Argument, Interface
from netkiln.interop.c.labels import FIND, has_categories, input_labels
from netkiln.interop.c.selftest import self_test
from netkiln.interop.c.syntax import c_type, comment, string, strings
from netkiln.ir.dtypes import DTYPE_TABLE

MARK = "/* Written by netkiln."
ALIGNMENT = 8
"""Of the state: that of its widest number."""

_NEEDS = re.compile(
    r'^   "([\w .+-]+)": (\d+) bytes of RAM, (\d+) of constants; (.*)$', re.MULTILINE
)


class Built(NamedTuple):
    """The file behind a header."""

    data: bytes
    state_bytes: int
    constant_bytes: int
    kind: str


def member(dtype: str) -> str:
    """The member of the state that holds this dtype."""
    return "uint8" if dtype == "bool" else dtype


def files_behind(text: str) -> dict[str, Built]:
    """Those that a header lists, without their data."""
    return {name: Built(b"", int(a), int(b), kind) for name, a, b, kind in _NEEDS.findall(text)}


class Header:
    def __init__(self, interface: Interface, path: Path, prefix: str) -> None:
        self.interface, self.path, self.prefix, self.macro = interface, path, prefix, prefix.upper()
        self.state_bytes = f"size_t {prefix}_state_bytes(void)"
        self.reset = f"void {prefix}_reset({prefix}_state *state)"
        self.predict = f"int {prefix}_predict({self._parameters('const ')})"

    def text(self, files: Mapping[str, Built]) -> str:
        """The state has room for any of the `files`. The last is the one that is written now."""
        interface, prefix, macro = self.interface, self.prefix, self.macro
        needs = "".join(
            f'\n   "{name}": {ram} bytes of RAM, {constants} of constants; {kind}'
            for name, (_, ram, constants, kind) in files.items()
        )
        members = "".join(
            f"    {c_type(name)} {name}[{macro}_STATE_BYTES / {x.itemsize}];\n"
            for name, x in DTYPE_TABLE.items()
            if name == member(name)
        )
        failures = "".join(f"\n   {n}: {string(x)}" for n, x in enumerate(interface.failures, 1))
        arguments = ["\n".join(self._described(x)) for x in [*interface.inputs, *interface.outputs]]
        if any(has_categories(x.port) for x in interface.inputs):
            arguments.insert(0, FIND.format(prefix=prefix))
        return _TEXT.format(
            mark=MARK,
            model=string(interface.model.name or "model"),
            prefix=prefix,
            macro=macro,
            needs=needs,
            state_bytes=max(x.state_bytes for x in files.values()),
            constant_bytes=[*files.values()][-1].constant_bytes,
            arguments="\n\n".join(arguments),
            members=members,
            functions=self,
            unit="step of a stream" if interface.program.updates else "example",
            status=_FAILS + failures if failures else "It always gives 0.",
            parameters=self._parameters(""),
            self_test=self_test(interface, prefix),
        )

    def _parameters(self, qualifier: str) -> str:
        inputs = (f"{qualifier}{c_type(x.dtype)} *{x.identifier}" for x in self.interface.inputs)
        outputs = (f"{c_type(x.dtype)} *{x.identifier}" for x in self.interface.outputs)
        return ", ".join([f"{self.prefix}_state *state", *inputs, *outputs])

    def _described(self, x: Argument) -> Iterator[str]:
        macro = f"{self.macro}_{x.identifier.upper()}"
        shape = ", ".join(f"{string(axis)[1:-1]}={size}" for axis, size in x.sizes.items())
        name = "" if x.name == x.identifier else f" is {string(x.name)}"
        yield comment(f"{x.identifier}{name}: {x.dtype}({shape})")
        yield f"#define {macro}_SIZE {x.count}"
        if x.port:
            yield from input_labels(x.port, self.prefix, x.identifier)
        if x is self.interface.outputs[0] and (classes := self.interface.model.classes):
            yield f"#define {self.macro}_CLASS_COUNT {len(classes)}"
            yield strings(f"{self.macro}_CLASSES", classes)


_FAILS = """\
It gives 0, or else the number of the check that failed.
   What the state carries is then as it was, and the outputs hold nothing of use."""

_TEXT = """\
{mark} The model {model} runs with no heap and no library but libm:

       static {prefix}_state state;
       {prefix}_reset(&state);
       {prefix}_predict(&state, inputs..., outputs...);
{needs}
*/
#ifndef {macro}_NETKILN_H
#define {macro}_NETKILN_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

#define {macro}_STATE_BYTES {state_bytes}
#define {macro}_CONSTANT_BYTES {constant_bytes}

/* Arrays are row-major, and must not overlap. A bool is a byte. A macro with names
   initializes an array of strings. */

{arguments}

/* All the memory that a call writes, but for its outputs and its stack: the workspace, and what
   a stream carries. Each thread and each stream needs its own. A copy is a snapshot. */
typedef union {prefix}_state {{
{members}}} {prefix}_state;

/* The size that the state needs, for languages that cannot read this header. */
{functions.state_bytes};

/* Call it before the first prediction, and at the start of each sequence or episode. */
{functions.reset};

/* One {unit}. {status} */
{functions.predict};

/* The number of results that differ from recorded ones: 0 if this build is sound. It fills the
   inputs itself, and resets the state. Unless it is called, it takes no memory. */
static inline int {prefix}_self_test({parameters}) {{
{self_test}
}}

#ifdef __cplusplus
}}
#endif

#endif
"""
