"""The loss and every gradient of whole networks, from the same weights."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparisons import assert_close, randomize

import netkiln as nk

both_dtypes = pytest.mark.parametrize("dtype", ["float32", "float64"])


def twins_of(model):
    return {name: torch.tensor(w, requires_grad=True) for name, w in model.weights.items()}


def dense(x, weights, name):
    return x @ weights[f"{name}.kernel"] + weights[f"{name}.bias"]


def conv(x, weights, name, **settings):
    kernel = (
        weights[f"{name}.kernel"].permute(3, 2, 0, 1).clone(memory_format=torch.contiguous_format)
    )
    return F.conv2d(x, kernel, weights[f"{name}.bias"], **settings)


def compare(model, loss, x, y, expected_loss):
    weights, trainer = twins_of(model), nk.Trainer(model, loss)
    expected = expected_loss(weights)
    expected.backward()
    gradients = trainer.gradients(x, y)
    assert list(gradients) == list(weights)
    for name, weight in weights.items():
        assert gradients[name].dtype == model.dtype
        assert_close(gradients[name], weight.grad, model.dtype, name)
    assert_close(trainer.step(x, y), expected.item(), model.dtype)


@both_dtypes
@pytest.mark.parametrize(
    ("batch", "sizes"),
    [(1, (1, 100, 3, 17)), (37, (3, 17, 100, 3)), (37, (100, 1, 17, 100)), (1, (17, 3, 1, 3))],
)
def test_dense_classifier(rng, dtype, batch, sizes):
    features, first, second, classes = sizes
    layers = nk.Dense(first, activation="tanh"), nk.Dense(second, activation="elu")
    model = nk.Sequential(nk.Input(C=features), *layers, nk.Dense(classes), seed=0, dtype=dtype)
    x, y = rng.normal(size=(batch, features)).astype(dtype), rng.integers(classes, size=batch)

    def expected(w):
        hidden = F.elu(dense(dense(torch.tensor(x), w, "dense").tanh(), w, "dense_1"))
        return F.cross_entropy(dense(hidden, w, "dense_2"), torch.tensor(y))

    compare(randomize(model, rng), "cross_entropy", x, y, expected)


@both_dtypes
@pytest.mark.parametrize(
    ("batch", "channels", "layout"),
    [
        (37, (1, 17, 3), "HWC"),
        (1, (3, 100, 17), "CHW"),
        (37, (17, 3, 100), "CHW"),
        (1, (100, 1, 3), "HWC"),
    ],
)
def test_convolutional_classifier(rng, dtype, batch, channels, layout):
    sizes = {axis: {"H": 13, "W": 11, "C": channels[0]}[axis] for axis in layout}
    model = nk.Sequential(
        nk.Input(**sizes, dtype="uint8"),
        nk.Rescale(1 / 255, -0.5),
        nk.Conv(channels[1], 3, activation="relu"),
        nk.MaxPool(2),
        nk.Conv(channels[2], (3, 2), stride=2, padding=1, activation="tanh"),
        nk.MeanPool(2, stride=1),
        nk.Dense(17),
        seed=0,
        dtype=dtype,
    )
    x = rng.integers(256, size=(batch, *sizes.values()), dtype="uint8")
    y, channel = rng.integers(17, size=batch), 1 + layout.index("C")

    def expected(w):
        image = torch.tensor(x.astype(dtype)).movedim(channel, 1) / 255 - 0.5
        image = F.max_pool2d(conv(image, w, "conv").relu(), 2)
        image = F.avg_pool2d(conv(image, w, "conv_1", stride=2, padding=1).tanh(), 2, 1)
        logits = dense(image.movedim(1, channel).flatten(1), w, "dense")
        return F.cross_entropy(logits, torch.tensor(y))

    compare(randomize(model, rng), "cross_entropy", x, y, expected)


@both_dtypes
@pytest.mark.parametrize("batch", [1, 37])
def test_shared_layer_and_two_losses(rng, dtype, batch):
    left, right = nk.Input(C=3, name="left"), nk.Input(C=3, name="right")
    tower = nk.Dense(17, activation="relu", name="tower")
    a, b = tower(left), tower(right)
    outputs = {"kind": nk.Dense(3)(nk.Concat()(a, b)), "size": nk.Dense(1)(nk.Add()(a, b))}
    model = nk.Model([left, right], outputs, seed=0, dtype=dtype)
    x = {name: rng.normal(size=(batch, 3)).astype(dtype) for name in ("left", "right")}
    y = {"kind": rng.integers(3, size=batch), "size": rng.normal(size=batch).astype(dtype)}

    def expected(w):
        a, b = (dense(torch.tensor(side), w, "tower").relu() for side in x.values())
        kind = F.cross_entropy(dense(torch.cat([a, b], 1), w, "dense"), torch.tensor(y["kind"]))
        return kind + F.mse_loss(dense(a + b, w, "dense_1")[:, 0], torch.tensor(y["size"]))

    compare(randomize(model, rng), {"size": "mse", "kind": "cross_entropy"}, x, y, expected)


@pytest.mark.parametrize("loss", ["cross_entropy", "mse"])
def test_a_target_for_every_pixel_of_channels_first_images(rng, loss):
    model = nk.Sequential(nk.Input(C=3, H=None, W=5), nk.Conv(4, 2), seed=0, dtype="float64")
    x = rng.normal(size=(2, 3, 4, 5))
    y = rng.normal(size=(2, 4, 3, 4)) if loss == "mse" else rng.integers(4, size=(2, 3, 4))
    peer = F.mse_loss if loss == "mse" else F.cross_entropy
    compare(model, loss, x, y, lambda w: peer(conv(torch.tensor(x), w, "conv"), torch.tensor(y)))
    with pytest.raises(nk.ShapeError, match="output has 3 along H, but the target has 2"):
        nk.Trainer(model, loss).step(x, y[..., :2, :])


def test_fit_with_adam_follows_pytorch(rng):
    layers = nk.Dense(17, activation="relu"), nk.Dense(3)
    model = nk.Sequential(nk.Input(C=5), *layers, seed=0, dtype="float64")
    x, y, weights = rng.normal(size=(37, 5)), rng.integers(3, size=37), twins_of(model)
    peer, losses = torch.optim.Adam(weights.values(), 0.01), [0.0] * 10
    for epoch in range(10):
        for xb, yb in zip(torch.tensor(x).split(10), torch.tensor(y).split(10)):
            loss = F.cross_entropy(
                dense(dense(xb, weights, "dense").relu(), weights, "dense_1"), yb
            )
            peer.zero_grad(), loss.backward(), peer.step()
            losses[epoch] += loss.item() * len(xb) / len(x)
    trainer = nk.Trainer(model, "cross_entropy", nk.optim.adam(0.01))
    assert_close(trainer.fit(x, y, epochs=10, batch_size=10, shuffle=False)["loss"], losses)
    for name, weight in weights.items():
        assert_close(model.weights[name], weight.detach(), what=name)


def test_cross_entropy_of_large_and_of_forbidden_logits():
    @nk.compile(logits="N C", labels="N")
    def step(logits, labels):
        losses = nk.losses.cross_entropy(logits, labels, reduce=False)
        return losses, nk.grad(losses.sum(), logits)

    logits = np.float32([[1, 2, 3], [1e6, 1e6 + 1, -1e6], [0, -np.inf, 1], [-1e4, 0, 0]])
    labels, twin = np.array([2, 0, 2, 0]), torch.tensor(logits, requires_grad=True)
    expected = F.cross_entropy(twin, torch.tensor(labels), reduction="none")
    expected.sum().backward()
    losses, gradient = step(logits, labels)
    np.testing.assert_allclose(losses, expected.detach(), rtol=1e-5)
    assert_close(gradient, twin.grad, "float32")
