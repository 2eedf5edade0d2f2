"""Constraints and weight noise, against their formulas on the parameters as DL4J lays them out."""

import copy
import pickle

import numpy as np
import pytest
from dl4j_files import Writer, chain, layer, of

import netkiln as nk

PLANE = {"kernelSize": [2, 3], "stride": [1, 1]}
LOSS = layer("LossLayer", lossFn=of("LossL2"))


@pytest.fixture
def file(tmp_path):
    with nk.settings(engine="numpy"):
        yield Writer(tmp_path)


def max_norm(keys, *dimensions):
    return of("MaxNormConstraint", params=keys.split(), dimensions=dimensions, maxNorm=0.9)


def limited(w, dimensions, low=0.0, high=0.9):
    norm = np.sqrt((w * w).sum(dimensions, keepdims=True))
    return w * np.clip(norm, low, high) / (norm + 1e-6)


def lstm(peepholes=0):
    return {"W": ((3, 8), "F"), "RW": ((2, 8 + peepholes), "F"), "b": ((1, 8), "C")}


DENSE = layer("DenseLayer", 3, 4), {"W": ((3, 4), "F"), "b": ((1, 4), "C")}, (3,)
CONV = (
    layer("ConvolutionLayer", 3, 4, **PLANE),
    {"b": ((1, 4), "C"), "W": ((4, 3, 2, 3), "C")},
    (3, 4, 4),
)
SEPARABLE = (
    layer("SeparableConvolution2D", 3, 4, **PLANE),
    {"b": ((1, 4), "C"), "W": ((1, 3, 2, 3), "C"), "pW": ((4, 3, 1, 1), "C")},
    (3, 4, 4),
)
GRAVES = layer("GravesLSTM", 3, 2), lstm(3), (3, 5)
BOTH = (
    layer("GravesBidirectionalLSTM", 3, 2),
    {key + way: x for way in "FB" for key, x in lstm(3).items()},
    (3, 5),
)
TABLE = layer("EmbeddingLayer", 5000, 16, hasBias=False), {"W": ((5000, 16), "F")}, (1,)


@pytest.mark.parametrize(
    ("case", "key", "dimensions"),
    [
        *((DENSE, key, x) for key in "Wb" for x in [(0,), (1,), (0, 1)]),
        *((CONV, "W", x) for x in [(1, 2, 3), (0,), (2,)]),
        *((GRAVES, "RW", x) for x in [(0,), (1,), (0, 1)]),
        (SEPARABLE, "pW", (1, 2, 3)),
        (BOTH, "WB", (1,)),
        (TABLE, "W", (1,)),
    ],
)
def test_a_constraint_holds_its_parameter_along_its_dimensions(file, rng, case, key, dimensions):
    own, shapes, example = case
    drawn = {name: file.draw(*shape, order=order) for name, (shape, order) in shapes.items()}
    model = file.load(chain(own | {"constraints": [max_norm(key, *dimensions)]}))
    x = rng.integers(3, size=(2, *example)).astype("float64")
    nk.Trainer(model, "mse", optimizer=nk.optim.sgd(0.0)).step(x, model.predict(x))
    drawn[key] = limited(drawn[key], dimensions)
    file.runs = [drawn[name].ravel(order) for name, (_, order) in shapes.items()]
    for name, expected in file.load(chain(own)).weights.items():
        np.testing.assert_allclose(model.weights[name], expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("constraints", "formula"),
    [
        ([max_norm("W", 0)], lambda w: limited(w, 0)),
        ([of("NonNegativeConstraint", params=["W"])], lambda w: np.maximum(w, 0)),
        (
            [of("MinMaxNormConstraint", params=["W"], dimensions=[1], min=1.0, max=1.1, rate=0.25)],
            lambda w: 0.75 * w + 0.25 * limited(w, 1, 1.0, 1.1),
        ),
        (
            [
                of("NonNegativeConstraint", params=["W"]),
                of("UnitNormConstraint", params=["W"], dimensions=[0, 1]),
            ],
            lambda w: np.maximum(w, 0) / np.linalg.norm(np.maximum(w, 0)),
        ),
    ],
)
@pytest.mark.parametrize("engine", ["numpy", "native"])
def test_constraints_follow_each_update_also_after_saving(file, rng, constraints, formula, engine):
    w, b = file.affine(3, 4)
    own = DENSE[0] | {"constraints": constraints, "iupdater": of("Sgd", learningRate=0.1)}
    with nk.settings(engine=engine):
        trainer = nk.Trainer.load(file.write(chain(own, LOSS)))
        for _ in range(2):
            x, y = rng.normal(size=(5, 3)), rng.normal(size=(5, 4))
            trainer.step(x, y)
            slope = 0.1 * 2 * (x @ w + b - y) / 5
            w, b = formula(w - x.T @ slope), b - slope.sum(0)
            trainer.save(path := file.path.with_suffix(".nk"))
            trainer = nk.Trainer.load(path)
    np.testing.assert_allclose(trainer.model.weights["layer0.kernel"], w, atol=1e-12)
    np.testing.assert_allclose(trainer.model.weights["layer0.bias"], b, atol=1e-12)


@pytest.mark.parametrize(
    "derived",
    [
        lambda model: model.copy(),
        lambda model: model.cut("layer0"),
        lambda model: nk.Sequential(nk.Input(C=3), model, nk.Dense(4), dtype="float64"),
        lambda model: pickle.loads(pickle.dumps(model)),
        copy.deepcopy,
    ],
)
def test_a_constraint_goes_wherever_the_layer_goes(file, rng, derived):
    file.affine(3, 4)
    own = DENSE[0] | {"constraints": [of("NonNegativeConstraint", params=["W"])]}
    model = derived(file.load(chain(own, LOSS)))
    trainer = nk.Trainer(model, "mse", optimizer=nk.optim.adam(0.1))
    trainer.fit(rng.normal(size=(9, 3)), rng.normal(size=(9, 4)), epochs=2, progress=False)
    assert model.weights["layer0.kernel"].min() == 0 > model.weights["layer0.bias"].min()


def noise(kind, additive=True, **fields):
    distribution = {"type": of(f"distribution.{kind}Distribution")["@class"], **fields}
    return {"weightNoise": of("WeightNoise", distribution=distribution, additive=additive)}


def while_training(model, axes, x):
    step = nk.compile(x=axes)(lambda x: model(x, training=True))
    return step(x), step(x)


@pytest.mark.parametrize(
    ("own", "around", "mean", "deviation"),
    [
        (noise("Normal", mean=0.5, std=0.1), {}, 2.5, 0.1),
        (noise("Uniform", False, lower=1.0, upper=2.0), {}, 3, 2 / 12**0.5),
        (noise("LogNormal", False, mean=0.0, std=0.1), {}, 2.01, 0.2),
        (noise("Binomial", numberOfTrials=1, probabilityOfSuccess=0.5), {}, 2.5, 0.5),
        ({"weightNoise": of("DropConnect", weightRetainProb=0.8)}, {}, 1.6, 0.8),
        ({"dropOut": 0.8}, {"useDropConnect": True}, 1.6, 0.8),
    ],
)
def test_weight_noise_is_drawn_for_each_step_of_training(file, own, around, mean, deviation):
    file.runs = [np.full(100 * 100, 2.0), np.zeros(100)]
    network = chain(layer("DenseLayer", 100, 100, **own))
    network["confs"][0] |= around
    model, x = file.load(network), np.vstack([np.eye(100), np.zeros(100)])
    first, second = while_training(model, "N C", x)
    np.testing.assert_allclose([first[:-1].mean(), first[:-1].std()], [mean, deviation], rtol=0.03)
    assert (first != second).any()
    assert not first[-1].any()  # the bias has none
    assert (model.predict(x)[:-1] == 2).all()


def test_dropped_weights_and_biases_get_the_gradient_of_the_values_in_their_place(file, rng):
    w, b = file.affine(3, 4)
    drop = of("DropConnect", weightRetainProb=0.0, applyToBiases=True)
    own = DENSE[0] | {"weightNoise": drop, "iupdater": of("Sgd", learningRate=1.0)}
    trainer = nk.Trainer.load(file.write(chain(own, LOSS)))
    x, y = rng.normal(size=(5, 3)), rng.normal(size=(5, 4))
    trainer.step(x, y)
    np.testing.assert_allclose(trainer.model.weights["layer0.kernel"], w + 2 * x.T @ y / 5)
    np.testing.assert_allclose(trainer.model.weights["layer0.bias"], b + 2 * y.mean(0))


def test_all_steps_of_a_sequence_read_the_same_noise(file):
    file.runs = [np.ones(3)]
    rnn = layer("SimpleRnn", 1, 1, **noise("Uniform", False, lower=0.5, upper=0.9))
    steps = while_training(file.load(chain(rnn)), "N C T", np.zeros((1, 1, 4)))[0].ravel()
    recurrent = (steps[1:] - 1) / steps[:-1]
    np.testing.assert_allclose(recurrent, recurrent[0])
    assert 0.5 < recurrent[0] < 0.9


def test_a_frozen_layer_has_neither(file, rng):
    file.affine(3, 4)
    own = DENSE[0] | noise("Normal", mean=0.0, std=1.0) | {"constraints": [max_norm("W", 0)]}
    assert isinstance(file.load(chain(of("FrozenLayer", layer=own))).layers["layer0"], nk.Dense)


def test_what_is_not_known_is_told(file):
    file.affine(3, 4)
    own = DENSE[0] | noise("Orthogonal") | {"constraints": [{"@class": "com.acme.Tidy"}]}
    with pytest.warns(UserWarning, match=r"noise from OrthogonalDistribution, Tidy"):
        nk.load(file.write(chain(own)))
