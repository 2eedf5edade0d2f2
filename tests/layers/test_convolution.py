"""Masks, lengths and bad settings of grouped, depthwise and transposed convolution."""

import numpy as np
import pytest
from comparisons import assert_close, randomize

import netkiln as nk


@pytest.mark.parametrize(
    "layer",
    [
        nk.Conv(6, 3, groups=2, stride=2, padding="same"),
        nk.DepthwiseConv(2, multiplier=3),
        nk.ConvTranspose(2, 3, stride=2, padding=1, output_padding=1, groups=2),
        nk.ConvTranspose(3, 4, stride=2, padding="same"),
    ],
    ids=repr,
)
def test_padding_changes_neither_values_nor_gradients(layer, rng):
    model = randomize(nk.Sequential(nk.Input(T=None, C=4), layer, dtype="float64"), rng)

    def results(x):
        y = model(x)
        return y, nk.ops.valid(y), nk.grad((y**2).sum(), list(model.variables.values()))

    x = rng.normal(size=(3, 6, 4))
    valid = np.array([[1, 1, 1, 0, 0, 0], [0, 0, 0, 0, 0, 0], [0, 1, 1, 0, 1, 1]]) > 0
    x[~valid] = np.nan
    step = nk.compile(x="N T C", valid="N T")(lambda x, valid: results(nk.ops.mask(x, valid)))
    y, kept, gradients = step(x, valid)
    with nk.settings(engine="numpy"):
        first, last = (nk.compile(x="N T C")(results)(x[row][valid[row]][None]) for row in (0, 2))
    assert_close(y[kept], np.concatenate([first[0][0], last[0][0]]))
    assert not kept[1].any()
    for gradient, one, other in zip(gradients, first[2], last[2], strict=True):
        assert_close(gradient, one + other)


@pytest.mark.parametrize("padding", ["valid", "same", "causal", ((2, 0), (0, 1))], ids=str)
def test_transposed_convolution_is_the_adjoint_of_convolution(padding, rng):
    settings = {"stride": (2, 3), "padding": padding, "bias": False}
    up = nk.Sequential(nk.Input(H=4, W=3, C=2), nk.ConvTranspose(5, (5, 2), **settings))
    small = rng.normal(size=(4, 3, 2))
    with nk.settings(engine="numpy"):
        spread = up.predict(small)
        source = nk.Input(**dict(zip("HWC", spread.shape)))
        down = nk.Sequential(source, nk.Conv(2, (5, 2), **settings))
        down.weights["conv.kernel"] = up.weights["conv_transpose.kernel"].swapaxes(-1, -2)
        assert (down.predict(spread) * small).sum() == pytest.approx((spread**2).sum(), rel=1e-5)
    assert padding not in ("same", "causal") or spread.shape == (8, 9, 5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nk.Conv(5, 3, groups=2), "5 filters of Conv do not divide into 2 groups"),
        (lambda: nk.Conv(4, 3, groups=2, name="c"), "^c: The 3 channels .* into 2 groups"),
        (lambda: nk.ConvTranspose(4, 3, groups=0), "groups of ConvTranspose .* 0"),
        (lambda: nk.DepthwiseConv(3, multiplier=0), "multiplier of DepthwiseConv .* 0"),
        (lambda: nk.ConvTranspose(4, 3, output_padding=-1), "output_padding of .* -1"),
        (
            lambda: nk.ConvTranspose(4, 3, stride=2, output_padding=(1, 1))(nk.Input(T=5, C=1)),
            r"output_padding needs one value for each of \(T\)",
        ),
        (
            lambda: nk.ConvTranspose(4, 3, stride=(2, 3), output_padding=(1, 2, 1)),
            "output_padding of ConvTranspose needs one value for each",
        ),
        (lambda: nk.ConvTranspose(4, 3, output_padding=1), "output_padding .* below the stride"),
        (lambda: nk.ConvTranspose(4, 3, padding=4, name="c"), "^c: The padding .* leaves nothing"),
    ],
)
def test_bad_settings_and_inputs_are_named(make, message):
    with pytest.raises(nk.Error, match=message):
        make()(nk.Input(T=5, C=3))
