"""Seeded random train steps of the forms that the schedules for threads and caches look for."""

from generated_programs import Generator

from netkiln.ir import build, control
from netkiln.ir.autodiff import gradients
from netkiln.ir.graph import Node, Program, rewrite
from netkiln.ir.simplify import simplify
from netkiln.ir.sizes import symbol


def dense(generator, x, seen):
    y = generator.contract(x, seen, [x.rank - 1], generator.pick([3, 8, 17, 40]))
    return y and build.apply("tanh", generator.binary(y, [y]))


LAYERS = [dense, dense, dense, Generator.unary, Generator.binary, Generator.normalise]


def train_step(generator, outputs, repeated=False):
    """Descent on a loss of the outputs, behind a check of it; or two such steps in a loop."""
    sums = [build.reduce("add", build.apply("tanh", y), range(y.rank)) for y in outputs]
    loss = sums[0]
    for other in sums[1:]:
        loss = build.apply("add", loss, other)
    weights = list(generator.state)
    sources = weights + [x for x in generator.arguments if x.dtype == generator.dtype]
    found = dict(zip(sources, gradients([(loss, build.full((), 1, loss.dtype))], sources)))
    new = [
        build.apply("subtract", w, build.apply("multiply", found[w] or w, 1e-3)) for w in weights
    ]
    results = [loss, *outputs, *(found[x] for x in sources[len(weights) :] if found[x])]
    if repeated:

        def turn(_, carries):
            given = {x: x for x in generator.arguments} | dict(zip(weights, carries))
            made = rewrite(new, given, Node)
            return [made[x] for x in new]

        start, stop = (build.full((), number, "int32") for number in (0, 2))
        new, results = control.counted_loop(start, stop, weights, turn), []
    checks = () if repeated else (build.apply("less", loss, 1e30),)
    updates = dict(zip(weights, new))
    program = Program(tuple(generator.arguments), tuple(weights), tuple(results), updates, checks)
    arrays = list(generator.arguments.values()), list(generator.state.values())
    return simplify(program), *arrays, generator.sizes


def towers(seed):
    """Several networks on one input, at a batch size that is a symbol or a number."""
    generator = Generator(seed)
    generator.sizes["N"] = generator.pick([33, 64, 100, 257])
    batch = generator.pick([symbol("N"), generator.sizes["N"]])
    x = generator.fresh([batch, *generator.pick([[], [], [3], [symbol("T")]]), 5])
    ends = [generator.chain(x, 5, LAYERS)[-1] for _ in range(generator.pick([1, 2, 2, 3]))]
    return train_step(generator, [dense(generator, y, []) or y for y in ends], seed % 3 == 0)
