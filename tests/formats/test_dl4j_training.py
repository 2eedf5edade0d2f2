"""Updaters that go on from a stored state, against their formulas on the flat vector."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from dl4j_files import Writer, array, chain, layer, of

import netkiln as nk

RATE, B1, B2, EPS, START = 0.1, 0.8, 0.9, 0.01, 7


@pytest.fixture
def file(tmp_path):
    with nk.settings(engine="numpy"):
        yield Writer(tmp_path)


def gradient(flat, x, y):
    """Of the summed squares of two linear layers, 3 to 2 to 2."""
    flat = torch.tensor(flat, requires_grad=True)
    w, b, v, c = flat.split([6, 2, 4, 2])
    hidden = torch.tensor(x) @ w.reshape(2, 3).T + b
    ((hidden @ v.reshape(2, 2).T + c - torch.tensor(y)) ** 2).sum().backward()
    return flat.grad.numpy()


def network(last=None, top=None, **fields):
    output = layer("OutputLayer", 2, 2, lossFn=of("LossL2"), **fields | (last or {}))
    return chain(layer("DenseLayer", 3, 2, **fields), output, iterationCount=START, **top or {})


def follow(file, rng, configuration, step, state=()):
    """`step` takes the mean gradient, the weights and the update's number from 1."""
    flat = file.draw(14)
    entries = {"updaterState": array(state)} if len(state) else {}
    trainer = nk.Trainer.load(file.write(configuration, **entries))
    for t in range(START + 1, START + 4):
        x, y = rng.normal(size=(4, 3)), rng.normal(size=(4, 2))
        trainer.step(x, y)
        flat = flat - step(gradient(flat, x, y) / 4, flat, t)
    found = np.concatenate([x.ravel("F") for x in trainer.model.weights.values()])
    np.testing.assert_allclose(found, flat, rtol=1e-9)
    assert trainer.steps == START + 3


def mixed(old, new, decay):
    old[:] = decay * old + (1 - decay) * new
    return old


def adam(g, t, m, v, peak=None):
    mixed(m, g, B1), mixed(v, g * g, B2)
    v = v if peak is None else np.maximum(peak, v, out=peak)
    return RATE * np.sqrt(1 - B2**t) / (1 - B1**t) * m / (np.sqrt(v) + EPS)


def adabelief(g, t, m, s):
    s[:] = mixed(s, (g - mixed(m, g, B1)) ** 2, B2) + EPS
    return RATE * np.sqrt(1 - B2**t) / (1 - B1**t) * m / (np.sqrt(s) + EPS)


def adamax(g, t, m, u):
    return RATE / (1 - B1**t) * mixed(m, g, B1) / np.maximum(B2 * u, abs(g), out=u)


def nadam(g, t, m, v):
    ahead = (B1 * mixed(m, g, B1) + (1 - B1) * g) / (1 - B1**t)
    return RATE * ahead / (np.sqrt(mixed(v, g * g, B2)) + EPS)


def adadelta(g, t, squares, moves):
    move = g * np.sqrt(moves + EPS) / np.sqrt(mixed(squares, g * g, B2) + EPS)
    mixed(moves, move * move, B2)
    return move


def nesterovs(g, t, v):
    before = v.copy()
    v[:] = B1 * v - RATE * g
    return B1 * before - (1 + B1) * v


UPDATERS = {
    "Adam": (2, adam),
    "AMSGrad": (3, adam),
    "AdaBelief": (2, adabelief),
    "AdaMax": (2, adamax),
    "Nadam": (2, nadam),
    "AdaDelta": (2, adadelta),
    "Nesterovs": (1, nesterovs),
    "AdaGrad": (1, lambda g, t, h: RATE * g / (np.sqrt(np.add(h, g * g, out=h)) + EPS)),
    "RmsProp": (1, lambda g, t, h: RATE * g / (np.sqrt(mixed(h, g * g, B2)) + EPS)),
    "Sgd": (0, lambda g, t: RATE * g),
}


def updater(kind, **fields):
    settings = {"beta1": B1, "momentum": B1, "beta2": B2, "rho": B2, "rmsDecay": B2}
    return of(kind, **{"learningRate": RATE, "epsilon": EPS} | settings | fields)


@pytest.mark.parametrize("kind", UPDATERS)
def test_an_updater_goes_on_from_its_state(file, rng, kind):
    slots, step = UPDATERS[kind]
    state = rng.random((slots, 14))
    follow(file, rng, network(iupdater=updater(kind)), lambda g, w, t: step(g, t, *state), state)


def test_another_updater_ends_a_run_of_state(file, rng):
    first, second = rng.random((2, 8)), rng.random((2, 4))
    last = {"iupdater": updater("Adam", learningRate=3 * RATE), "biasUpdater": updater("Sgd")}

    def step(g, w, t):
        return np.r_[adam(g[:8], t, *first), 3 * adam(g[8:12], t, *second), RATE * g[12:]]

    follow(file, rng, network(last, iupdater=updater("Adam")), step, np.append(first, second))


def test_a_layer_with_a_rate_of_zero_stays_as_it_is(file, rng):
    configuration = network({"iupdater": updater("Sgd", learningRate=0)}, iupdater=updater("Sgd"))
    follow(file, rng, configuration, lambda g, w, t: RATE * g * (np.arange(14) < 8))


IS_KERNEL = np.repeat([1, 0, 1, 0], [6, 2, 4, 2])


def test_old_files_keep_state_by_parameter_and_divide_last(file, rng):
    state = rng.random((2, 14))
    stored = np.concatenate([x.ravel() for x in np.split(state, [6, 8, 12], 1)])
    old = {"adamMeanDecay": B1, "adamVarDecay": B2, "epsilon": EPS, "updater": "ADAM", "l2": 0.3}
    configuration = network(learningRate=RATE, biasLearningRate=2 * RATE, **old)
    for settings in configuration["confs"]:
        del settings["layer"]["regularization"]

    def step(g, w, t):
        return ((2 - IS_KERNEL) * adam(4 * g, t, *state) + 0.3 * w * IS_KERNEL) / 4

    follow(file, rng, configuration, step, stored)


def test_clipping_penalties_and_decay_act_in_order(file, rng):
    terms = [
        of("L1Regularization", l1=of("FixedSchedule", value=0.2)),
        of("WeightDecay", coeff=of("FixedSchedule", value=0.5), applyLR=True),
    ]
    configuration = network(
        {"gradientNormalization": "RenormalizeL2PerLayer"},
        iupdater=updater("Sgd"),
        regularization=terms,
        gradientNormalization="ClipElementWiseAbsoluteValue",
        gradientNormalizationThreshold=0.1,
    )

    def step(g, w, t):
        g = np.r_[g[:8].clip(-0.1, 0.1), g[8:] / np.linalg.norm(g[8:])]
        return RATE * (g + IS_KERNEL * (0.2 * np.sign(w) + 0.5 * w))

    follow(file, rng, configuration, step)


@pytest.mark.parametrize(
    ("kind", "fields", "factor"),
    [
        ("Exponential", {"gamma": 0.9}, lambda i: 0.9**i),
        ("Inverse", {"gamma": 0.5, "power": 2}, lambda i: (1 + 0.5 * i) ** -2),
        ("Step", {"decayRate": 0.5, "step": 4}, lambda i: 0.5 ** (i // 4)),
        ("Sigmoid", {"gamma": 0.5, "stepSize": 8}, lambda i: 1 / (1 + np.exp(4 - i / 2))),
        ("Poly", {"power": 2, "maxIter": 9}, lambda i: (1 + i / 9) ** 2 * (i < 9)),
        ("Map", {"values": {"0": 0.2, "9": 0.05}}, lambda i: 2 if i < 9 else 0.5),
    ],
)
def test_schedules(file, rng, kind, fields, factor):
    schedule = of(f"{kind}Schedule", scheduleType="ITERATION", initialValue=RATE, **fields)
    sgd = updater("Sgd", learningRate="NaN", learningRateSchedule=schedule)
    follow(file, rng, network(iupdater=sgd), lambda g, w, t: RATE * factor(t - 1) * g)


def test_a_schedule_by_epoch(file, rng):
    file.draw(14)
    schedule = of("ExponentialSchedule", scheduleType="EPOCH", initialValue=RATE, gamma=0.5)
    sgd = updater("Sgd", learningRateSchedule=schedule)
    trainer = nk.Trainer.load(file.write(network(top={"epochCount": 2}, iupdater=sgd)))
    trainer.fit(rng.random((6, 3)), rng.random((6, 2)), batch_size=2, progress=False)
    assert trainer.epochs == 3
    assert trainer.updater.current_rates()["layer0.bias"] == pytest.approx(RATE / 8)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("MSE", F.mse_loss),
        ("MAE", F.l1_loss),
        ("L1", lambda p, y: 3 * F.l1_loss(p, y)),
        ("BinaryXENT", lambda p, y: 3 * F.binary_cross_entropy(p, y)),
        ("KLD", lambda p, y: F.kl_div(p.log(), y, reduction="batchmean")),
        ("Poisson", lambda p, y: 3 * F.poisson_nll_loss(p.log(), y)),
        ("CosineProximity", lambda p, y: -F.cosine_similarity(p, y).mean()),
        ("MSLE", lambda p, y: F.mse_loss(p.log1p(), y.log1p())),
    ],
)
def test_losses(file, rng, kind, expected):
    file.affine(2, 3)
    output = layer("OutputLayer", 2, 3, "Sigmoid", lossFn=of(f"Loss{kind}"), iupdater=of("NoOp"))
    trainer, x, y = (
        nk.Trainer.load(file.write(chain(output))),
        rng.random((4, 2)),
        rng.random((4, 3)),
    )
    p = torch.tensor(trainer.model.predict(x))
    assert trainer.evaluate(x, y)["loss"] == pytest.approx(float(expected(p, torch.tensor(y))))


def test_accuracy_under_a_binary_loss_asks_each_output_by_itself(file, rng):
    (w, b), x, y = file.affine(2, 3), rng.normal(size=(40, 2)), rng.integers(0, 2, (40, 3))
    output = layer("OutputLayer", 2, 3, "Sigmoid", lossFn=of("LossBinaryXENT"), iupdater=of("NoOp"))
    trainer = nk.Trainer.load(file.write(chain(output)), metrics=["accuracy"])
    assert trainer.evaluate(x, y)["accuracy"] == pytest.approx(np.mean((x @ w + b > 0) == y))


def test_a_sequence_loss_sums_valid_steps_and_takes_class_numbers(file, rng):
    (w, b), loss = file.affine(2, 3), of("LossMCXENT", weights=[1, 2, 3])
    output = layer("RnnOutputLayer", 2, 3, "Softmax", lossFn=loss, iupdater=of("NoOp"))
    trainer = nk.Trainer.load(file.write(chain(output)), metrics=["accuracy"])
    x, y = [rng.random((2, 4)), rng.random((2, 1))], [[0, 2, 1, 1], [2]]
    logits, weights = torch.tensor(np.hstack(x).T @ w + b), torch.tensor([1.0, 2, 3]).double()
    expected = F.cross_entropy(logits, torch.tensor(y[0] + y[1]), weights, reduction="sum") / 2
    assert trainer.evaluate(x, y)["loss"] == pytest.approx(float(expected))


def test_an_output_whose_time_is_folded_trains_on_sequences(file, rng):
    w, b = (torch.tensor(x, requires_grad=True) for x in file.affine(2, 3))
    output = layer("OutputLayer", 2, 3, "Softmax", lossFn=of("LossMCXENT"), iupdater=updater("Sgd"))
    path = file.write(chain(output, preprocessors={0: of("RnnToFeedForwardPreProcessor")}))
    trainer, x, y = nk.Trainer.load(path), rng.random((5, 2, 4)), rng.integers(0, 3, (5, 4))
    rows = trainer.model.predict(x).transpose(2, 0, 1).reshape(20, 3)
    np.testing.assert_allclose(rows, nk.load(path).predict(x))
    loss = F.cross_entropy((torch.tensor(x).mT @ w + b).mT, torch.tensor(y), reduction="sum") / 5
    loss.backward()
    assert trainer.step(x, np.eye(3)[y].swapaxes(1, 2)) == pytest.approx(loss.item())
    np.testing.assert_allclose(trainer.model.weights["layer0.kernel"], (w - RATE * w.grad).detach())


def test_a_confident_mistake_still_has_a_gradient(file):
    configuration = chain(
        layer("OutputLayer", 1, 2, "Softmax", lossFn=of("LossMCXENT"), iupdater=of("NoOp"))
    )
    path = file.write(configuration, coefficients=array([0, 0, 60, 0], "FLOAT"))
    found = nk.Trainer.load(path).gradients([[0.0]], [1])
    np.testing.assert_allclose(found["layer0.bias"], [1, -1], rtol=1e-5)


def test_unsupported_training_is_listed(file):
    file.draw(14)
    path = file.write(network(iupdater=of("Yogi")))
    with pytest.raises(nk.FormatError, match=r"'layer0' \(updater Yogi\), 'layer1' \(updater Yogi"):
        nk.Trainer.load(path)
    with pytest.raises(nk.FormatError, match=r"needs 28 values in updaterState\.bin, but .* 3"):
        nk.Trainer.load(
            file.write(network(iupdater=updater("Adam")), updaterState=array([1, 2, 3]))
        )
