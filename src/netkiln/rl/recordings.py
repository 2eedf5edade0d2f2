"""Recorded steps: making them, and reading them for offline learning."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.ir.graph import Array
from netkiln.rl.actions import Actions
from netkiln.rl.actors import Actor
from netkiln.rl.batches import ENDED, REWARD, TERMINATED, VALID, EnvBatch
from netkiln.rl.masks import checked_masks
from netkiln.rl.networks import Trunk
from netkiln.rl.players import Played
from netkiln.rl.replay import Ring
from netkiln.rl.spaces import SpaceField, as_array, batch_of
from netkiln.rl.transitions import Observation, Transition, mapped, zeros
from netkiln.support.arguments import listing
from netkiln.tensor.trace import tracing

OTHER_NAMES = {"terminals": "terminations", "timeouts": "truncations"}  # those of D4RL


def recorded(playing: Iterable[Played], envs: EnvBatch, count: int) -> dict[str, Any]:
    """So many steps, with those of each environment together."""
    steps, taken = [], 0
    for played in playing:
        steps.append([*played.seen, *played.reached, played.actions, played.outcome.T])
        if (taken := taken + int(played.outcome[VALID].sum())) >= count:
            break
    columns = [np.stack(column, 1) for column in zip(*steps)]
    is_kept = columns[-1][..., VALID] > 0
    is_kept &= count >= is_kept.T.cumsum().reshape(is_kept.T.shape).T
    *seen, actions, outcome = (x[is_kept] for x in columns)
    now, later, fields = seen[: len(seen) // 2], seen[len(seen) // 2 :], envs.spaces.fields
    terminated, ended = outcome[:, TERMINATED] > 0, outcome[:, ENDED] > 0
    ended[is_kept.sum(1).cumsum() - 1] = True
    return {
        "observations": _nested(fields, now),
        "actions": actions,
        "rewards": outcome[:, REWARD].copy(),
        "next_observations": _nested(fields, later),
        "terminations": terminated,
        "truncations": ended & ~terminated,
        **({"masks": now[-1], "next_masks": later[-1]} if envs.has_masks else {}),
    }


def _nested(fields: Sequence[SpaceField], arrays: Sequence[Array]) -> Any:
    """Dicts by the keys and places of the observation space."""
    root: dict[Any, Any] = {}
    for field, array in zip(fields, arrays):
        node, path = root, ("", *field.path)
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = array
    return root[""]


class Recording:
    """Checked transitions. Without next observations, each row leads to the one below it."""

    def __init__(
        self, data: Any, plan: Trunk, actions: Actions, gamma: float, use_masks: bool | None
    ) -> None:
        if not hasattr(data, "keys"):
            raise UsageError(f"data is a dict of arrays, as agent.record gives, not {type(data)}.")
        names = {OTHER_NAMES.get(name, name): name for name in data}
        if missing := {"observations", "actions", "rewards", "terminations"} - names.keys():
            raise UsageError(f"data needs {listing(sorted(missing))}, but has {listing(data)}.")
        found = {name: data[own] for name, own in names.items()}
        now = rows_of(plan.fields, found["observations"])
        size = len(now[0])
        rows, reward = actions.as_rows(found["actions"], size), _column(found, "rewards", size)
        terminated = _column(found, "terminations", size) != 0
        ended = terminated | (_column(found, "truncations", size) != 0)
        ended[-1] = True
        later, is_known = [np.roll(x, -1, 0) for x in now], terminated | ~ended
        if "next_observations" in found:
            below, later = later, rows_of(plan.fields, found["next_observations"], size)
            ended |= np.any([(x != y).reshape(size, -1).any(1) for x, y in zip(later, below)], 0)
            is_known[:] = True
        self.has_masks = "masks" in found and actions.is_discrete and use_masks is not False
        masks = _masks(found, actions.choices, ended) if self.has_masks else (None, None)
        inputs: Any = tuple(now), tuple(later)
        seen, reached = map(Observation, inputs, masks)
        parts: Any = seen, rows, reward, np.where(terminated, 0, np.float32(gamma)), reached
        self._transitions = mapped(lambda x: x[is_known], Transition(*parts))
        self.size = int(is_known.sum())
        if not self.size:
            raise DataError("No step of the data is known to lead anywhere. Add next_observations.")

    def fill(self, ring: Ring, actor: Actor) -> None:
        """Replace the rows of a ring of just this size."""
        seen, number = actor.variables(1, self.has_masks), zeros("float32", N=1)
        action = zeros(actor.actions.dtype, N=1, C=actor.actions.size)
        with tracing():
            ring.allocate(Transition(seen, action, number, number, seen))
        ring.extend(self._transitions)


def _masks(data: Mapping[str, Any], choices: int, ended: Array) -> tuple[Any, Any]:
    """Those before and after each step. One that is unknown, or allows nothing, allows all."""
    now = checked_masks(as_array(data["masks"]), choices, len(ended))
    given = data.get("next_masks", np.roll(now, -1, 0) | ended[:, None])
    later = checked_masks(as_array(given), choices, len(ended))
    return now, later | ~later.any(1, keepdims=True)


def rows_of(
    fields: Sequence[SpaceField], observations: Any, count: int | None = None
) -> list[Array]:
    arrays, is_batch = batch_of(fields, observations)
    if not is_batch or count not in (None, len(arrays[0])):
        raise ShapeError(f"The observations need a row for each of {count or 'the'} steps.")
    return arrays


def _column(data: Mapping[str, Any], name: str, count: int) -> Array:
    values = as_array(data.get(name, np.zeros(count)))
    if values.dtype.kind not in "biuf" or values.size != count:
        raise ShapeError(
            f"{name} must hold {count} numbers, one for each observation, but is {values.dtype} "
            f"of shape {values.shape}."
        )
    if not (is_finite := abs(values.ravel().astype("float64")) < 3e38).all():
        raise DataError(
            f"{name} holds {values.flat[is_finite.argmin()]} in row {is_finite.argmin()}."
        )
    return values.astype("float32").ravel()
