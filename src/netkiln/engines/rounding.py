"""Which products round their factors under `precision="bfloat16"`. It is so in every engine."""

from __future__ import annotations

import math
from collections.abc import Callable

from netkiln.ir import primitives as p
from netkiln.ir.graph import Node
from netkiln.ir.sizes import Size

LEAST_MULTIPLICATIONS = 2**21
LEAST_SIDE = 32
"""Of rows, columns and terms. A factor that is used less often does not repay its rounding."""


def gains_by_rounding(product: Node, length: Callable[[Size], int]) -> bool:
    op = product.op
    if not isinstance(op, p.Contract) or product.dtype != "float32":
        return False
    sizes = {label: length(size) for label, size in op.sizes(*product.operands).items()}
    sides = (
        math.prod(size for label, size in sizes.items() if label not in others)
        for others in (op.left, op.right, op.result)
    )
    return min(sides) >= LEAST_SIDE and math.prod(sizes.values()) >= LEAST_MULTIPLICATIONS
