from dataclasses import dataclass

import jax
import numpy as np
import optax
import pytest
import torch
from comparisons import assert_close, assert_same_weights

import netkiln as nk
from netkiln import optim
from netkiln.optim import LearningRate, Only, Optimizer, Plugin, recipes
from netkiln.serialization import from_json, to_json

SHAPES = {"wide": (3, 17), "tall": (6, 2), "bias": (5,), "scalar": ()}


def bound(optimizer, values, dtype="float64"):
    weights = {
        k: nk.Weight(x, ["", "C", "K C"][np.ndim(x)], dtype=dtype) for k, x in values.items()
    }
    return weights, optimizer.bind(weights)


def trained(optimizer, start, gradients):
    weights, updater = bound(optimizer, start)
    for gradient in gradients:
        updater.apply(gradient)
    return {name: weight.numpy() for name, weight in weights.items()}


def draws(rng, count):
    """First weights, with a bias of zeros, and gradients of very different sizes."""
    start, *gradients = (
        {name: rng.normal(0, scale, shape) for name, shape in SHAPES.items()}
        for scale in (1, *10 ** rng.uniform(-3, 1, count))
    )
    return start | {"bias": np.zeros(5)}, gradients


def in_torch(kind, *arguments, **options):
    def run(start, gradients):
        weights = {name: torch.tensor(x) for name, x in start.items()}
        peer = kind(weights.values(), *arguments, **options)
        for gradient in gradients:
            for name, weight in weights.items():
                weight.grad = torch.tensor(gradient[name])
            peer.step()
        return weights

    return run


def in_optax(peer):
    def step(carry, gradient):
        updates, state = peer.update(gradient, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    def run(start, gradients):
        with jax.enable_x64():
            stacked = {name: np.stack([x[name] for x in gradients]) for name in start}
            start = jax.tree.map(jax.numpy.asarray, start)
            return jax.lax.scan(step, (start, peer.init(start)), stacked)[0][0]

    return run


def on_means_of_three(peer):
    def run(start, gradients):
        triples = zip(gradients[::3], gradients[1::3], gradients[2::3])
        return peer(start, [{k: (a[k] + b[k] + c[k]) / 3 for k in start} for a, b, c in triples])

    return run


T = torch.optim
SGD = LearningRate(0.1)
PEERS = {
    "momentum": (optim.sgd(0.1, momentum=0.8), in_torch(T.SGD, 0.1, 0.8)),
    "nesterov": (
        optim.sgd(0.1, momentum=0.9, nesterov=True),
        in_torch(T.SGD, 0.1, 0.9, nesterov=True),
    ),
    "adagrad": (optim.adagrad(), in_torch(T.Adagrad)),
    "adagrad from a start": (
        Optimizer(optim.Adagrad(1e-3, 0.1), SGD),
        in_torch(T.Adagrad, 0.1, eps=1e-3, initial_accumulator_value=0.1),
    ),
    "rmsprop": (optim.rmsprop(), in_torch(T.RMSprop)),
    "centered rmsprop": (
        optim.rmsprop(decay=0.9, momentum=0.5, centered=True),
        in_torch(T.RMSprop, alpha=0.9, momentum=0.5, centered=True),
    ),
    "adadelta": (optim.adadelta(), in_torch(T.Adadelta)),
    "adam with l2": (Optimizer(optim.L2(0.1), optim.adam()), in_torch(T.Adam, weight_decay=0.1)),
    "adamw": (optim.adamw(), in_torch(T.AdamW)),
    "amsgrad": (optim.amsgrad(beta2=0.9), in_torch(T.Adam, betas=(0.9, 0.9), amsgrad=True)),
    "adamax": (optim.adamax(), in_torch(T.Adamax)),
    "nadam": (optim.nadam(), in_optax(optax.nadam(2e-3))),
    "lion": (optim.lion(0.01), in_optax(optax.lion(0.01))),
    "lamb": (optim.lamb(0.01, weight_decay=0.1), in_optax(optax.lamb(0.01, weight_decay=0.1))),
    "lars": (
        optim.lars(weight_decay=0.1, schedule=optim.Linear(128)),
        in_optax(optax.lars(lambda n: 1 - n / 128, weight_decay=0.1)),
    ),
    "muon": (
        optim.muon(0.02, weight_decay=0.1),
        in_optax(optax.contrib.muon(0.02, weight_decay=0.1, adam_weight_decay=0.1)),
    ),
    "clip value": (
        Optimizer(optim.ClipValue(0.5), optim.Scale(-0.1)),
        in_optax(optax.chain(optax.clip(0.5), optax.scale(0.1))),
    ),
    "accumulate": (
        Optimizer(optim.Accumulate(3), optim.ClipGlobalNorm(1), optim.adam(0.1), optim.Linear(64)),
        on_means_of_three(
            in_optax(
                optax.chain(
                    optax.clip_by_global_norm(1),
                    optax.adam(0.1),
                    optax.scale_by_schedule(lambda n: 1 - n / 64),
                )
            )
        ),
    ),
}


@pytest.mark.parametrize("case", PEERS)
def test_a_hundred_steps_follow_pytorch_or_optax(rng, case):
    (optimizer, peer), (start, gradients) = PEERS[case], draws(rng, 100)
    actual, expected = trained(optimizer, start, gradients), peer(start, gradients)
    for name in start:
        assert_close(actual[name], expected[name], what=name)


@pytest.fixture
def interpreted():
    """For what does not depend on the engine, and is not worth a compilation."""
    with nk.settings(engine="numpy"):
        yield


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (optim.sgd(0.1), [0.979, -2.102]),
        (optim.sgd(0.1, momentum=0.9), [0.8926, -2.111]),
        (optim.sgd(0.1, momentum=0.9, nesterov=True), [0.88234, -2.2019]),
        (optim.adagrad(0.1), [0.9494424, -1.9903371]),
        (optim.rmsprop(0.1), [0.4981286, -1.9043210]),
        (optim.adadelta(0.1), [0.9999162, -2.0000935]),
        (optim.adam(0.1), [0.8190222, -1.9654808]),
        (optim.adamw(0.1), [0.8162936, -1.9596501]),
        (optim.amsgrad(0.1), [0.8190427, -1.9654675]),
        (optim.adamax(0.1), [0.8431003, -1.9476007]),
        (optim.nadam(0.1), [0.8319547, -1.9633440]),
        (optim.lion(0.1), [0.8997300, -2.0994101]),
        (optim.lamb(0.1), [0.5819446, -2.1252918]),
        (optim.lars(0.1), [0.9999500, -1.9998977]),
    ],
)
def test_three_steps_with_the_defaults(interpreted, optimizer, expected):
    gradients = [{"w": x} for x in ([0.5, -1], [0.01, 2], [-0.3, 0.02])]
    actual = trained(optimizer, {"w": [1, -2]}, gradients)["w"]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-7)


def test_one_step_of_muon(interpreted):
    actual = trained(optim.muon(0.1), {"w": np.zeros((2, 2))}, [{"w": np.diag([3, 4])}])["w"]
    np.testing.assert_allclose(actual, np.diag([-0.072288, -0.111920]), atol=1e-6)


@pytest.mark.parametrize(
    ("plugins", "expected"),
    [
        ((optim.L2(0.1), optim.Adam(), SGD), 0.9),
        ((optim.Adam(), optim.WeightDecay(0.1), SGD), 0.89),
        ((optim.Adam(), SGD, optim.WeightDecay(0.1)), 0.8),
        ((SGD, optim.Adam()), 0.9),
    ],
)
def test_the_order_of_plugins_matters(interpreted, plugins, expected):
    actual = trained(Optimizer(*plugins), {"w": 1}, [{"w": 0.5}])["w"]
    assert actual == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("plugin", "a", "b"),
    [
        (optim.ClipValue(2), [2, 2], [2]),
        (optim.ClipNorm(2), [1.2, 1.6], [2]),
        (optim.ClipNorm(6), [3, 4], [6]),
        (optim.ClipGlobalNorm(2), [6 / 13, 8 / 13], [24 / 13]),
        (optim.L1(0.5), [2.5, 4], [12.5]),
        (Only("a", optim.ClipGlobalNorm(2)), [1.2, 1.6], [12]),
        (Only("*", Only("b", optim.Scale(2)), optim.Scale(3)), [9, 12], [72]),
    ],
)
def test_deltas_by_hand(plugin, a, b):
    start = {"a": [-7.0, 0.0], "b": [2.0]}
    actual = trained(Optimizer(plugin), start, [{"a": [3, 4], "b": [12]}])
    assert_close(start["a"] - actual["a"], a)
    assert_close(start["b"] - actual["b"], b)


def test_a_step_that_is_not_finite_is_as_if_it_never_was(rng):
    start, gradients = draws(rng, 6)
    chain = optim.adamw(0.1, schedule=optim.Cosine(6)), optim.Average()
    optimizer = Optimizer(optim.SkipNonFinite(), *chain)
    (weights, updater), (twins, undisturbed) = (bound(optimizer, start) for _ in range(2))
    for gradient, bad in zip(gradients, [np.nan, np.inf, -np.inf] * 2):
        updater.apply(gradient | {"bias": [0, 0, 0, 0, bad]})
        updater.apply(gradient)
        undisturbed.apply(gradient)
    assert updater.state[":count"].numpy() == 6
    assert_same_weights(values(weights | updater.state), values(twins | undisturbed.state))


def values(variables):
    return {name: x.numpy() for name, x in variables.items()}


@pytest.mark.parametrize("decay", [0.8, None])
def test_the_average_stands_in_for_the_weights_inside_a_block(rng, decay):
    start, gradients = draws(rng, 10)
    optimizer = Optimizer(optim.Average(decay), optim.Accumulate(2), optim.adam(0.1))
    weights, updater = bound(optimizer, start)
    with updater.averaged():
        assert_same_weights(values(weights), start)
    history = [(updater.apply(gradient), values(weights))[1] for gradient in gradients][1::2]
    weights["tall"].frozen = True
    with pytest.raises(KeyboardInterrupt), updater.averaged():
        inside = values(weights)
        raise KeyboardInterrupt
    assert_same_weights(values(weights), history[-1])
    for name in start:
        mean = np.average([x[name] for x in history], 0, (decay or 1) ** np.arange(5)[::-1])
        assert_close(inside[name], history[-1][name] if name == "tall" else mean)


EVERY_CHAIN = {name: recipe(0.1) for name, recipe in recipes.NAMED.items()} | {
    "decay and momentum": Optimizer(optim.L1(0.1), optim.L2(0.1), optim.Momentum(), SGD),
    "gates": Optimizer(optim.SkipNonFinite(), optim.Accumulate(2), optim.adamw(), optim.Average()),
    "only": Optimizer(
        Only("wide", optim.ClipGlobalNorm(1), optim.adamw(0.1, weight_decay=0.1)),
        optim.WarmUp(2, optim.StepDecay([3, 5])),
        optim.Plateau(),
    ),
}


@pytest.mark.parametrize("case", EVERY_CHAIN)
def test_a_frozen_weight_and_its_slots_keep_their_bits(interpreted, rng, case):
    start, gradients = draws(rng, 8)
    weights, updater = bound(EVERY_CHAIN[case], start, "float32")
    for gradient in gradients[:3]:
        updater.apply(gradient)
    weights["wide"].frozen = True
    own = {k: x for k, x in (weights | updater.state).items() if k.startswith("wide")}
    before, other = values(own), weights["tall"].numpy()
    for gradient in gradients[3:]:
        updater.apply(gradient)
    assert_same_weights(values(own), before)
    assert (weights["tall"].numpy() != other).all()


@pytest.mark.parametrize("case", EVERY_CHAIN)
def test_the_chain_and_its_state_are_all_that_a_run_needs_to_resume(interpreted, rng, case):
    start, gradients = draws(rng, 8)
    weights, updater = bound(EVERY_CHAIN[case], start)
    for gradient in gradients[:3]:
        updater.apply(gradient)
    weights, resumed = bound(from_json(to_json(updater.optimizer)), values(weights))
    assert list(resumed.state) == list(updater.state)
    for key, variable in updater.state.items():
        resumed.state[key].assign(variable.numpy())
    for gradient in gradients[3:]:
        resumed.apply(gradient)
    assert_same_weights(values(weights), trained(EVERY_CHAIN[case], start, gradients))


def test_the_keys_of_the_state_never_change():
    optimizer = Optimizer(Only("w", optim.adamw(schedule=optim.Cosine(9))), optim.Plateau())
    expected = "w:step w:0.0.0.mean w:0.0.0.square :0.0.1.strength :0.0.2.rate :count"
    expected += " :1.best :1.waited :1.factor"
    assert list(bound(optimizer, {"w": 1})[1].state) == expected.split()


def test_a_frozen_batch_norm_keeps_its_statistics_in_an_existing_step(rng):
    model = nk.Sequential(nk.Input(C=3), nk.BatchNorm(name="norm"), nk.Dense(1, name="head"))
    updater = optim.adamw(0.1, weight_decay=0.1).bind(model, concurrent=True)
    step = nk.compile(x="N C")(lambda x: updater.minimize((model(x, training=True) ** 2).mean()))
    step(rng.normal(2, 3, (8, 3)))
    model.freeze("norm")
    before = dict(model.weights)
    step(rng.normal(2, 3, (8, 3)))
    changed = {name for name, x in model.weights.items() if (x != before[name]).any()}
    assert changed == {"head.kernel", "head.bias"}


def test_binding_does_not_depend_on_what_is_frozen():
    weights, updater = bound(EVERY_CHAIN["only"], {"wide": [1], "other": [1]})
    weights["wide"].frozen = True
    assert list(updater.optimizer.bind(weights).state) == list(updater.state)
    with pytest.raises(nk.Error, match="concurrent=True"):
        Optimizer(optim.Adam(), optim.ClipGlobalNorm(1)).bind(weights, concurrent=True)


@pytest.mark.parametrize("name", ["adam", "adamw", "rmsprop", "adagrad", "lion", "lamb", "muon"])
@pytest.mark.parametrize(
    "early",
    [optim.LearningRate(1e-4), optim.Only("a", optim.Scale(10)), optim.WarmUp(9, start=0.1)],
)
def test_a_rate_ahead_of_a_rule_that_would_cancel_it_applies_at_the_end(interpreted, name, early):
    rule, start = getattr(optim, name)(0.5), {"a": 1, "b": 2}
    gradients = [{"a": 0.5, "b": -2}, {"a": -1, "b": 3}]
    ahead, behind = (
        trained(Optimizer(*x), start, gradients) for x in [(early, rule), (rule, early)]
    )
    for key in start:
        assert ahead[key] == pytest.approx(behind[key])
    assert ahead["a"] != trained(rule, start, gradients)["a"]


@pytest.mark.parametrize(
    ("loss", "examples", "expected"),
    [
        (lambda squares, w: squares.mean(), None, 2),
        (lambda squares, w: squares.mean("N").sum(), None, 2),
        (lambda squares, w: squares.mean("N").mean("C"), None, 2),
        (lambda squares, w: 0.01 * (w**2).mean() + squares.mean(), None, 2),
        (lambda squares, w: squares.sum() / 2, None, 2),
        (lambda squares, w: squares.mean(), 1, 3),
    ],
)
def test_accumulate_counts_the_rows_in_a_step_of_ones_own(interpreted, loss, examples, expected):
    weight = nk.Weight([0.0], "C")
    updater = Optimizer(optim.Accumulate(3), optim.sgd(0.5)).bind(weight)

    @nk.compile(y="N")
    def step(y):
        updater.minimize(loss((weight - y) ** 2, weight), examples=examples)

    step(np.ones(3)), step(np.array([5.0]))
    assert weight.numpy() == 0
    updater.flush()
    assert weight.numpy() == pytest.approx(expected)


def kernels_of(model, optimizer):
    with nk.settings(engine="native"):
        trainer = nk.Trainer(model, "mse", optimizer)
        return trainer.explain(np.ones((32, 48)), np.ones((32, 16))).kernels


def test_the_gradient_of_a_frozen_layer_is_not_computed():
    model = nk.Sequential(nk.Input(C=48), nk.Dense(512, name="body"), nk.Dense(16))
    product = 2 * 32 * 48 * 512
    everything = sum(x.flops for x in kernels_of(model, optim.sgd()))
    model.freeze("body")
    assert product < sum(x.flops for x in kernels_of(model, optim.sgd())) < 2 * product < everything


@dataclass(frozen=True)
class Squash(Plugin):
    def delta(self, delta, update):
        last = update.slot("last")
        return last.set(nk.ops.tanh(delta + 0.5 * last))


def test_a_plugin_of_ones_own_joins_the_kernel_of_the_built_in_ones():
    model = nk.Sequential(nk.Input(C=48), nk.Dense(16, bias=False))
    built_in = kernels_of(model, optim.adamw())
    own = kernels_of(model, Optimizer(optim.Adam(), Squash(), optim.WeightDecay(0.01), SGD))
    (fused,) = (x for x in own if "Squash" in x.origin)
    assert len(own) == len(built_in)
    assert all(name in fused.origin for name in ("Adam", "optimizer"))


def test_a_chain_under_a_condition_is_still_one_pass():
    model = nk.Sequential(nk.Input(C=48), nk.Dense(16, bias=False))
    kernels = kernels_of(model, Optimizer(optim.SkipNonFinite(), optim.adam()))
    assert sum("updates 3 in place" in x.work for x in kernels) == 1


def test_moments_that_decay_for_long_never_become_subnormal():
    weights, updater = bound(optim.adam(), {"w": np.ones(20)}, "float32")
    with nk.settings(engine="native"):
        for gradient in [0.01] + [0] * 1000:
            updater.apply({"w": np.full(20, gradient)})
    assert not updater.state["w:0.mean"].numpy().any()
    assert (weights["w"].numpy() < 1).all()


def test_gradients_apply_inside_a_step_by_axis_name():
    weights, updater = bound(optim.sgd(1), {"w": np.zeros((2, 2))}, "float32")
    nk.compile(g="C K")(lambda g: updater.apply({"w": g}))([[1, 2], [3, 4]])
    np.testing.assert_array_equal(weights["w"].numpy(), [[-1, -3], [-2, -4]])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"c": [1, 1]}, "Unknown weight 'c'"),
        ({"{b}": [1]}, r"'{b}' must have the shape \(2,\), but has the shape \(1,\)"),
        ({"{b}": ["x", "y"]}, "'{b}' must hold real numbers"),
        ({"{b}": [1, np.nan]}, "'{b}' holds nan.*SkipNonFinite"),
    ],
)
def test_a_bad_gradient_changes_nothing(bad, message):
    weights, updater = bound(optim.adam(), {"a": [1, 2], "{b}": [3, 4]})
    before = values(weights | updater.state)
    with pytest.raises(nk.Error, match=message):
        updater.apply({"a": [1, 1]} | bad)
    assert_same_weights(values(weights | updater.state), before)


def updater_of(*plugins):
    return bound(Optimizer(*plugins), {"w": 1})[1]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: updater_of(Only("v*", SGD)), r"Only: No weight matches 'v\*'.* 'w'"),
        (lambda: Only(SGD), "pattern and then plugins"),
        (lambda: Only("w", optim.Adam), "made of plugins"),
        (lambda: optim.Accumulate(0), "count of Accumulate .* from 1 up"),
        (lambda: optim.Momentum(0.9, "yes"), "nesterov of Momentum must be True or False"),
        (lambda: optim.sgd(nesterov=True), "needs a momentum"),
        (lambda: optim.adamw(weight_decay=-1), "weight_decay .* from 0 up"),
        (lambda: optim.ClipNorm(float("nan")), "limit of ClipNorm"),
        (lambda: updater_of(SGD, SGD).rate, "uses 2. Assign to ':0.rate', ':1.rate'"),
        (lambda: updater_of(SGD).apply([1]), "dict of gradients by the names 'w'"),
        (lambda: updater_of(SGD).averaged().__enter__(), "needs an Average"),
        (lambda: updater_of(optim.Average(), optim.Average()).averaged().__enter__(), "has two"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(nk.Error, match=message):
        mistake()
