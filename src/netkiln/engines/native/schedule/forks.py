"""Run independent kernels on two threads, each whole, where sharing each one would gain little.

Twin critics, or an actor and its critic, then keep their weights and activations on a core each.
No kernel changes, so no result does.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from netkiln.engines.native import kernels as k
from netkiln.engines.native import tuning
from netkiln.engines.native.expression import Buffer
from netkiln.engines.native.schedule import order
from netkiln.engines.native.schedule.parallel import repays_the_pool

SIDES = (0, 1)


def fork(plan: k.Plan) -> None:
    if repays_the_pool(plan):
        plan.items = _forked(plan.items, plan)
        plan.tilings = {kernel: plan.tilings[kernel] for kernel in k.kernels(plan.items)}
        plan.pieces |= {x: len(SIDES) for x in k.nests(plan.items) if isinstance(x, k.Fork)}


def _forked(items: Sequence[k.Item], plan: k.Plan) -> list[k.Item]:
    def is_small(item: k.Item) -> bool:
        return isinstance(item, k.Kernel) and plan.tilings[item].cycles < tuning.LONG_KERNEL

    result: list[k.Item] = []
    for small, run in itertools.groupby(items, is_small):
        if small:
            result += _Planner(list(k.kernels(list(run))), plan).best_order()
        else:
            result += [
                replace(x, body=_forked(x.body, plan)) if isinstance(x, k.Branch) else x
                for x in run
            ]
    return result


class _Planner:
    """Deals out the strands of a run of kernels to two sides, and finds where those must meet."""

    def __init__(self, kernels: list[k.Kernel], plan: k.Plan) -> None:
        self.kernels, self.plan = kernels, plan
        self.cycles = {kernel: plan.tilings[kernel].cycles for kernel in kernels}
        self.needs = order.dependencies(kernels)
        self.followers = order.followers(self.needs)
        writers = {buffer: kernel for kernel in kernels for buffer in kernel.writes}
        self.buffers = {x: [b for b in x.reads + x.writes if b in writers] for x in kernels}
        self.moving = {
            buffer: tuning.CROSS_CORE_LATENCY
            + plan.bucket.most_bytes(buffer) / tuning.CROSS_CORE_BYTES
            for buffer in writers
        }
        """The cycles that each buffer takes from one core to the other."""
        self.urgency: dict[k.Kernel, float] = {}
        for kernel in reversed(kernels):
            later = (self.urgency[x] for x in self.followers[kernel])
            self.urgency[kernel] = self.cycles[kernel] + max(later, default=0)

    def best_order(self) -> Sequence[k.Item]:
        strands = self.strands()
        if len(strands) < 2:
            return self.kernels
        choices = itertools.product(SIDES, repeat=len(strands))
        schedules = (self.schedule(self.sides(strands, chosen)) for chosen in choices)
        cycles, items = min(schedules, key=lambda schedule: schedule[0])
        return items if cycles < tuning.FORK_MARGIN * self.shared(self.kernels, 2) else self.kernels

    def strands(self) -> list[list[k.Kernel]]:
        """The longest groups of kernels that large values tie to one core."""
        large = (x for x, cycles in self.moving.items() if cycles > tuning.FORK_CYCLES)
        found = order.strands(self.kernels, {x for x in large if not x.is_overwritten})
        least = max(2 * tuning.FORK_CYCLES, self.alone(self.kernels) / (4 * tuning.MAX_STRANDS))
        long = (x for x in found if self.alone(x) > least)
        return heapq.nlargest(tuning.MAX_STRANDS, long, key=self.alone)

    def alone(self, kernels: Iterable[k.Kernel]) -> float:
        return sum(self.cycles[kernel] for kernel in kernels)

    def shared(self, kernels: Iterable[k.Kernel], threads: int) -> float:
        """The cycles if the threads share one kernel after another."""
        total = 0.0
        for kernel in kernels:
            cycles = self.cycles[kernel]
            pieces = min(self.plan.pieces.get(kernel, 1) or threads, threads)
            total += min(cycles, cycles / pieces**tuning.SCALING + tuning.SHARING_CYCLES)
        return total

    def sides(self, strands: list[list[k.Kernel]], chosen: Sequence[int]) -> dict[k.Kernel, int]:
        """A kernel in no strand goes where its largest operand is, or else its first reader."""
        sides = {kernel: side for strand, side in zip(strands, chosen) for kernel in strand}
        homes: dict[Buffer, int] = {}
        for kernel in self.kernels:
            known = (buffer for buffer in self.buffers[kernel] if buffer in homes)
            if largest := max(known, key=self.moving.__getitem__, default=None):
                sides.setdefault(kernel, homes[largest])
            if kernel in sides:
                homes |= dict.fromkeys(kernel.writes, sides[kernel])
        for kernel in reversed(self.kernels):
            sides.setdefault(kernel, next((sides[x] for x in self.followers[kernel]), 0))
        return sides

    def schedule(self, sides: Mapping[k.Kernel, int]) -> tuple[float, list[k.Item]]:
        """The cycles that the kernels take on these sides, and their forks."""
        homes = {buffer: sides[kernel] for kernel in self.kernels for buffer in kernel.writes}
        crossing = (b for x in self.kernels for b in self.buffers[x] if homes[b] != sides[x])
        total, items = self.to_move(crossing), list[k.Item]()
        for halves in self.between_joins(sides):
            kernels = halves[0] + halves[1]
            forked = max(map(self.alone, halves)) + tuning.FORK_CYCLES
            theirs = (b for x in halves[1] for b in self.buffers[x])
            in_turn = self.shared(kernels, 2) + self.to_move(theirs) / 2
            # A caller with nothing to do would take the other half before a worker could.
            if min(map(self.alone, halves)) > tuning.FORK_CYCLES / 2 and forked < in_turn:
                enough = (n for n in (3, 4, 6, 8) if self.shared(kernels, n) < forked)
                items.append(k.Fork([k.Nest(half) for half in halves], next(enough, None)))
                total += forked
            else:
                items += kernels
                total += in_turn
        return total, items

    def to_move(self, buffers: Iterable[Buffer]) -> float:
        return sum(self.moving[buffer] for buffer in dict.fromkeys(buffers))

    def between_joins(self, sides: Mapping[k.Kernel, int]) -> Iterator[list[list[k.Kernel]]]:
        """The side that is behind takes its most urgent kernel. If that must wait, they join."""
        waiting = {kernel: len(self.needs[kernel]) for kernel in self.kernels}
        numbers = {kernel: number for number, kernel in enumerate(self.kernels)}
        blocked = [kernel for kernel in self.kernels if not waiting[kernel]]
        ready: list[list[tuple[float, int]]] = [[], []]

        def release(kernel: k.Kernel) -> None:
            heapq.heappush(ready[sides[kernel]], (-self.urgency[kernel], numbers[kernel]))

        while blocked or any(ready):
            for kernel in blocked:
                release(kernel)
            blocked, clocks, taken = [], [0.0, 0.0], dict[k.Kernel, int]()
            # A fork frees no memory until it ends, so none is very long.
            while any(ready) and min(clocks) < tuning.LONG_KERNEL:
                side = clocks.index(min(clocks))
                if not ready[side]:
                    held_up = (self.urgency[x] for x in blocked if sides[x] == side)
                    if max(held_up, default=0) > 2 * tuning.FORK_CYCLES:
                        break
                    side = 1 - side
                kernel = self.kernels[heapq.heappop(ready[side])[1]]
                taken[kernel] = side
                clocks[side] += self.cycles[kernel]
                for x in self.followers[kernel]:
                    waiting[x] -= 1
                    if waiting[x]:
                        continue
                    if all(taken.get(y, sides[x]) == sides[x] for y in self.needs[x]):
                        release(x)
                    else:
                        blocked.append(x)
            yield [[x for x in taken if taken[x] == side] for side in SIDES]
