"""From the file of an agent that release 0.1 wrote to the values that agents resume from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from netkiln.checkpoint.variables import prefixed, under
from netkiln.errors import FormatError
from netkiln.ir.graph import Array
from netkiln.rl.layers import DenseMiddleware
from netkiln.rl.spaces import SpaceField
from netkiln.serialization import dumps

USUAL_ROLLOUTS = {"PPO": 128, "A2C": 5, "A3C": 10}


def migrated(values: dict[str, Any]) -> dict[str, Any]:
    if "ticks" in values:
        return values
    recipe, steps = values["agent"], values["steps"]
    settings = recipe["settings"] | {"masks": False, "persistence": 1}
    if settings["optimizer"] is not None:  # its rate was then ignored
        settings["rate"] = None
    if settings.get("rollout", 0) == USUAL_ROLLOUTS.get(recipe["kind"]):
        settings["rollout"] = None
    has_images = any(SpaceField(*field).is_image for field in recipe["spaces"][0])
    if "epsilon" in settings and settings["middleware"] is None and not has_images:
        settings["middleware"] = DenseMiddleware([64, 64])  # a DQN had no layer norm
    replay = under("replay.", values)
    kept = {name: x for name, x in values.items() if not name.startswith("replay.")}
    return kept | {
        "agent": recipe | {"settings": settings, "task": dumps([recipe["env"], None])},
        "ticks": steps,
        "plan": [steps, 0, steps],
        "has_masks": False,
        "is_pretrained": False,
        "signals": {},
        "lacks": ["own."],  # it kept none of a subclass's own models
        **prefixed("replay.", _replay(replay, len(recipe["spaces"][0])) if replay else {}),
    }


def _replay(old: Mapping[str, Array], fields: int) -> dict[str, Array]:
    """A slot held an observation and, if ready, a whole return up to the slot `later`."""
    used = len(old["ready"])
    if ((old["later"] < 0) | (old["later"] >= used)).any():
        raise FormatError("Its replay refers to observations that it does not hold.")
    slots = (np.arange(used) + old["written"]) % max(used, 1)  # the oldest first
    slots = slots[old["ready"][slots]]
    new = {name: old[f"{name}s"][slots] for name in ("action", "reward", "discount")}
    new |= {"gaps": np.zeros(len(slots), "int64"), "written": np.array(len(slots))}
    for place in range(fields):
        store = under(f"{place}.", old)
        rows = store["numbers" if "frames" in store else "rows"]
        new[f"observation.inputs.{place}"] = rows[slots]
        new[f"next_observation.inputs.{place}"] = rows[old["later"][slots]]
        new |= {f"{place}.frames": store["frames"]} if "frames" in store else {}
    if "priorities" in old:
        new |= {"priorities": old["priorities"][slots], "highest": old["highest"]}
    return new
