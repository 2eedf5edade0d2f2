"""Masks: how they enter and leave a step, and the cases that random chains do not reach."""

import numpy as np
import pandas as pd
import pytest
from tensor_oracles import close, compiled, draws, padded, run

import netkiln as nk
from netkiln import ops
from netkiln.jit.traced import WithMask

NAN = np.nan


def test_a_mask_follows_convolution_and_strided_pooling():
    @nk.compile(x="N T?")
    def step(x):
        summed = ops.windows(x, {"T": 3}, padding="same").sum("KT")
        pooled = ops.windows(summed, {"T": 2}, stride=2).max("KT")
        return pooled.mean("T"), ops.valid(pooled)

    mean, valid = step(nk.Masked([[-1.0, -2, -3, -4, 9, 9]], [[1, 1, 1, 1, 0, 0]]))
    close(mean, [-5])
    assert valid.tolist() == [[True, True, False]]
    close(step(np.array([[-1.0, -2, -3, -4]]))[0], [-5])


def test_a_row_without_steps_gives_zeros_and_no_gradient():
    def function(scores, values, bias):
        attended = ops.dot(ops.softmax(scores, "T"), values, "T")
        results = attended, (values * scores).mean("T"), ops.logsumexp(scores, "T") + bias
        return results, nk.grad(sum(x.mean() for x in results), [scores, values, bias])

    arguments = {"values": ("T", np.array([10.0, 20])), "bias": ("", 0.0)}
    scores = nk.Masked([[1.0, 2], [1, 2]], [[True, True], [False, False]])
    results, gradients = run(function, scores=("N T", scores), **arguments)
    _, alone = run(function, scores=("N T", scores.values[:1]), **arguments)
    close(results, [[17.310586, 0], [25, 0], [2.3132617, 0]], 1e-7)
    close(gradients[0], [alone[0][0], [0, 0]])
    close(gradients[1], alone[1])
    close(gradients[2], 1)


def test_a_batch_without_steps_gives_zeros():
    def function(x):
        return x.mean(), x.max(), x.count(), (x > 0).all(), nk.grad(ops.log(x).mean(), x).sum()

    close(run(function, x=("N T?", [[], []])), [0, 0, 0, True, 0])


def test_results_of_the_same_length_stay_where_the_steps_lay():
    def function(x):
        shorter = ops.windows(x, {"T": 2}).sum("KT")
        causal = ops.windows(x, {"T": 2}, padding="causal").sum("KT")
        return ops.flip(x, "T"), ops.positions(x, "T"), causal, shorter, ops.pad(shorter, "T", 1, 0)

    x = nk.Masked([[NAN, 1, NAN, 2, 4]], [[0, 1, 0, 1, 1]])
    expected = [0, 4, 0, 2, 1], [0, 0, 0, 1, 2], [0, 1, 0, 3, 6], [3, 6, 0, 0], [0, 0, 0, 3, 6]
    for found, wanted in zip(run(function, x=("N T?", x)), expected, strict=True):
        close(found, [wanted])


def test_examples_and_features_go_by_place():
    def function(x, legal):
        stacked = ops.concat([x, ops.unmask(x, 5)], "N")
        picked = ops.take(x, ops.constant([1, 1, 0], "N"), "N")
        return stacked.mean("T"), ops.flip(x, "N").count("T"), picked.sum("T"), legal.argmax("C")

    legal = nk.Masked([[9, -np.inf, -np.inf], [9, 1, 2]], [[0, 0, 1], [0, 1, 1]])
    x = nk.Masked([[NAN, 1], [2, 4]], [[0, 1], [1, 1]])
    found = run(function, x=("N T", x), legal=("N C", legal))
    for actual, wanted in zip(found, ([1, 3, 3, 3], [2, 1], [6, 6, 1], [2, 2]), strict=True):
        close(actual, wanted)


def test_a_mask_follows_changes_of_axes():
    def function(x):
        heads = x.expand(Head=2, One=1).squeeze("One").merge(N="N Head")
        pairs = x.split("T", T=None, Pair=2)
        flat = x.expand(C=2).merge(C="T C")
        return ops.slice(heads, "T", -1).sum("T"), pairs.max("Pair").count("T"), flat.count("C")

    x = nk.Masked([[1, 2, NAN, NAN], [NAN, 3, 4, 5]], [[1, 1, 0, 0], [0, 1, 1, 1]])
    for actual, wanted in zip(run(function, x=("N T", x)), ([2, 2, 5, 5], [1, 2], [4, 6])):
        close(actual, wanted)


def test_an_unmasked_operand_may_hold_anything_where_the_other_is_masked():
    def function(x, y, w):
        loss = ops.dot(x * w, y, "T").sum() + ((x * w - y) ** 2).mean()
        return loss, nk.grad(loss, [y, w])

    x = nk.Masked([[1, NAN]], [[1, 0]])
    loss, (dy, dw) = run(function, x=("N T", x), y=("N T", [[3, np.inf]]), w=("", 2.0))
    close([loss, dw, *dy[0]], [7, 1, 4, 0])


def test_attaching_reading_and_dropping_a_mask():
    def function(x):
        y = ops.mask(ops.mask(x, x > 0), ops.arange("T", 3) < 2)
        gradient = nk.grad(ops.sqrt(y).sum(), x)
        return y, ops.valid(y), ops.unmask(y, -1), ops.unmask(y, 10 * x), gradient

    expected = [0, 4, 0], [0, 1, 0], [-1, 4, -1], [0, 4, 90], [0, 0.25, 0]
    close(run(function, x=("T", np.array([0.0, 4, 9]))), expected)


def test_checks_and_look_ups_skip_masked_positions():
    table = nk.Weight([1, 2, 3], "K")

    @nk.compile(ids="N T?")
    def step(ids):
        found = ops.take(table, ids, "K")
        return nk.grad(ops.log(found).sum(), table), ops.one_hot(ids, 3).sum("N", "T")

    close(
        step(nk.Masked([[1, 1, 99], [0, -5, NAN]], [[1, 1, 0], [1, 0, 0]])), [[1, 1, 0], [1, 2, 0]]
    )
    with pytest.raises(nk.DataError, match=r"0\.\.2, but is 7"):
        step(nk.Masked([[1, 1, 99], [7, -5, NAN]], [[1, 1, 0], [1, 0, 0]]))


def test_an_index_must_lie_within_its_own_row():
    step = compiled(lambda x, i: ops.take(x, i, "T"), "N T?", "N")
    close(step([[1, 2, 3], [4], []], np.array([2, 0, 8])), [3, 4, 0])
    with pytest.raises(nk.DataError, match=r"0\.\.0, but is 1"):
        step([[1, 2, 3], [4], []], np.array([2, 1, 0]))


def test_a_write_leaves_masked_positions_as_they_were():
    state = nk.Weight([7, 7], "K")
    run(lambda x: state.assign(x * 2), x=("K", nk.Masked([0.5, NAN], [True, False])))
    close(state.numpy(), [1, 7])


def test_images_of_different_sizes():
    def function(x):
        return WithMask(ops.windows(x, {"H": 3, "W": 3}, stride=2, padding="same").sum("KH", "KW"))

    step, images = compiled(function, "N H? W?"), [draws(5, 2), draws(2, 4), draws(3, 3)]
    values, valid = np.full((3, 5, 4), NAN), np.zeros((3, 5, 4), bool)
    for number, image in enumerate(images):
        corner = number, slice(-len(image), None), slice(image.shape[1])
        values[corner], valid[corner] = image, True
    for batch in images, nk.Masked(values, valid):
        for found, image in zip(step(batch).rows(), images, strict=True):
            close(found, step(image[None]).rows()[0])


def test_lists_as_users_hold_them():
    step = compiled(lambda x: WithMask(x * 2.0), "N T? C")
    rows = [
        np.array([[1.0, 2], [3, 4]])[::-1],
        [[5, 6]],
        [],
        np.zeros((0, 2)),
        pd.DataFrame([[7, 8]]),
    ]
    expected = [[[6, 8], [2, 4]], [[10, 12]], [], [], [[14, 16]]]
    for batch in rows, tuple(rows), np.fromiter(rows, object):
        assert [row.tolist() for row in step(batch).rows()] == expected


def test_the_mask_of_a_channels_first_batch_is_over_time():
    x = nk.Masked([[[1, NAN], [2, NAN]]], [[1, 0]])
    close(run(lambda x: x.sum("T"), x=("N C T", x)), [[1, 2]])


def test_other_masks_and_lengths_need_no_new_trace():
    traces = []
    step = compiled(lambda x: traces.append(x) or x.sum("T"), "N T?")
    for rows in ([[1.0], [2, 3]], [[1.0, 2], [3]], [[1.0, 2, 3]]):
        close(step(rows), list(map(sum, rows)))
    close(step(padded([np.ones(2)], 3, "right")), [2])
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: nk.Masked(np.ones((2, 3, 4)), np.ones((3, 2))),
            r"'x0'.*\(2, 3\).*\(N, T\).*\(3, 2\)",
        ),
        (lambda: nk.Masked(np.ones((2, 3)), np.ones((2, 3, 4))), "does not fit values of shape"),
        (lambda: nk.Masked(np.ones((2, 3)), np.ones((2, 3))), r"must have the axes \(N, T, C\)"),
        (lambda: nk.Masked(np.ones((2, 3, 4)), np.full((2, 3), 0.5)), "must hold bool values"),
        (lambda: nk.Masked(np.ones((2, 0, 4)), np.ones((2, 0))), "empty along T"),
        (lambda: [np.ones((2, 4)), np.ones((2, 5))], "may differ only along T"),
        (lambda: [np.ones((2, 4)), np.ones(3)], r"example 1 has the shape \(3,\)"),
        (lambda: [np.ones((2, 4)), [["a"]]], "in example 1, must hold real numbers"),
        (lambda: [], r"must have the axes \(N, T, C\)"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(make, message):
    with pytest.raises(nk.Error, match=message):
        compiled(lambda x: x, "N T? C")(make())
