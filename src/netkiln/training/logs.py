"""Logs of named numbers by step, as CSV and as TensorBoard's event files."""

from __future__ import annotations

import csv
import functools
import io
import os
import struct
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from netkiln.support.disk import append_whole, make_folder, write_whole

Row: TypeAlias = tuple[int, str, float]
"""A step, a name and a value."""

COLUMNS = ("step", "name", "value")
_CASTAGNOLI, _CRC_OFFSET, _WORD = 0x82F63B78, 0xA282EAD8, 0xFFFFFFFF


@dataclass
class Cursor:
    """How much of an agent's curve a log holds, and in which file of what size."""

    counts: dict[str | None, int] = field(default_factory=dict)
    file: tuple[Path, int] | None = None

    def advance(self, curve: Any) -> list[Row]:
        """The rows that are new, by step. An episode is a "return" and a "length"."""
        rows, start = list[Row](), self.counts.get(None, 0)
        for step, score, length in zip(
            curve.steps[start:], curve.returns[start:], curve.lengths[start:]
        ):
            rows += (step, "return", score), (step, "length", length)
        self.counts[None] = len(curve.steps)
        for name, signal in curve.signals.items():
            start, self.counts[name] = self.counts.get(name, 0), len(signal.steps)
            rows += ((x, name, y) for x, y in zip(signal.steps[start:], signal.values[start:]))
        return sorted(rows, key=lambda row: row[0])

    def can_append(self) -> bool:
        """Whether the file is still as it was left."""
        with suppress(OSError):
            return self.file is not None and self.file[0].stat().st_size == self.file[1]
        return False


# They are kept by agent, so that callbacks have no state and a loaded agent starts its logs over.
_cursors = weakref.WeakKeyDictionary[Any, dict[object, Cursor]]()


def update_csv(agent: Any, path: Path) -> None:
    """Make the file hold the agent's curve."""
    cursor = _take(agent, path.absolute())
    if cursor.can_append():
        size = append_whole(path, csv_lines(cursor.advance(agent.curve)))
    else:
        cursor = Cursor()
        data = csv_lines([COLUMNS, *cursor.advance(agent.curve)])
        make_folder(path.parent)
        write_whole(path, data)
        size = len(data)
    _cursors[agent][path.absolute()] = Cursor(cursor.counts, (path, size))


def update_events(agent: Any, folder: Path) -> None:
    """Make one event file in the folder hold the agent's curve."""
    cursor = _take(agent, folder.absolute())
    if cursor.file and cursor.can_append():
        path = cursor.file[0]
        size = append_whole(path, _events(cursor.advance(agent.curve)))
    else:
        # A new name, as a running TensorBoard would go on reading the file that was replaced.
        cursor, suffix = Cursor(), f"netkiln-seed-{agent.seed}"
        data = _first_events(restart=True) + _events(cursor.advance(agent.curve))
        path, size = _event_path(folder, suffix), len(data)
        write_whole(path, data)
        for earlier in set(folder.glob(f"events.out.tfevents.*.{suffix}")) - {path}:
            with suppress(OSError):
                earlier.unlink()
    _cursors[agent][folder.absolute()] = Cursor(cursor.counts, (path, size))


def update_writer(agent: Any, writer: Any) -> None:
    """Give a `SummaryWriter` what it has not had of the agent's curve."""
    cursor = _take(agent, writer)
    for step, name, value in cursor.advance(agent.curve):
        writer.add_scalar(name, value, step)
    writer.flush()
    _cursors[agent][writer] = cursor


def _take(agent: Any, log: object) -> Cursor:
    """It is put back after the writing, so a failure has the next call start over."""
    return _cursors.setdefault(agent, {}).pop(log, Cursor())


def csv_lines(rows: Iterable[Iterable[object]]) -> bytes:
    """A text that a spreadsheet would run as a formula gets a quote before it."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [f"'{x}" if isinstance(x, str) and x.lstrip()[:1] in "=+-@" else x for x in row]
        for row in rows
    )
    return text.getvalue().encode()


class EventWriter:
    """As much of a `SummaryWriter` as `fit` needs. Its file begins at the first `flush`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._rows = folder, list[Row]()
        self._path: Path | None = None

    def add_scalar(self, name: str, value: float, step: int) -> None:
        self._rows.append((step, name, value))

    def flush(self) -> None:
        if not (self._path and self._path.exists()):
            self._path = _event_path(self._folder, "netkiln")
            write_whole(self._path, _first_events(restart=False))
        append_whole(self._path, _events(self._rows))
        self._rows.clear()


def _event_path(folder: Path, suffix: str) -> Path:
    make_folder(folder)
    seconds, rest = divmod(time.time_ns(), 10**9)  # TensorBoard reads in the order of the names
    return folder / f"events.out.tfevents.{seconds}.{rest:09d}.{os.getpid()}.{suffix}"


def _first_events(restart: bool) -> bytes:
    """`Event.file_version`, and a `SessionLog` START, which drops what an earlier one began."""
    start = _record(0, _field(7, b"\x08\x01")) if restart else b""
    return _record(0, _field(3, b"brain.Event:2")) + start


def _events(rows: Iterable[Row]) -> bytes:
    """Each is an `Event.summary` with one `Value`, of a `tag` and a `simple_value`."""
    with np.errstate(over="ignore"):
        values = [(step, name, np.array(x, "<f4").tobytes()) for step, name, x in rows]
    return b"".join(
        _record(step, _field(5, _field(1, _field(1, name.encode()) + b"\x15" + value)))
        for step, name, value in values
    )


def _record(step: int, content: bytes) -> bytes:
    """An `Event` with its `wall_time` and `step`, framed as a TFRecord."""
    event = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + _varint(step) + content
    length = struct.pack("<Q", len(event))
    return length + _checksum(length) + event + _checksum(event)


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(x: int) -> bytes:
    return bytes([x]) if x < 0x80 else bytes([x & 0x7F | 0x80]) + _varint(x >> 7)


def _checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and offset as TFRecord has it."""
    crc, table = _WORD, _crc_table()
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= _WORD
    return struct.pack("<I", (crc >> 15 | crc << 17) + _CRC_OFFSET & _WORD)


@functools.cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [x >> 1 ^ _CASTAGNOLI * (x & 1) for x in table]
    return table
