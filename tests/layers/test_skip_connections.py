"""Branches that shrink a variable axis and grow it back meet those that kept it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparisons import assert_close

import netkiln as nk
from netkiln.jit.traced import WithMask


def test_a_u_net_takes_images_of_any_size_that_its_strides_divide(rng):
    pixels = nk.Input(C=2, H=None, W=None)
    coarse = nk.Upsample(2)(nk.MaxPool(2)(pixels))
    model = nk.Model(pixels, nk.Concat(name="skip")(coarse, pixels), dtype="float64")

    @nk.compile(x="N C H? W?")
    def step(x):
        return model(x), nk.grad(nk.ops.sin(model(x)).sum(), x)

    for shape in ((6, 10), (8, 16)):
        x = torch.tensor(rng.normal(size=(3, 2, *shape)), requires_grad=True)
        expected = torch.cat([F.interpolate(F.max_pool2d(x, 2), scale_factor=2), x], 1)
        expected.sin().sum().backward()
        y, gradient = step(x.detach().numpy())
        assert_close(y, expected.detach())
        assert_close(gradient, x.grad)
    with pytest.raises(nk.ShapeError, match=r"^skip: The axis W has the sizes 4 and 5"):
        model.predict(np.ones((2, 6, 5)))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("side", ["right", "left", "anywhere"])
def test_padded_rows_meet_by_their_own_steps(rng, side, order):
    steps = nk.Input(T=None, C=2)
    coarse = nk.ConvTranspose(2, 2, stride=2)(nk.Conv(3, 2, stride=2)(steps))
    model = nk.Model(steps, nk.Multiply()(*[steps, coarse][::order]), seed=0, dtype="float64")
    step = nk.compile(x="N T? C")(lambda x: WithMask(model(x)))

    def padded(lengths):
        valid = np.arange(9) < np.array(lengths)[:, None]
        valid = {"right": valid, "left": valid[:, ::-1]}.get(side, rng.permuted(valid, axis=1))
        return nk.Masked(np.where(valid[..., None], rng.normal(size=(3, 9, 2)), np.nan), valid)

    batch = padded([8, 4, 1])
    *rows, too_short = step(batch).rows()
    for y, x, valid in zip(rows, batch.values, batch.valid):
        assert_close(y, model.predict(x[valid]))
    assert not too_short.size
    with pytest.raises(nk.ShapeError, match=r"The axis T has the sizes (5 and 4|4 and 5)"):
        step(padded([8, 5, 1]))


@pytest.mark.parametrize("merge", [nk.Add(), nk.Concat()])
@pytest.mark.parametrize("branch", [nk.MaxPool(2, padding="same"), nk.Crop(1)])
def test_sizes_that_never_agree_are_refused_while_building(merge, branch):
    steps = nk.Input(T=None, C=2)
    with pytest.raises(nk.ShapeError, match=r"is T and \(*T"):
        merge(steps, branch(steps))
