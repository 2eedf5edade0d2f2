"""Drawing simple scenes with NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from netkiln.ir.graph import Array

Color = tuple[int, int, int]
PAPER, INK, BLUE, ORANGE = (255, 255, 255), (40, 40, 40), (60, 110, 190), (235, 140, 50)


class Canvas:
    """An RGB image of the part of a plane that lies between two corners, with y upwards."""

    def __init__(self, corner: Any, opposite: Any, width: int = 480) -> None:
        (left, bottom), (right, top) = corner, opposite
        height = 2 * round(width * (top - bottom) / (right - left) / 2)  # videos need even sizes
        self.x = np.linspace(left, right, width, dtype="float32")[None]
        self.y = np.linspace(top, bottom, height, dtype="float32")[:, None]
        self.image = np.full((height, width, 3), PAPER, "uint8")

    def fill(self, inside: Array, color: Color) -> None:
        """Paint where a formula of `x` and `y` holds."""
        self.image[np.broadcast_to(inside, self.image.shape[:2])] = color

    def disc(self, center: Any, radius: float, color: Color) -> None:
        self.fill((self.x - center[0]) ** 2 + (self.y - center[1]) ** 2 <= radius**2, color)

    def rod(self, start: Any, end: Any, radius: float, color: Color) -> None:
        """Paint all that is within `radius` of the line between two points."""
        x, y, dx, dy = self.x - start[0], self.y - start[1], end[0] - start[0], end[1] - start[1]
        along = np.clip((x * dx + y * dy) / max(dx**2 + dy**2, 1e-12), 0, 1)
        self.fill((x - along * dx) ** 2 + (y - along * dy) ** 2 <= radius**2, color)


def enlarged(cells: Any, scale: int = 32) -> Array:
    """An RGB image with a square for each color of a table."""
    return np.array(cells, "uint8").repeat(scale, axis=0).repeat(scale, axis=1)
