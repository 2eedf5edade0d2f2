"""How networks are trained, and how many of which size a table gets.

Choose these numbers on the tuning list of `benchmarks/tabular`, never on its report list.
"""

from __future__ import annotations

import math
from typing import NamedTuple

FOLDS = 5
MOST_HELD_OUT = 20_000
EPOCHS, FEWEST_EPOCHS, FEWEST_STEPS = 80, 10, 1200
MANY_ROWS = 10_000
"""From here on, a table gets fewer passes and members. From twice as many, they are wider."""


class Recipe(NamedTuple):
    """Settings that a program reads when it runs, so all recipes share one compilation."""

    decay: float = 0.02
    dropout: float = 0.0
    sparsity: float = 0.0
    """How hard the gain of each column is pulled to zero."""
    screening: float = 0.0
    """The power of a column's relevance by itself, which gives its first gain."""
    gain_rate: float = 3.0
    """A factor on the rate of the gains."""
    step_rate: float = 0.5
    """The same for the bins of the ranks. A low one keeps their functions smooth."""
    line_rate: float = 1.0
    """The same for the lines through the numbers. At 0, a network sees only ranks, as a tree."""
    length: float = 1.0
    """The share of the plan's steps that it takes."""


RECIPES = (
    Recipe(screening=0.4, gain_rate=1, step_rate=0.3, dropout=0.1, length=0.6),
    Recipe(),
    Recipe(screening=0.25, gain_rate=1, line_rate=0, sparsity=0.03, dropout=0.05, length=0.6),
    Recipe(screening=0.1, step_rate=0.03, decay=0.2),
)
"""Mostly additive, unconstrained, like a tree, and smooth. A low effort takes only the first."""


class Plan(NamedTuple):
    recipes: tuple[Recipe, ...]
    folds: int
    """A member holds out one of so many parts of the rows."""
    rounds: int
    """How many of the folds get members."""
    width: int
    rate: float
    batch_size: int
    steps: int
    """The most that a member takes."""


def plan_for(rows: int, effort: float) -> Plan:
    """The effort is divided among more members and longer training."""
    batch_size = 64 if rows < 1500 else 128 if rows < 6000 else 256
    is_large = rows >= 2 * MANY_ROWS
    usual_rounds = FOLDS if rows < MANY_ROWS else 2 if is_large else 3
    rounds = max(round(usual_rounds * math.sqrt(effort)), 2)
    recipes = RECIPES[: math.ceil(len(RECIPES) * math.sqrt(effort))]
    members = rounds * len(recipes) / (usual_rounds * len(RECIPES))
    epochs = max(EPOCHS * min(MANY_ROWS / rows, 1) ** 0.6, FEWEST_EPOCHS)
    steps = max(epochs * 0.8 * rows / batch_size, FEWEST_STEPS) * effort / members
    folds = max(rounds, FOLDS if rows < MANY_ROWS else 2 * FOLDS, rows // MOST_HELD_OUT)
    width, rate = (128, 0.005) if is_large else (64, 0.01)
    return Plan(recipes, folds, rounds, width, rate, batch_size, math.ceil(steps))
