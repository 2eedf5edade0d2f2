"""Making one trainer equal to another of the same build."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from netkiln.checkpoint.variables import arrays_of, frozen_names, prefixed, set_frozen, under
from netkiln.errors import UsageError
from netkiln.graph import seen
from netkiln.tensor.variables import Variable
from netkiln.training.parallel.group import Group
from netkiln.training.parallel.messages import Message
from netkiln.training.position import Epoch

if TYPE_CHECKING:
    from netkiln.training.trainer import Trainer


def variables_of(trainer: Trainer, *, frozen: bool = True) -> dict[str, Variable]:
    """Those of the model and of the optimizer. Frozen ones, and their slots, may be left out."""
    model = {name: x for name, x in trainer.model.variables.items() if frozen or not x.frozen}
    state = {
        key: x
        for key, x in trainer.updater.state.items()
        if key.startswith(":") or frozen or key.rpartition(":")[0] in model
    }
    return {f"model/{k}": x for k, x in model.items()} | {
        f"optimizer/{k}": x for k, x in state.items()
    }


def learned(trainer: Trainer) -> Message:
    """The variables, and which are frozen."""
    arrays = arrays_of(variables_of(trainer))
    return Message(
        {"frozen": frozen_names(trainer.model.variables)}, prefixed("variables/", arrays)
    )


def adopt_learned(trainer: Trainer, message: Message) -> None:
    variables = variables_of(trainer)
    for name, array in under("variables/", message.arrays).items():
        variables[name].assign(array)
    set_frozen(trainer.model.variables, message.value["frozen"])


def whole_run(trainer: Trainer) -> Message:
    """All that a saved trainer holds but its build, which need not be savable."""
    (value, variables), position = learned(trainer), trainer._position
    arrays = {**variables, **prefixed("position/", position.arrays())}
    for number, note in enumerate(trainer._notes.values()):
        arrays |= prefixed(f"notes/{number}/", note)
    more = {"seed": trainer.seed, "epoch": position.epoch, "notes": list(trainer._notes)}
    return Message(value | more | {"seen": seen.as_json(trainer.model)}, arrays)


def adopt_run(trainer: Trainer, message: Message) -> None:
    value, arrays = message
    adopt_learned(trainer, message)
    seen.forget(trainer.model)
    seen.adoption(trainer.model, value["seen"], "The model")()
    finished, plan = value["epoch"]
    trainer._position.restore(Epoch(finished, plan and tuple(plan)), under("position/", arrays))
    trainer._notes = {key: under(f"notes/{i}/", arrays) for i, key in enumerate(value["notes"])}
    if trainer.seed != value["seed"]:
        trainer.seed = value["seed"]


def check_alike(group: Group, trainer: Trainer, arguments: Mapping[str, Any]) -> None:
    """Workers that differ would wait for each other in different places, or add unlike arrays."""
    own = {**arguments, "the scores": trainer._objective.names}
    own |= {name: f"{x.dtype} {x.extents}" for name, x in variables_of(trainer).items()}
    first, *others = group.values(own)
    for rank, other in enumerate(others, 1):
        for key in first | other:
            if first.get(key) != other.get(key):
                raise UsageError(
                    f"All workers must build the same trainer and call fit alike, but {key} is "
                    f"{first.get(key)} on worker 0 and {other.get(key)} on worker {rank}."
                )
