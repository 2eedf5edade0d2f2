"""The native engine's plans for formulas on tensors."""

import netkiln as nk
from netkiln.engines.native.compiler import plan
from netkiln.engines.native.kernels import Bucket
from netkiln.engines.native.runner import size_range
from netkiln.engines.native.target import TARGETS
from netkiln.ir import build
from netkiln.ir.graph import Program
from netkiln.ir.simplify import simplify
from netkiln.ir.sizes import evaluate, symbol


def tensor(**sizes):
    shape = tuple(symbol("N") if axis == "N" else size for axis, size in sizes.items())
    return nk.Tensor(build.parameter(shape, "float32"), tuple(sizes))


def planned(results, arguments, state=(), updates=(), checks=(), batch=64, target="avx2"):
    def nodes(tensors):
        return tuple(x.node for x in tensors)

    changes = dict(zip(nodes(state), nodes(updates)))
    program = Program(nodes(arguments), nodes(state), nodes(results), changes, nodes(checks))
    return plan(simplify(program), TARGETS[target], Bucket(N=size_range(batch)))


def extents(arena, sizes):
    found = {}
    for buffer, (size, below) in arena.items():
        start = max((found[other].stop for other in below), default=0)
        found[buffer] = range(start, start + evaluate(size, sizes))
    return found


def arena_bytes(result):
    sizes = {name: high for name, (_, high) in result.bucket.items()}
    return max((x.stop for x in extents(result.arena, sizes).values()), default=0)
