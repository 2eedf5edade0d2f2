"""What a chunk needs of the chunks before it: the number of their steps, and the latest steps.

Those lie in a ring along `SLOT`, in which step t has the slot t % size. So a new step writes one
slot, and moves nothing.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from netkiln import ops
from netkiln.ir import primitives as p
from netkiln.ir.simplify import literal
from netkiln.ir.sizes import Size, ceil_div
from netkiln.module.layer import Scope
from netkiln.module.recurrence import memory_for
from netkiln.ops.sliding import Padding, PerAxis, per_axis, tap_axis
from netkiln.tensor.core import Tensor, masked_by
from netkiln.tensor.factors import eliminated

SLOT = "T_past"
SHARES = (8, 2)
"""A ring that is filled to no more than an eighth, or a half, is read only that far."""
SHORT_RING = 64


def no_steps(x: Tensor) -> Tensor:
    """A count of zero for each sequence in x."""
    rows = {axis: size for axis, size in x.extents.items() if axis not in ("T", "C")}
    return ops.constant(0, dtype="int64").expand(**rows)


def is_first(seen: Tensor) -> bool:
    """Whether it is known, while tracing, that no chunk came before."""
    return literal(seen.node) == 0


def counted(seen: Tensor, x: Tensor) -> Tensor:
    """The count after this chunk. It is masked, and so stays, where a whole row is."""
    return masked_by(seen + x.count("T"), eliminated(x.factors, ["T", "C"]))


def empty_ring(x: Tensor, size: Size) -> Tensor:
    sizes = x.rename(T=SLOT).extents | {SLOT: size}
    return ops.constant(0, dtype=x.dtype).expand(**sizes)


def appended(ring: Tensor, seen: Tensor, x: Tensor) -> Tensor:
    """The ring after a chunk, of which only as many steps are written as it can hold."""
    size, steps = ring.count(SLOT), ops.positions(x, "T")
    slots = ops.mask((seen + steps) % size, steps >= x.count("T") - size)
    return ops.put(ring, slots, x, SLOT)


def on_filled(function: Callable[..., Any], seen: Tensor, *rings: Tensor) -> Any:
    """`function(*rings)`, perhaps without slots at their end that no row has come to."""
    size = rings[0].extents[SLOT]
    if isinstance(size, int) and size <= SHORT_RING:
        return function(*rings)

    def first(count: Size) -> Any:
        parts = (Tensor(p.Slice(x.index(SLOT), 0, 1, count)(x.node), x.axes) for x in rings)
        return function(*parts)

    branch = partial(function, *rings)
    for count in (ceil_div(size, share) for share in reversed(SHARES)):
        fits = seen.max() <= Tensor(p.SizeOf(count)(), ())
        branch = partial(ops.cond, fits, partial(first, count), branch)
    return branch()


def positions(scope: Scope, x: Tensor) -> Tensor:
    """As `ops.positions` along T, but going on from the chunks before."""
    x.index("T")
    if not memory_for(x):
        return ops.positions(x, "T")
    found: Tensor = scope.carry(
        lambda seen, x: (counted(seen, x), seen + ops.positions(x, "T")), no_steps(x), x
    )
    return found


def windows(
    scope: Scope,
    x: Tensor,
    sizes: Mapping[str, int],
    stride: PerAxis,
    dilation: PerAxis,
    padding: Padding,
    fill: float = 0,
) -> Tensor:
    """As `ops.windows`, but those that are causal along T reach into the chunks before."""
    given = {"stride": stride, "dilation": dilation, "padding": padding}
    settings = {name: dict(zip(sizes, per_axis(name, y, sizes))) for name, y in given.items()}
    own = {name: by_axis.pop("T", 1) for name, by_axis in settings.items()}
    reach = (sizes.get("T", 1) - 1) * own["dilation"]
    is_causal = reach and own["stride"] == 1 and own["padding"] in ("causal", (reach, 0))
    if not (is_causal and memory_for(x)):
        return ops.windows(x, sizes, stride=stride, dilation=dilation, padding=padding, fill=fill)
    slide = partial(_causal_windows, sizes["T"], own["dilation"], fill)
    patches = scope.carry(slide, (no_steps(x), empty_ring(x, reach)), x)
    others = {axis: size for axis, size in sizes.items() if axis != "T"}
    strides, dilations, paddings = (list(by_axis.values()) for by_axis in settings.values())
    return ops.windows(
        patches, others, stride=strides, dilation=dilations, padding=paddings, fill=fill
    )


def _causal_windows(
    taps: int, dilation: int, fill: float, state: tuple[Tensor, Tensor], x: Tensor
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """Taps are looked up, as `ops.windows` would pad each chunk by all that a window spans."""
    seen, ring = state
    steps = ops.positions(x, "T") - (taps - 1 - ops.arange(tap_axis("T"), taps)) * dilation
    earlier = ops.take(ring, (seen + steps) % ring.count(SLOT), SLOT)
    own = ops.take(x, ops.maximum(steps, 0), "T")
    patches = ops.where(steps >= 0, own, ops.where(seen + steps >= 0, earlier, fill))
    return (counted(seen, x), appended(ring, seen, x)), patches
