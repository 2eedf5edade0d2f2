"""The numbers of a run that can change without compiling again, by name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

from netkiln import config
from netkiln.errors import UsageError
from netkiln.jit.step import Step
from netkiln.module.settings import Setting
from netkiln.optim.plugin import Plugin, leaves
from netkiln.optim.scaling import LearningRate
from netkiln.optim.schedules import Schedule, Scheduled
from netkiln.optim.update import COUNT
from netkiln.support.arguments import look_up, real_number
from netkiln.tensor.variables import Variable

OUTSIDE = "::"
"""It starts the key, in an updater's state, of a setting of a layer or of the loss."""


class Settings(Mapping[str, float]):
    """The settings of a chain and of what it trains. Each reads as it is before any schedule."""

    def __init__(
        self, optimizer: Plugin, state: dict[str, Variable], outside: Mapping[str, Setting]
    ) -> None:
        """It adds those from `outside` to the `state`, which already has those of the plugins."""
        self._state, self._named = state, dict[str, Setting]()
        self._scheduled: dict[str, tuple[Setting, Schedule]] = {}
        """The setting that programs read, where the named one is only the schedule's base."""
        plugins, seen = dict(leaves(optimizer)), Counter[str]()
        for place, plugin in plugins.items():
            kind = type(plugin).__name__
            label = f"{kind}_{seen[kind]}" if seen[kind] else kind
            seen[kind] += 1
            for key, x in state.items():
                if key.startswith(f":{place}") and isinstance(x, Setting):
                    self._named[f"{label}.{key.removeprefix(f':{place}')}"] = x
        self._named |= outside
        state |= {OUTSIDE + name: x for name, x in outside.items()}
        for place, plugin in plugins.items():
            if isinstance(plugin, Scheduled):
                self._schedule(plugin, f":{place}base")

    def _schedule(self, plugin: Scheduled, key: str) -> None:
        name, setting = plugin.setting, look_up("setting", plugin.setting, self._named)
        if name in self._scheduled:
            raise UsageError(f"The setting {name!r} is Scheduled twice. Give it one schedule.")
        if name.startswith(LearningRate.__name__):
            raise UsageError("The learning rate needs no Scheduled. Put its schedule in the chain.")
        self._scheduled[name] = setting, plugin.schedule
        self._named[name] = self._state[key] = setting.fresh()
        self._state.setdefault(COUNT, Variable(0, dtype="int64", name=COUNT))

    def follow_schedules(self) -> None:
        """Inside a step, give the scheduled settings their values for the next update."""
        for name, (setting, schedule) in self._scheduled.items():
            factor = schedule.factor(self._state[COUNT].astype("float64"))
            setting.set(self._named[name] * factor)

    def refresh(self) -> None:
        """The same between steps."""
        if self._scheduled:
            with config.settings(engine="numpy"):  # a few scalars are not worth compiling
                Step(self.follow_schedules, ())()

    def __getitem__(self, name: str) -> float:
        return float(look_up("setting", name, self._named).numpy())

    def __setitem__(self, name: str, value: float) -> None:
        setting = look_up("setting", name, self._named)
        setting.assign(real_number(name, value, setting.least, below=setting.below))
        self.refresh()

    def __contains__(self, name: object) -> bool:
        return name in self._named

    def __iter__(self) -> Iterator[str]:
        return iter(self._named)

    def __len__(self) -> int:
        return len(self._named)

    def __repr__(self) -> str:
        return repr(dict(self))
