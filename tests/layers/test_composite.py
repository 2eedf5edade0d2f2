from dataclasses import dataclass

import numpy as np
import pytest
from comparisons import assert_close, assert_same_weights

import netkiln as nk


@dataclass(frozen=True)
class Tally(nk.Layer):
    """Adds the sum of its input to its state, and that state to its input."""

    def forward(self, scope, x):
        total = scope.state("total", C=x.size("C"))
        before = total.value
        if scope.training:
            total.set(before + x.sum("N"))
        return x + before


def test_compose_nests_and_names_its_parts(rng):
    shared = nk.Dense(2)
    inner = nk.Compose(nk.Compose(), shared, nk.Rescale(2, 1), name="inner")
    model = nk.Sequential(nk.Input(C=2), nk.Compose(inner, nk.Dense(2, bias=False), shared))
    names = ["compose.inner.dense.kernel", "compose.inner.dense.bias", "compose.dense.kernel"]
    assert list(model.weights) == names
    x, (first, _, second) = rng.normal(size=(3, 2)), model.weights.values()
    assert_close(model.predict(x), (x @ first * 2 + 1) @ second @ first, "float32")


def test_a_model_in_a_compose_brings_its_weights_and_its_dtype():
    nested = nk.Sequential(nk.Input(C=2), nk.Dense(2), dtype="float64")
    model = nk.Sequential(nk.Input(C=2), nk.Compose(nested, nk.Dense(1)))
    assert model.variables["compose.dense.kernel"] is nested.variables["dense.kernel"]
    assert {x.dtype for x in model.variables.values()} == {"float64"}


def test_an_empty_compose_is_the_identity():
    a, b = nk.Input(C=1, dtype="int32"), nk.Input(T=None)
    assert nk.Compose().output_type(a, b) == (a.type, b.type)
    assert nk.Sequential(a, nk.Compose()).predict([[7]]).tolist() == [[7]]


def test_output_type():
    video = nk.TensorType(("N", "T", "H", "W"), (None, None, 6, 8), "uint8")
    frames = nk.Compose(nk.FoldTime(), nk.Conv(3, 3), nk.Flatten(), nk.UnfoldTime())
    assert frames.output_type(video) == nk.TensorType(("N", "T", "C"), (None, None, 72))
    model = nk.Sequential(nk.Input(C=2), nk.Dense(5), dtype="float64")
    assert repr(model.output_type(nk.Input(T=4, C=2))) == "float64(N, T=4, C=5)"
    with pytest.raises(nk.UsageError, match=r"takes an nk\.TensorType"):
        frames.output_type((6, 8))


def test_recompute_changes_no_name_draw_state_or_update(rng):
    x, y = rng.normal(size=(8, 3)), rng.normal(size=(8, 3))

    def trained(wrap):
        shared = nk.Dense(3, activation="tanh")
        block = nk.Compose(nk.Dense(3), nk.Dropout(0.5), Tally(), nk.Tanh(), name="block")
        nested = nk.Sequential(nk.Input(C=3), nk.Dense(3, name="head"), seed=1, dtype="float64")
        layers = wrap(shared), wrap(wrap(block)), nk.Dropout(0.2), shared, wrap(nested)
        model = nk.Sequential(nk.Input(C=3), *layers, seed=0)
        trainer = nk.Trainer(model, loss="mse", optimizer=nk.optim.sgd(0.1), seed=0)
        return [trainer.step(x, y) for _ in range(3)], model.weights

    (losses, weights), (expected_losses, expected) = trained(nk.Recompute), trained(lambda x: x)
    assert_close(losses, expected_losses)
    assert list(weights) == list(expected) and "block.tally.total" in weights
    for name in expected:
        assert_close(weights[name], expected[name], what=name)


def test_recompute_keeps_the_names_of_sub_layers():
    def weights(layer):
        return nk.Sequential(nk.Input(C=2), nk.Compose(layer, nk.Dense(1)), seed=0).weights

    assert_same_weights(weights(nk.Recompute(nk.Dense(2))), weights(nk.Dense(2)))
    assert "compose.wide.bias" in weights(nk.Recompute(nk.Dense(2), name="wide"))


def test_recompute_lowers_the_workspace():
    def workspace(wrap):
        blocks = [nk.Compose(nk.Dense(256, activation="tanh"), nk.Dense(8)) for _ in range(6)]
        model = nk.Sequential(nk.Input(C=8), *map(wrap, blocks), seed=0)

        @nk.compile(x="N C")
        def step(x):
            return nk.grad(model(x).sum(), list(model.variables.values()))

        with nk.settings(engine="native"):
            return step.explain(np.ones((512, 8), "float32")).workspace_bytes

    assert workspace(nk.Recompute) < workspace(lambda x: x) / 2
