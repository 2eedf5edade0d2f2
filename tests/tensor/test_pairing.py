"""Tensors that are padded differently pair up by each row's own steps."""

import itertools

import numpy as np
import pytest
from tensor_oracles import close, compiled, draws, padded

import netkiln as nk
from netkiln import ops
from netkiln.ir import primitives as p
from netkiln.ir.graph import ordered
from netkiln.jit.traced import WithMask
from netkiln.ops.structure import matched

NAN = np.nan
LENGTHS = [3, 5, 1, 4]
A, B = ([draws(n, 2, seed=seed) for n in LENGTHS] for seed in (1, 2))


def recurrence(a, b):
    def cell(h, steps):
        h = ops.tanh(h * steps[0] + steps[1])
        return h, h

    return ops.scan(cell, 0.0, (a, b))[1]


def every_operation(a, b):
    parts = [
        a * ops.exp(b),
        ops.where(b > 0, a, b),
        ops.where(b > 0, 1.0, a),
        a + ops.dot(a, b, "T"),
        ops.dot(a, b.rename(C="K"), "T").sum("K") * a,
        ops.take(a, b.argmax("C"), "C") + a,
        ops.unmask(ops.mask(a, b.sum("C") > 0).sum("T")) + a,
        ops.flip(b, "T") - ops.pad(ops.slice(a, "T", step=-1), "T", 0, 0),
        ops.mask(ops.unmask(b), ops.valid(b)) + a,
        recurrence(a, b),
        b,
    ]
    y = ops.concat([a, *(x.transpose("N", "T", "C") for x in parts)])
    return WithMask(y), *map(WithMask, nk.grad(ops.sin(y).sum(), [a, b]))


@pytest.mark.parametrize(
    ("sides", "room", "engine"),
    [
        *((x, 6, "numpy") for x in itertools.product(["right", "left", "holes"], repeat=2)),
        (("right", "right"), 8, "numpy"),
        (("left", "left"), 5, "numpy"),
        (("holes", "left"), 7, "native"),
    ],
)
def test_each_row_gets_what_it_gets_alone(sides, room, engine):
    step = compiled(every_operation, "N T? C", "N T? C")
    with nk.settings(engine=engine):
        found = step(padded(A, 6, sides[0]), padded(B, room, sides[1], np.inf, seed=1))
    with nk.settings(engine="numpy"):
        for number, (a, b) in enumerate(zip(A, B)):
            for batch, alone in zip(found, step(a[None], b[None]), strict=True):
                close(batch.rows()[number], alone.values[0])


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("short", [0, 2])
def test_rows_of_other_lengths_are_refused(side, short):
    step = compiled(lambda a, b: a + b, "N T? C", "N T? C")
    with pytest.raises(nk.ShapeError, match=f"has 3 steps along T in .*, but {short} in"):
        step(A, padded([B[0][:short], *B[1:]], 5, side))


def test_images_pair_up_along_both_axes():
    images = [draws(2, 3), draws(3, 1)]
    values, valid = np.full((2, 4, 4), NAN), np.zeros((2, 4, 4), bool)
    for number, image in enumerate(images):
        corner = number, slice(-len(image), None), slice(1, 1 + image.shape[1])
        values[corner], valid[corner] = image, True
    step = compiled(lambda a, b: (a * b).sum("H", "W"), "N H? W?", "N H? W?")
    close(step(images, nk.Masked(values, valid)), [(x**2).sum() for x in images])


@pytest.mark.parametrize("side", ["right", "left", "holes"])
@pytest.mark.parametrize("parts", [{"T": None, "Part": 2}, {"Part": 2, "T": None}], ids=str)
def test_a_split_groups_each_rows_own_steps(side, parts):
    def function(x):
        y = x.split("T", **parts)
        return WithMask(ops.concat(matched([ops.softmax(y, "Part").merge(T=list(parts)), x])))

    step, rows = compiled(function, "N T? C"), [draws(n, 2) for n in (4, 6, 2)]
    with nk.settings(engine="numpy"):
        for found, row in zip(step(padded(rows, 8, side)).rows(), rows, strict=True):
            close(found, step(row[None]).values[0])


@pytest.mark.parametrize("sides", [("right", "left"), ("left", "holes"), ("right", "right")])
@pytest.mark.parametrize("merges", [["N=N T"], ["N=T N"], ["C=T C"], ["C=C T", "N=N C"]], ids=str)
def test_steps_pair_up_within_merged_axes(sides, merges):
    def function(a, b):
        x, y = a, b
        for name, parts in (merge.split("=") for merge in merges):
            x, y = x.merge(**{name: parts}), y.merge(**{name: parts})
        total = (ops.tanh(x) * y + ops.where(y > 0, x, y)).sum()
        return total, WithMask(nk.grad(total, b))

    step = compiled(function, "N T? C", "N T? C")
    with nk.settings(engine="numpy"):
        total, gradient = step(padded(A, 6, sides[0]), padded(B, 7, sides[1], seed=1))
        alone = [step(a[None], b[None]) for a, b in zip(A, B)]
    close(total, sum(x for x, _ in alone))
    for found, (_, wanted) in zip(gradient.rows(), alone, strict=True):
        close(found, wanted.values[0])


@pytest.mark.parametrize("merge", [nk.Add(), nk.Concat()], ids=repr)
def test_branches_that_fold_time_merge_by_step(merge):
    a, b = nk.Input(T=None, C=2, name="a"), nk.Input(T=None, C=2, name="b")
    folded = merge(*(nk.Dense(2)(nk.FoldTime()(x)) for x in (a, b)))
    model = nk.Model([a, b], nk.LastStep()(nk.GRU(2)(nk.UnfoldTime()(folded))), seed=0)
    found = model.predict([padded(A, 6, "right"), padded(B, 6, "left")])
    with nk.settings(engine="numpy"):
        close(found, [model.predict([x[None], y[None]])[0] for x, y in zip(A, B)], 1e-5)


def test_the_validity_of_one_tensor_meets_another_by_step():
    def function(a, b):
        valid = ops.valid(ops.mask(a, a > 1))
        parts = ops.where(ops.valid(a), b, 0), ops.mask(b, valid), (~valid).astype("float32") * b
        return [x.sum() for x in parts]

    left = nk.Masked([[NAN, 10, 20, 30]], [[0, 1, 1, 1]])
    close(compiled(function, "N T?", "N T?")([[1.0, 2, 3]], left), [60, 50, 10])
    right = nk.Masked([[1, 2, 3, NAN]], [[1, 1, 1, 0]])
    close(compiled(function, "N T?", "N T?")(right, left), [60, 50, 10])


def test_a_mask_that_repeats_along_the_features_is_padding():
    left = padded(B, 5, "left")
    step = compiled(lambda a, b: (a * b).sum("T"), "N T? C", "N T? C")
    found = step(A, nk.Masked(left.values, ~np.isnan(left.values)))
    close(found, [(a * b).sum(0) for a, b in zip(A, B)])


def test_holes_and_missing_values_keep_their_places():
    def function(a, b):
        return ops.mask(a, a > 1) + b, ops.mask(a, a > 1) + ops.mask(b, b < 30)

    a, b = (
        nk.Masked([[1, 2, 3, NAN]], [[1, 1, 1, 0]]),
        nk.Masked([[NAN, 10, 20, 30]], [[0, 1, 1, 1]]),
    )
    close(compiled(function, "N T?", "N T?")(a, b), [[[0, 22, 33, 0]], [[0, 22, 0, 0]]])
    a, b = nk.Masked([[[1, 2], [3, 4]]], [[[1, 0], [1, 1]]]), np.array([[[10, 20], [30, NAN]]])
    found = compiled(lambda a, b: a + b, "N T C", "N T C")(a, nk.Masked(b, ~np.isnan(b)))
    close(found, [[[11, 0], [33, 0]]])


@pytest.mark.parametrize("merge", [nk.Add(), nk.Multiply(), nk.Concat()], ids=repr)
def test_padding_that_layers_mark_pairs_up_too(merge):
    inputs = [nk.Input(T=None, dtype="int32", name=name) for name in "ab"]
    merged = merge(*(nk.Embedding(9, 2, padding=0)(x) for x in inputs))
    model = nk.Model(inputs, nk.LastStep()(nk.GRU(2)(merged)), seed=0)
    with nk.settings(engine="numpy"):
        alone = model.predict({"a": np.array([[1, 2, 3]]), "b": np.array([[4, 5, 6]])})
        for b in np.array([[0, 4, 5, 6]]), [[4, 0, 5, 6]]:
            close(model.predict({"a": np.array([[1, 2, 3, 0]]), "b": b}), alone, 1e-6)
        with pytest.raises(nk.ShapeError, match="has 3 steps"):
            model.predict({"a": np.array([[1, 2, 3, 0]]), "b": np.array([[4, 5, 0, 0]])})


def test_marked_padding_meets_a_mask_by_step_or_lies_within_it():
    a, b = nk.Input(T=None, C=1, name="a"), nk.Input(T=None, C=1, name="b")
    marked = nk.MaskSteps()(a)
    rows = {"a": np.array([[0, 1, 2, 3], [1, 0, 3, 0]])[..., None], "b": [[[10], [20], [30]]] * 2}
    rows["b"] = padded(list(np.array(rows["b"], float)), 4, "right")
    for total in nk.Add()(marked, b), nk.Add()(b, marked):
        model = nk.Model([a, b], nk.GlobalMeanPool()(total))
        close(model.predict(rows), [[22], [22]])


def test_a_stream_takes_inputs_whose_padding_is_marked():
    inputs = [nk.Input(T=None, dtype="int32", name=name) for name in "ab"]
    model = nk.Model(
        inputs, nk.GRU(2)(nk.Add()(*(nk.Embedding(9, 2, padding=0)(x) for x in inputs)))
    )
    x = {"a": np.array([[1, 2, 0, 3]]), "b": np.array([[0, 4, 5, 6]])}
    with nk.settings(engine="numpy"):
        close(nk.Stream(model).feed(x), model.predict(x), 1e-6)


def primitives(function, *values):
    step = compiled(function, *["N T? C"] * len(values))
    with nk.settings(engine="numpy"):
        step(*values)
    ((traced,),) = step._compiled.traces.values()
    return {type(x.op) for x in ordered(traced.program.roots)}, len(traced.program.checks)


def test_tensors_that_are_padded_alike_are_not_moved():
    def two_branches(x):
        return ops.windows(x, {"T": 2}).max("KT") + ops.windows(2 * x, {"T": 2}).sum("KT")

    for (found, checks), expected in (
        (primitives(lambda x: x + ops.tanh(x), padded(A, 5, "left")), 0),
        (primitives(lambda a, b: a + b, padded(A, 5, "left"), padded(B, 5, "left")), 0),
        (primitives(two_branches, A), 0),
        (primitives(lambda a, b: a + b, A, B), 1),
    ):
        assert found.isdisjoint({p.Gather, p.Scan}) and checks == expected
