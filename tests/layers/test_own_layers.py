"""Layers as users write them."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from comparisons import assert_close

import netkiln as nk
from benchmarks.properties import Manhattan


@dataclass(frozen=True)
class Center(nk.Layer):
    def forward(self, scope, x):
        mean = scope.state("mean", C=x.size("C"))
        if scope.training:
            mean.set(0.5 * mean.value + 0.5 * x.mean("N"))
        return x - mean


@dataclass(frozen=True)
class Chain(nk.Layer):
    parts: tuple[nk.Layer, ...]

    def forward(self, scope, x):
        for index, part in enumerate(self.parts):
            x = scope.layer(f"part{index}", part)(x)
        return x


@dataclass(frozen=True)
class Inline(nk.Layer):
    function: object

    def forward(self, scope, x):
        return self.function(scope, x)


def test_manhattan_matches_pytorch(rng):
    model = nk.Sequential(nk.Input(C=7), nk.Dense(17), Manhattan(5), seed=0)
    x, y = rng.normal(size=(37, 7)), rng.integers(5, size=37)
    weights = {name: torch.tensor(w, requires_grad=True) for name, w in model.weights.items()}
    hidden = torch.tensor(x).float() @ weights["dense.kernel"] + weights["dense.bias"]
    distances = torch.cdist(hidden, weights["manhattan.centers"].T, p=1)
    torch.nn.functional.cross_entropy(distances, torch.tensor(y)).backward()
    assert_close(model.predict(x), distances.detach(), "float32")
    gradients = nk.Trainer(model, "cross_entropy").gradients(x, y)
    for name, weight in weights.items():
        assert_close(gradients[name], weight.grad, "float32", name)


def test_manhattan_stores_no_difference_of_every_example_and_center():
    n, c, k = 64, 96, 128
    trainer = nk.Trainer(nk.Sequential(nk.Input(C=4), nk.Dense(c), Manhattan(k)), "cross_entropy")
    explanation = trainer.explain(np.ones((n, 4)), np.zeros(n, int))
    assert explanation.workspace_bytes < n * c * k  # less than even a byte for each


def test_state_changes_in_training_steps_alone():
    model = nk.Sequential(nk.Input(C=2), Center(), nk.Dense(1), seed=0)
    trainer, x, y = nk.Trainer(model, "mse"), [[2.0, 4], [6, 8]], [0.0, 1]
    model.predict(x), trainer.evaluate(x, y), trainer.explain(x, y)
    assert list(trainer.gradients(x, y)) == ["dense.kernel", "dense.bias"]
    assert model.weights["center.mean"].tolist() == [0, 0]
    trainer.step(x, y)
    assert model.weights["center.mean"].tolist() == [2, 3]
    assert model.summary().endswith("5 weights: 3 trainable, 2 state")


def test_a_weight_that_only_training_needs_is_made():
    layer = Inline(lambda scope, x: x * scope.weight("noise", 1) if scope.training else x)
    assert list(nk.Sequential(nk.Input(C=2), layer).weights) == ["inline.noise"]


def test_sub_layers_are_named_after_their_parent_and_share_by_identity():
    shared = nk.Dense(3, bias=False)
    chain = Chain([shared, nk.Dense(3, bias=False), Chain([shared])])
    model = nk.Sequential(nk.Input(C=3), chain, shared, seed=0)
    assert list(model.weights) == ["chain.part0.kernel", "chain.part1.kernel"]
    a, b = model.weights.values()
    assert_close(model.predict(np.eye(3)), a @ b @ a @ a, "float32")


def test_a_sub_layer_made_inside_forward_keeps_its_weights():
    layer = Inline(lambda scope, x: scope.layer("query", nk.Dense(2, bias=False))(x))
    model = nk.Sequential(nk.Input(C=2), layer, layer, seed=0)
    kernel = model.weights["inline.query.kernel"]
    assert_close(model.predict(np.eye(2)), kernel @ kernel, "float32")


def test_a_model_is_a_sub_layer_on_its_own_weights():
    inner = nk.Sequential(nk.Input(C=2), nk.Dense(2))
    outer = nk.Sequential(nk.Input(C=2), Chain([inner]))
    assert outer.variables["chain.part0.dense.kernel"] is inner.variables["dense.kernel"]
    with pytest.raises(nk.UsageError, match=r"^inline: .*scope\.layer"):
        nk.Sequential(nk.Input(C=2), Inline(lambda scope, x: inner(x)))


def test_several_outputs_and_a_batch_axis_that_is_not_first():
    source = nk.Input(C=2)
    flipped, negated = Inline(lambda scope, x: (x.transpose("C", "N"), -x))(source)
    a, b = nk.Model(source, [flipped, negated]).predict([[1, 2], [3, 4], [5, 6]])
    assert a.tolist() == (-b).tolist() == [[1, 2], [3, 4], [5, 6]]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda scope, x: None, "forward must return a tensor"),
        (lambda scope, x: x if x.sum() > 0 else -x, r"nk\.ops\.where"),
        (lambda scope, x: nk.Dense(2)(x), r"scope\.layer"),
        (lambda scope, x: scope.weight("w", C=0), "C of 'w' must be a whole number"),
        (lambda scope, x: scope.weight("w", C=2) + scope.weight("w", C=3), r"C=2.*C=3"),
        (lambda scope, x: scope.weight("w") + scope.state("w"), "both a weight and a state"),
        (lambda scope, x: scope.layer("a", nk.ReLU())(x, x), r"takes the inputs \(x\), but got 2"),
        (lambda scope, x: scope.layer("a", nk.ReLU)(x), r"Write ReLU\("),
        (lambda s, x: s.layer("a", nk.ReLU())(s.layer("a", nk.Tanh())(x)), "both named 'a'"),
    ],
)
def test_a_mistake_in_forward_names_the_layer(function, message):
    with pytest.raises(nk.Error, match=rf"^mine(\.a)?: .*{message}"):
        nk.Sequential(nk.Input(C=2), Inline(function, name="mine"))


def test_a_weight_cannot_appear_after_the_model_is_built():
    names = ["early"]
    model = nk.Sequential(nk.Input(C=2), Inline(lambda scope, x: x * scope.weight(names[0])))
    names[0] = "late"
    with pytest.raises(nk.UsageError, match="'late' was not asked for when the model was built"):
        model.predict([1, 2])


@dataclass(frozen=True)
class Holder(nk.Layer):
    value: object


@dataclass(frozen=True)
class HoldingPlugin(nk.optim.Plugin):
    value: object


@dataclass
class Options:
    value: object


class Undeclared(nk.Layer):
    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize("kind", [Holder, HoldingPlugin, Undeclared])
@pytest.mark.parametrize(
    "make",
    [
        lambda n: np.array([np.nan, n]),
        lambda n: np.zeros((n, 2 // n)),
        lambda n: np.array([None, [n]], object),
        lambda n: {"sizes": [np.full(2, n)]},
        lambda n: {n},
        lambda n: bytearray([n]),
        lambda n: Options(np.full(2, n)),
        lambda n: Holder(np.full(2, n)),
    ],
)
def test_layers_and_plugins_compare_and_hash_by_whatever_they_hold(kind, make):
    first, twin, other = kind(make(1)), kind(make(1)), kind(make(2))
    assert first == twin and hash(first) == hash(twin)
    assert first != other and len({first, twin, other}) == 2


def test_equality_goes_by_class_and_name_too_and_a_model_by_identity():
    assert Holder(1) != Holder(1, name="a") and Holder(1) != Manhattan(1)
    model = nk.Sequential(nk.Input(C=1))
    assert Holder(model) == Holder(model) != Holder(model.copy())


def test_a_subclass_that_declares_a_setting_again_keeps_its_check():
    @dataclass(frozen=True)
    class Narrow(nk.Dense):
        units: int = 2

    assert Narrow().units == 2
    with pytest.raises(nk.UsageError, match="units of Narrow must be a whole number"):
        Narrow(0)
