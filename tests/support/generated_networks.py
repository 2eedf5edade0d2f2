"""Seeded random train steps of the forms that the schedules for threads and caches look for."""

import numpy as np
from generated_programs import Generator

from netkiln.ir import build, control
from netkiln.ir import primitives as p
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


def attention(seed):
    """Attention as users might write it: any order of axes, mask, softmax and sharing."""
    generator = Generator(seed)
    pick = generator.pick
    generator.sizes = {"N": pick([1, 2, 3, 37]), "T": pick([9, 16, 21, 30])}
    steps = pick([symbol("T"), generator.sizes["T"]])
    keys, heads = pick([steps, steps, 27, 230]), pick([1, 2, 3])
    n, h, t, s, c = range(5)
    sizes = [symbol("N"), heads, steps, keys, pick([2, 3])]
    outer = pick([[n, h], [n, h], [h, n], [n], []])

    def shuffled(labels):
        return tuple(labels[index] for index in generator.order(len(labels)))

    def operand(labels):
        return build.apply("tanh", generator.fresh([sizes[x] for x in labels])), labels

    shared = pick([outer, outer, outer[:1]])
    query = operand(shuffled([*outer, t, c]))
    key, value = (operand(shuffled([*shared, s, c])) for _ in range(2))
    if keys is steps and pick([False, False, True]):
        key = value = query[0], tuple(s if x == t else x for x in query[1])
    table = shuffled([*outer, t, s])
    shape = tuple(sizes[x] for x in table)
    scores = p.Contract(query[1], key[1], table)(query[0], key[0])

    def spread(x, labels):
        return build.broadcast(x, shape, [table.index(label) for label in labels])

    def along_keys(function, x):
        return spread(build.reduce(function, x, [table.index(s)]), [y for y in table if y != s])

    if extra := pick([None, None, None, [s], [t, s]]):
        scores = build.apply("add", scores, spread(*operand(extra)))
    row, column = (spread(p.Iota(sizes[x], "int32")(), [x]) for x in (t, s))
    masks = [
        *[build.apply("less_equal", column, row)] * 3,
        build.apply("not", build.apply("less", row, column)),
        build.apply("less_equal", column, build.apply("add", row, 2)),
        build.apply("less_equal", build.apply("minimum", row, 5), column),
    ]
    if mask := pick([*masks, None, None]):
        scores = build.apply("where", mask, scores, pick([-np.inf, -np.inf, -np.inf, -3]))
    peak = pick([p.StopGradient(), lambda x: x])(along_keys("maximum", scores))
    weights = build.apply("exp", build.apply("subtract", scores, peak))
    if pick([False, True]):
        weights = build.apply("divide", weights, along_keys("add", weights))
    if pick([False, False, True]):  # as dropout does
        noise = build.cast(build.apply("add", row, column), generator.dtype)
        weights = build.apply("multiply", weights, build.apply("cos", noise))
    mixed = p.Contract(table, value[1], (*outer, t, c))(weights, value[0])
    others = [[]] * 4 + [[weights], [build.reduce("add", weights, [table.index(t)])]]
    return train_step(
        generator, [dense(generator, mixed, []) or mixed, *pick(others)], seed % 5 == 0
    )
