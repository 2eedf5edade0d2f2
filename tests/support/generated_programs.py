"""Seeded random IR programs, with gradients, state and loops, for comparing engines."""

import numpy as np

from netkiln.ir import build, control
from netkiln.ir import primitives as p
from netkiln.ir.autodiff import gradients
from netkiln.ir.graph import Program, next_serial
from netkiln.ir.simplify import simplify
from netkiln.ir.sizes import evaluate, product, symbol

SIZES = (1, 2, 3, 4, 5, 7, 8, 10, 16, 17, 24, 33, 64, 100, 130, 256)
MAX_ELEMENTS = 150_000


class Generator:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.dtype = self.pick(["float32", "float32", "float64"])
        self.sizes = {
            "N": self.pick([1, 2, 3, 6, 13, 37, 64, 200, 2500]),
            "T": self.pick([4, 9, 21]),
        }
        self.arguments, self.state = {}, {}
        self.depth, self.turns = 0, []

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def value(self, size):
        return evaluate(size, self.sizes)

    def fits(self, shape):
        return self.value(product(shape)) <= MAX_ELEMENTS and len(shape) <= 6

    def axis(self, x):
        return int(self.random.integers(x.rank))

    def order(self, count):
        return [int(axis) for axis in self.random.permutation(count)]

    def fresh(self, shape, indices_below=None):
        sizes = [self.value(size) for size in shape]
        if indices_below:
            array = self.random.integers(-1, self.value(indices_below) + 1, sizes, "int32")
        else:
            array = self.random.standard_normal(sizes).astype(self.dtype)
        node = build.parameter(tuple(shape), array.dtype.name)
        is_state = not indices_below and all(isinstance(size, int) for size in shape)
        (self.state if is_state else self.arguments)[node] = np.asarray(array)
        return node

    def start(self):
        shape = [symbol("N")]
        for _ in range(self.pick([0, 1, 1, 1, 2, 2, 3])):
            size = symbol("T") if self.random.random() < 0.15 else self.pick(SIZES)
            shape += [size] * self.fits([*shape, size])
        return self.fresh(shape)

    def chain(self, x, length, steps):
        seen = [x]
        for _ in range(length):
            y = self.pick(steps)(self, x, seen) if x.rank else None
            if y is not None and self.fits(y.shape):
                x = y
                seen.append(x)
        return seen

    def unary(self, x, seen):
        function = self.pick(["relu", "tanh", "sigmoid", "abs", "negative", "erf"])
        return build.apply(function, x)

    def binary(self, x, seen):
        peers = [y for y in seen[:-1] if y.shape == x.shape]
        if peers:
            return build.apply(self.pick(["add", "multiply"]), x, self.pick(peers))
        axes = self.order(x.rank)[: self.random.integers(x.rank + 1)]
        other = build.broadcast(self.fresh([x.shape[axis] for axis in axes]), x.shape, axes)
        return build.apply(self.pick(["add", "multiply", "subtract", "maximum"]), x, other)

    def transpose(self, x, seen):
        return build.transpose(x, self.order(x.rank))

    def reshape(self, x, seen):
        axis = self.axis(x)
        size = x.shape[axis]
        if isinstance(size, int) and size % 2 == 0:
            return build.reshape(x, (*x.shape[:axis], size // 2, 2, *x.shape[axis + 1 :]))
        merged = product(x.shape[axis : axis + 2])
        return build.reshape(x, (*x.shape[:axis], merged, *x.shape[axis + 2 :]))

    def slice(self, x, seen):
        axis, step = self.axis(x), self.pick([1, 1, 2, 3, -1, -2])
        size, skipped = x.shape[axis], self.pick([0, 1, 2])
        if self.value(size) <= skipped:
            return None
        start = skipped if step > 0 else size - 1 - skipped
        return p.Slice(axis, start, step, (size - skipped - 1) // abs(step) + 1)(x)

    def pad(self, x, seen):
        axis, before, after = self.axis(x), self.pick([0, 1, 9]), self.pick([0, 2])
        return p.Pad(axis, before, 1, x.shape[axis] + before + after, self.pick([0, 0.5]))(x)

    def concat(self, x, seen):
        axis = self.axis(x)
        other = self.fresh(p.replaced(x.shape, axis, self.pick(SIZES[:8])))
        return p.Concat(axis)(*[(x, other), (other, x, build.apply("tanh", x))][axis % 2])

    def reduce(self, x, seen):
        axes = self.order(x.rank)[: self.pick([1, 1, 2])]
        return build.reduce(self.pick(["add", "add", "maximum", "minimum"]), x, axes)

    def normalise(self, x, seen):
        axis = self.axis(x)
        squares = build.reduce("add", build.apply("multiply", x, x), [axis])
        norm = build.apply("sqrt", build.apply("add", squares, 1))
        kept = [other for other in range(x.rank) if other != axis]
        return build.apply("divide", x, build.broadcast(norm, x.shape, kept))

    def contract(self, x, seen, summed=None, size=None):
        summed = summed or self.order(x.rank)[: self.pick([1, 1, 2])]
        kept = [axis for axis in range(x.rank) if axis not in summed]
        paired = [axis for axis in kept if not size and self.random.random() < 0.15]
        sizes = (*x.shape, size or self.pick(SIZES))
        labels = [*summed, *paired, x.rank]
        labels = [labels[index] for index in self.order(len(labels))]
        if not self.fits([sizes[label] for label in labels]):
            return None
        other = self.fresh([sizes[label] for label in labels])
        terms = self.value(product(x.shape[axis] for axis in summed))
        y = p.Contract(tuple(range(x.rank)), tuple(labels), (*kept, x.rank))(x, other)
        return build.apply("multiply", y, terms**-0.5)

    def windows(self, x):
        found = []
        for axis in sorted(self.order(x.rank)[: self.pick([1, 2])]):
            taps, stride, dilation = (self.pick(c) for c in ([1, 2, 3, 4], [1, 2, 3], [1, 1, 2]))
            before, after = self.pick([(0, 0), (0, 0), (1, 1), (2, 0), (0, 1)])
            count = (x.shape[axis] + before + after - (taps - 1) * dilation - 1) // stride + 1
            if self.value(count) >= 1:
                found.append(p.Window(axis, x.shape[axis], count, taps, stride, dilation, before))
        return p.Windows(tuple(found))(x) if found else None

    def convolve(self, x, seen):
        if (y := self.windows(x)) is None:
            return None
        channels = [axis for axis in range(x.rank) if axis not in [w.axis for w in y.op.windows]]
        return self.contract(y, seen, [*range(x.rank, y.rank), *channels[-1:]])

    def pool(self, x, seen):
        y = self.windows(x)
        return y and build.reduce(self.pick(["add", "maximum"]), y, range(x.rank, y.rank))

    def image_block(self, x, seen):
        """A convolution, then mostly a ReLU and max pooling."""
        if x.rank != 4 or min(map(self.value, x.shape[1:3])) < 4:
            sides = [self.pick([6, 8, 9, 12]) for _ in range(2)]
            batch = symbol("N") if self.sizes["N"] < 64 else 5
            x = self.fresh([batch, *sides, self.pick([1, 3, 8, 17])])

        def windows(x, taps, stride, before):
            sizes = [
                (a, x.shape[a], (x.shape[a] + 2 * before - taps) // stride + 1) for a in (1, 2)
            ]
            return p.Windows(tuple(p.Window(*w, taps, stride, 1, before) for w in sizes))(x)

        x = build.apply("multiply", x, 0.1)
        patches = windows(x, self.pick([3, 3, 3, 2]), 1, self.pick([0, 1]))
        y = self.contract(patches, seen, [4, 5, 3], self.pick([2, 5, 16, 33]))
        if y is None:
            return None
        y = self.pick([self.binary, self.keep, self.keep])(y.operands[0], [])  # without its scale
        y = build.apply(self.pick(["relu", "relu", "tanh"]), y)
        taps, stride = self.pick([(2, 2), (2, 2), (2, 2), (3, 3), (3, 2), (2, 3), (9, 1)])
        if taps > min(map(self.value, y.shape[1:3])):
            return y
        return build.reduce(
            self.pick(["maximum"] * 4 + ["add"]), windows(y, taps, stride, 0), [4, 5]
        )

    def distance(self, x, seen):
        shape = (*x.shape, self.pick(SIZES))
        if not self.fits(shape):
            return None
        centers = build.broadcast(self.fresh(shape[-2:]), shape, [x.rank - 1, x.rank])
        gap = build.apply("subtract", build.broadcast(x, shape, range(x.rank)), centers)
        term = self.pick([build.apply("abs", gap), build.apply("multiply", gap, gap)])
        total = build.reduce("add", term, [x.rank - 1])
        return build.apply("multiply", total, 1 / self.value(x.shape[-1]))

    def gather(self, x, seen):
        batch = self.axis(x)
        own = [self.pick(SIZES[:10])] * self.pick([0, 1])
        return p.Gather(batch)(x, self.fresh([*x.shape[:batch], *own], x.shape[batch]))

    def scan(self, x, seen):
        if x.rank > 2 and self.random.random() < 0.7:  # over the second axis, as a layer would
            x = build.transpose(x, [1, 0, *range(2, x.rank)])
        if x.rank < 2 or self.value(x.shape[0]) > 40:
            return None
        carry, step = (build.parameter(x.shape[1:], x.dtype) for _ in range(2))
        mixed = self.contract(carry, seen, [carry.rank - 1], carry.shape[-1]) or carry
        following = build.apply(
            "tanh", build.apply("add", build.apply("multiply", mixed, 0.5), step)
        )
        output = self.chain(self.pick([carry, following, following]), self.pick([0, 1, 2]), STEPS)[
            -1
        ]
        body, outer = build.close_over([carry, step], [following, output])
        op = p.Scan(body, x.shape[0], 1, 1, self.pick([False, True]))
        return self.pick(op.results(self.fresh(x.shape[1:]), x, *outer))

    def scatter(self, x, seen):
        order = self.order(x.rank)
        batch, shape = self.axis(x), [x.shape[axis] for axis in order]
        front = [*shape[:batch], *(self.pick(SIZES[:5]) for _ in range(self.pick([0, 1, 1, 2])))]
        if not self.fits([*front, *shape[batch + 1 :]]):
            return None
        indices, valid = self.fresh(front, shape[batch]), build.full(tuple(front), True, "bool")
        values = self.fresh([*front, *shape[batch + 1 :]])
        if self.random.random() < 0.5:  # rows of an earlier value, which must be read in time
            source = build.transpose(self.pick([y for y in seen if y.shape == x.shape]), order)
            values = build.apply("add", values, p.Gather(batch)(source, indices))
        if self.random.random() < 0.3:
            valid = build.apply("less", self.fresh(front), 0.5)
        function = self.pick(["set", "set", "add", "maximum", "minimum"])
        return p.Scatter(function, batch, tuple(order))(x, indices, values, valid)

    def of_one_type(self, values):
        """Some steps on each of the values, which may read and replace each other."""
        values = list(values)
        self.depth += 1
        for _ in range(self.pick([1, 2, 3])):
            place, x = self.random.integers(len(values)), self.pick(values)
            x = values[place] if self.random.random() < 0.8 else x
            step = self.pick([*KEEPING, *(NESTING if self.depth < 3 else [])])
            values[place] = step(self, x, [*values, x]) or x
        self.depth -= 1
        return values

    def mix(self, x, seen):
        y = self.contract(x, seen, [x.rank - 1], x.shape[-1])
        return y and build.apply("tanh", y)

    def keep(self, x, seen):
        return x

    def peers(self, x, seen):
        return [x, self.pick([y for y in seen if y.shape == x.shape])][: self.pick([1, 2])]

    def loop(self, x, seen):
        def turn(number, carries):
            self.turns.append(number)
            carries = self.of_one_type(carries)
            self.turns.pop()
            return carries

        start = build.full((), 0, "int32")
        stop = self.pick([build.full((), 3, "int32"), self.fresh([], 4), *self.turns])
        return self.pick(control.counted_loop(start, stop, self.peers(x, seen), turn))

    def cond(self, x, seen):
        holds = build.apply("less", self.pick([self.fresh([], 2), *self.turns]), 1)
        values, start = self.peers(x, seen), next_serial()
        then, otherwise = self.of_one_type(values), self.pick([list, self.of_one_type])(values)
        return self.pick(control.cond(holds, then, otherwise, start))


KEEPING = [Generator.scatter, Generator.scatter, Generator.unary, Generator.mix, Generator.keep]
NESTING = [Generator.loop, Generator.cond]
STEPS = [
    *[Generator.unary, Generator.binary, Generator.contract, Generator.convolve] * 2,
    *[Generator.transpose, Generator.reshape, Generator.slice, Generator.pad, Generator.concat],
    *[Generator.reduce, Generator.normalise, Generator.pool, Generator.distance],
    *[Generator.gather, Generator.scan, Generator.scan],
]


def generated(seed, steps=STEPS):
    """A simplified program, its arguments, its state and its sizes."""
    generator = Generator(seed)
    seen = generator.chain(generator.start(), 6, steps)
    last = seen[-1]
    cotangent = generator.fresh(last.shape)
    sources = [x for x in (*generator.arguments, *generator.state) if x is not cotangent]
    found = {x: g for x, g in zip(sources, gradients([(last, cotangent)], sources)) if g}
    program = Program(
        arguments=tuple(generator.arguments),
        state=tuple(generator.state),
        results=(
            last,
            generator.pick(seen),
            *(g for x, g in found.items() if x in generator.arguments),
        ),
        updates={
            x: build.apply("subtract", x, g) for x, g in found.items() if x in generator.state
        },
    )
    arrays = list(generator.arguments.values()), list(generator.state.values())
    return simplify(program), *arrays, generator.sizes


def generated_with_control(seed, holds=True):
    """As `generated`, with nested loops, branches and indexed writes on state, and then a check."""
    generator = Generator(seed)
    shape = [generator.pick(SIZES[2:13]) for _ in range(generator.pick([1, 2, 2, 3]))]
    old = [generator.fresh(shape) for _ in range(2)]
    new, seen = list(old), list(old)
    for index in generator.random.integers(2, size=4):
        step = generator.pick([*NESTING, *NESTING, *KEEPING])
        new[index] = step(generator, new[index], [*new, new[index]]) or new[index]
        seen.append(new[index])
    results = [p.Gather(0)(generator.pick(seen), generator.fresh([2], shape[0])) for _ in range(2)]
    if seed % 3 == 0:
        steps = [*STEPS, *NESTING * 4, Generator.scatter]
        results.append(generator.chain(generator.start(), 3, steps)[-1])
        sources = [*generator.arguments, *generator.state]
        seeds = [(x, build.apply("cos", x)) for x in (results[-1], new[0])]
        results += [g for g in gradients(seeds, sources) if g]
    largest = build.reduce("maximum", generator.pick(seen[2:]), range(len(shape)))
    check = build.apply("less", largest, np.inf if holds else -np.inf)
    program = Program(
        tuple(generator.arguments),
        tuple(generator.state),
        tuple(results),
        dict(zip(old, new)),
        (check,),
    )
    arrays = list(generator.arguments.values()), list(generator.state.values())
    return simplify(program), *arrays, generator.sizes
