"""Taking the outputs of layers by name from a pass through a model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from netkiln.data.axes import BATCH
from netkiln.errors import UsageError
from netkiln.support.arguments import look_up
from netkiln.support.trees import arranged, members
from netkiln.tensor.core import Tensor
from netkiln.tensor.taps import Tap, probes, tap_output


class Watcher:
    """A hook for a `Run`, which taps the layers whose names fit some shell patterns."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self._seen: dict[str, list[str]] = {}
        """Each layer that has run, with the names of its outputs."""

    def __call__(self, path: str, outputs: Any) -> Any:
        self._seen[path] = names = output_names(path, outputs)
        if not any(self._fits(path, pattern) for pattern in self._patterns):
            return outputs
        return arranged(outputs, [tap_output(*x, self) for x in zip(names, members(outputs))])

    def taps(self, taps: Iterable[Tap]) -> dict[str, Tap]:
        """Its own among those of the finished pass. Further uses of a layer get :1, :2 and on."""
        found, uses = dict[str, Tap](), Counter[str]()
        for tap in (x for x in taps if x.watcher is self):
            found[f"{tap.name}:{uses[tap.name]}" if uses[tap.name] else tap.name] = tap
            uses[tap.name] += 1
        for pattern in self._patterns:
            paths = [path for path in self._seen if self._fits(path, pattern)]
            if not paths:
                look_up("layer", pattern, self._seen)
            if not any(uses[name] for path in paths for name in self._seen[path]):
                raise out_of_reach(paths[0])
        return found

    def outputs(self, taps: Iterable[Tap]) -> dict[str, Tensor]:
        """Their values with the batch first, each ready for `nk.grad`."""
        found = {}
        for name, tap in self.taps(taps).items():
            x = found[name] = batch_first(tap.value)
            if tap.probe is not None:
                probes()[x.node] = tap.probe.node, tuple(map(x.index, tap.probe.axes))
        return found

    def _fits(self, path: str, pattern: str) -> bool:
        return path == pattern or fnmatchcase(path, pattern)


def output_names(path: str, outputs: Any) -> list[str]:
    """The layer's own for one tensor, and else as in split[0] or heads[mean]."""
    if isinstance(outputs, Tensor):
        return [path]
    keys = outputs if isinstance(outputs, Mapping) else range(len(outputs))
    return [f"{path}[{key}]" for key in keys]


def out_of_reach(path: str) -> UsageError:
    return UsageError(
        f"The layer {path!r} runs inside a loop or a branch, and has no one output there. Name the "
        "layer that runs it."
    )


def batch_first(x: Tensor) -> Tensor:
    return x.transpose(BATCH, ...) if BATCH in x.axes else x
