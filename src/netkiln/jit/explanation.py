"""What `explain` shows."""

from __future__ import annotations

import math
from dataclasses import dataclass

from netkiln.engines.base import KernelProfile


@dataclass(frozen=True, repr=False)
class Explanation:
    """The kernels of a step in running order, its workspace and its time. Print it."""

    engine: str
    workspace_bytes: int
    kernels: tuple[KernelProfile, ...]
    seconds: float

    def __repr__(self) -> str:
        header = (
            f"{self.engine}: {len(self.kernels)} kernels, {self.workspace_bytes:,} bytes of "
            f"workspace, {self.seconds * 1e6:,.1f} us a call"
        )
        rows: list[tuple[str, ...]] = [("us", "GFLOP/s", "pieces", "from", "schedule", "work")]
        for kernel in self.kernels:
            rate = f"{kernel.flops / max(kernel.seconds, 1e-9) / 1e9:.1f}"
            time, pieces = f"{kernel.seconds * 1e6:.1f}", str(kernel.pieces)
            rows.append((time, rate, pieces, kernel.origin, kernel.schedule, kernel.work))
        sides = ">>><<<"
        if any(math.isnan(kernel.seconds) for kernel in self.kernels):
            rows, sides = [("from", "gives", "work"), *(row[3:] for row in rows[1:])], "<<<"
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = (
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths))
            for row in rows
        )
        return "\n".join([header, *map(str.rstrip, lines)] if self.kernels else [header])
