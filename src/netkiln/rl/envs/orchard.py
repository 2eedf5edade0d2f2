"""A small game that is played from pixels."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from netkiln import ops
from netkiln.ir.graph import Array
from netkiln.rl.envs.base import Environment
from netkiln.rl.envs.canvas import BLUE, INK, ORANGE, PAPER, enlarged
from netkiln.rl.spaces import gymnasium
from netkiln.support.arguments import whole_number
from netkiln.tensor.core import Tensor


class OrchardState(NamedTuple):
    """Three columns, and the row that the apple and the stone have fallen to."""

    basket: Tensor
    apple: Tensor
    stone: Tensor
    row: Tensor


@dataclass(frozen=True)
class Orchard(Environment):
    """Move a basket left (0), not at all (1) or right (2), under an apple and a stone that fall.

    The apple earns 1 and the stone ends the game. Every apple can be reached, so the best score is
    20 with the default fields. The image has a channel each for basket, apple and stone.

    Args:
        size: The height and the width of the image. A fall takes one step fewer.
        time_limit: The steps after which an episode is truncated.
    """

    size: int = 10
    time_limit: int | None = 180

    render_fps = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("size of Orchard", self.size, least=2)

    @property
    def observation_space(self) -> Any:
        return gymnasium().spaces.Box(0, 255, (self.size, self.size, 3), "uint8")

    @property
    def action_space(self) -> Any:
        return gymnasium().spaces.Discrete(3)

    def reset(self) -> OrchardState:
        return self._new_fall(basket=ops.constant(self.size // 2))

    def _new_fall(self, basket: Tensor) -> OrchardState:
        apple = (self.size * ops.uniform()).astype("int64")
        gap = 1 + ((self.size - 1) * ops.uniform()).astype("int64")
        return OrchardState(basket, apple, (apple + gap) % self.size, row=ops.constant(0))

    def step(self, state: OrchardState, action: Tensor) -> tuple[OrchardState, Tensor, Tensor]:
        basket = ops.clip(state.basket + action - 1, 0, self.size - 1)
        fallen = state._replace(basket=basket, row=state.row + 1)
        has_landed = fallen.row == self.size - 1
        is_caught, is_hit = (has_landed & (basket == x) for x in (state.apple, state.stone))
        state = ops.cond(has_landed & ~is_hit, lambda: self._new_fall(basket), lambda: fallen)
        return state, is_caught, is_hit

    def observe(self, state: OrchardState) -> Tensor:
        rows = ops.stack([ops.constant(self.size - 1), state.row, state.row], "C")
        columns = ops.stack([state.basket, state.apple, state.stone], "C")
        is_lit = (ops.arange("H", self.size) == rows) & (ops.arange("W", self.size) == columns)
        return 255 * is_lit.transpose("H", "W", "C").astype("uint8")

    def draw(self, state: Any) -> Array:
        cells = np.full((self.size, self.size, 3), PAPER)
        cells[-1, state.basket] = BLUE
        cells[state.row, [state.apple, state.stone]] = ORANGE, INK
        return enlarged(cells)
