"""Models that use all that a file must keep, and a user's classes for them."""

from dataclasses import dataclass

import numpy as np

import netkiln as nk


@dataclass(frozen=True)
class ramp:
    step: float

    def __call__(self, rng, shape):
        return self.step * np.arange(np.prod(shape)).reshape(shape)


@dataclass(frozen=True)
class Counting(nk.Layer):
    """It has a sub-layer, integer state, and an initializer that no pickle could hold."""

    inner: nk.Layer

    def forward(self, scope, x):
        gain = scope.weight("gain", lambda rng, shape: rng.normal(size=shape), C=x.size("C"))
        count = scope.state("count", 3, dtype="int64")
        return scope.layer("inner", self.inner)(x * gain) + count.astype(x.dtype)


def tangled(own=False):
    """Shared layers, a named and an unnamed nested model, two cuts, state and frozen weights."""
    body = nk.Sequential(
        nk.Input(C=3),
        nk.Dense(3, activation=nk.ops.tanh, init=nk.init.uniform(-1, 1)),
        nk.BatchNorm(),
        nk.Dense(3, name="top"),
        seed=1,
    )
    eyes = nk.Sequential(
        nk.Input(H=4, W=4, C=1, dtype="uint8"),
        nk.Rescale(1 / 255),
        nk.Conv(2, 3, padding=(1, (0, 1))),
        nk.Compose(nk.MaxPool(2), nk.Compose(nk.ReLU()), nk.Dense(3)),
        name="eyes",
        seed=2,
    )
    series, image = nk.Input(T=None, C=2), nk.Input(H=4, W=4, C=1, dtype="uint8", name="pixels")
    shared = nk.Dense(3, name="shared")
    last = shared(nk.LastStep()(nk.Conv(3, 2)(series)))
    joined = nk.Concat()(body.cut("top")(last), body.cut("dense")(shared(eyes(image))))
    head = Counting(nk.Dense(2, init=ramp(0.1))) if own else nk.Dense(2)
    model = nk.Model({"series": series, "image": image}, {"y": head(joined), "last": last}, seed=3)
    rng = np.random.default_rng(0)
    for name, weight in model.weights.items():
        model.weights[name] = rng.uniform(0.2, 1, weight.shape) if weight.ndim else 7
    model.freeze("eyes")
    return model


TANGLED_INPUT = {
    "series": np.linspace(-1, 1, 16).reshape(2, 4, 2),
    "image": np.arange(32).reshape(2, 4, 4, 1) * 8,
}


def small():
    return nk.Sequential(nk.Input(C=3), nk.Dense(4, activation="relu"), nk.Dense(2), seed=0)


def predictions(model, x):
    """On the NumPy engine, which costs no compilation."""
    with nk.settings(engine="numpy"):
        return model.predict(x)


def assert_same_model(found, expected, x):
    assert type(found) is type(expected) and found.dtype == expected.dtype
    assert found.summary() == expected.summary()
    assert list(found.weights) == list(expected.weights)
    for name, variable in expected.variables.items():
        twin = found.variables[name]
        assert twin is not variable and type(twin) is type(variable) and twin.type == variable.type
        assert getattr(twin, "frozen", None) == getattr(variable, "frozen", None)
        assert twin.numpy().tobytes() == variable.numpy().tobytes()
    np.testing.assert_equal(predictions(found, x), predictions(expected, x))
