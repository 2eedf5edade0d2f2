"""DL4J's attention against its formulas, on DL4J's own layout: one example (C, T) at a time."""

import numpy as np
import onnxruntime
import pytest
from dl4j_files import Writer, array, chain, graph, layer, of

import netkiln as nk

HEADS, SIZE, RATE = 2, 3, 0.1
ADAM = of("Adam", learningRate=RATE, beta1=0.9, beta2=0.999, epsilon=1e-3)


@pytest.fixture
def file(tmp_path):
    return Writer(tmp_path)


@pytest.fixture
def numpy_engine():
    with nk.settings(engine="numpy"):
        yield


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-9, strict=True)


def same_diff(kind, projects, nout, **fields):
    """As DL4J writes it: with `updater`, and with a dropout that it inherits but never applies."""
    sizes = {"nout": nout, "nheads": HEADS if projects else 1, "headSize": SIZE}
    training = {"regularization": [], "updater": ADAM, "idropout": of("Dropout", p=0.5)}
    return of(kind, projectInput=projects, **sizes | training | fields)


def dot_product(q, k, v, scaled=True):
    weights = np.exp(k.T @ q / (np.sqrt(len(k)) if scaled else 1))
    return v @ (weights / weights.sum(0))


def attention(file, projects, sizes, nout, scaled=True):
    if not projects:
        return lambda q, k, v: dot_product(q, k, v, scaled)
    wq, wk, wv = (file.draw(HEADS, SIZE, size) for size in sizes)
    wo = file.draw(HEADS * SIZE, nout)
    return lambda q, k, v: (
        wo.T @ np.vstack([dot_product(wq[h] @ q, wk[h] @ k, wv[h] @ v, scaled) for h in (0, 1)])
    )


def self_attention(file, projects, nout, **fields):
    attend = attention(file, projects, [4] * 3, nout, **fields)
    return same_diff("SelfAttentionLayer", projects, nout, nin=4, **fields), lambda x: attend(
        x, x, x
    )


def learned(file, projects, nout):
    queries, attend = file.draw(1, 4, 2)[0], attention(file, projects, [4] * 3, nout)
    configuration = same_diff("LearnedSelfAttentionLayer", projects, nout, nin=4, nqueries=2)
    return configuration, lambda x: attend(queries, x, x)


def recurrent(file, projects, nout, activation="TANH", bias=True):
    w, r = file.draw(4, nout), file.draw(nout, nout)
    attend, b = attention(file, projects, [nout, 4, 4], nout), file.draw(nout) if bias else 0
    function = np.tanh if activation == "TANH" else lambda x: x.clip(0)

    def run(x):
        steps = []
        for step in x.T:
            found = attend(steps[-1][:, None], x, x)[:, 0] @ r if steps else 0
            steps.append(function(step @ w + b + found))
        return np.stack(steps, 1)

    fields = {"nin": 4, "activation": activation, "hasBias": bias}
    return same_diff("RecurrentAttentionLayer", projects, nout, **fields), run


each_layer = pytest.mark.parametrize("kind", [self_attention, learned, recurrent])
with_and_without = pytest.mark.parametrize(("projects", "nout"), [(True, 5), (False, 4)])


@each_layer
@with_and_without
def test_a_layer_gives_each_sequence_what_it_gets_alone(file, rng, kind, projects, nout):
    configuration, run = kind(file, projects, nout)
    model, x = file.load(chain(configuration, dataType="DOUBLE")), rng.normal(size=(3, 4, 5))
    with nk.settings(engine="numpy"):
        close(model.predict(x), np.stack([*map(run, x)]))
    valid = np.array([[1, 1, 1, 0, 0], [0, 0, 1, 0, 1], [0, 1, 0, 0, 0]], bool)
    found = model.predict(nk.Masked(np.where(valid[:, None], x, np.nan), valid))
    for y, row, steps in zip(found, x, valid, strict=True):
        close(y if kind is learned else y[:, steps], run(row[:, steps]))


@each_layer
@with_and_without
def test_a_layer_exports(file, rng, kind, projects, nout):
    configuration, run = kind(file, projects, nout)
    floats = array(np.concatenate(file.runs), "FLOAT") if file.runs else b""
    nk.save(
        file.load(chain(configuration), coefficients=floats), path := file.path.with_suffix(".onnx")
    )
    x = rng.normal(size=(3, 4, 6)).astype("float32")
    (found,) = onnxruntime.InferenceSession(path).run(None, {"input": x})
    np.testing.assert_allclose(found, [*map(run, x)], atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [(self_attention, {"scaled": False}), (recurrent, {"activation": "LEAKYRELU", "bias": False})],
)
def test_settings(file, rng, kind, fields, numpy_engine):
    (configuration, run), x = kind(file, True, 5, **fields), rng.normal(size=(1, 4, 3))
    close(file.load(chain(configuration)).predict(x)[0], run(x[0]))


def attention_vertex(projects, sizes, nout):
    fields = dict(zip(["ninQueries", "ninKeys", "ninValues"], sizes))
    return same_diff("AttentionVertex", projects, nout, **fields)


@pytest.mark.parametrize(("projects", "sizes", "nout"), [(True, [2, 3, 4], 5), (False, [4] * 3, 4)])
def test_the_vertex_takes_three_inputs(file, rng, projects, sizes, nout, numpy_engine):
    attend, vertex = attention(file, projects, sizes, nout), attention_vertex(projects, sizes, nout)
    model = file.load(graph("q k v", "y", y=(vertex, "q", "k", "v")) | {"dataType": "DOUBLE"})
    lengths = [(2, 5, 5), (3, 1, 1), (1, 4, 4)]
    rows = [[rng.normal(size=shape) for shape in zip(sizes, row)] for row in lengths]
    close(model.predict({k: x[None] for k, x in zip("qkv", rows[0])})[0], attend(*rows[0]))
    for found, row in zip(
        model.predict(dict(zip("qkv", map(list, zip(*rows))))), rows, strict=True
    ):
        close(found, attend(*row))


@pytest.mark.parametrize("masked", "kv")
def test_a_step_is_attended_to_only_if_it_has_a_key_and_a_value(file, rng, masked, numpy_engine):
    attend, vertex = attention(file, True, [4] * 3, 5), attention_vertex(True, [4] * 3, 5)
    model = file.load(graph("q k v", "y", y=(vertex, "q", "k", "v")))
    x, valid = dict(zip("qkv", rng.normal(size=(3, 1, 4, 4)))), np.array([1, 0, 1, 1], bool)
    found = model.predict(x | {masked: nk.Masked(x[masked], [valid])})
    close(found[0], attend(x["q"][0], x["k"][0][:, valid], x["v"][0][:, valid]))


def test_the_vertex_names_inputs_that_do_not_fit(file):
    vertex = attention_vertex(False, [4] * 3, 4)
    with pytest.raises(nk.FormatError, match="queries, keys and values"):
        file.load(graph("x", "y", y=(vertex, "x", "x")))


def as_vertex(file, projects, nout):
    attend = attention(file, projects, [4] * 3, nout)
    return attention_vertex(projects, [4] * 3, nout), lambda x: attend(x, x, x)


@pytest.mark.parametrize("kind", [self_attention, learned, recurrent, as_vertex])
def test_training_goes_on_from_the_state_that_it_shares_with_its_neighbour(file, rng, kind):
    (configuration, run), (w, b) = kind(file, True, 5), file.affine(5, 2)
    vertices = {
        "attend": (configuration, *["x"] * (3 if kind is as_vertex else 1)),
        "pool": (of("GlobalPoolingLayer", poolingType="AVG"), "attend"),
        "out": (layer("OutputLayer", 5, 2, lossFn=of("LossL2"), iupdater=ADAM), "pool"),
    }
    flat = np.concatenate(file.runs)
    mean, square = state = rng.random((2, flat.size))
    trainer = nk.Trainer.load(file.write(graph("x", "out", **vertices), updaterState=array(state)))
    x, y = [rng.normal(size=(4, steps)) for steps in (4, 2)], rng.normal(size=(2, 2))

    def predictions():
        return np.array([run(row).mean(1) @ w + b for row in x])

    def loss_with(values, place, shift):
        values[place] += shift
        loss = ((predictions() - y) ** 2).sum(1).mean()
        values[place] -= shift
        return loss

    # All runs but that of the column-major kernel are views of the arrays that `run` reads.
    arrays = [*file.runs[:-2], w.T, b]
    gradient = np.array(
        [
            (loss_with(values, place, 1e-6) - loss_with(values, place, -1e-6)) / 2e-6
            for values in arrays
            for place in np.ndindex(values.shape)
        ]
    )
    mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
    moves = RATE * np.sqrt(0.001) / 0.1 * mean / (np.sqrt(square) + 1e-3)
    for values in arrays:
        values -= moves[: values.size].reshape(values.shape)
        moves = moves[values.size :]
    trainer.step(x, y)
    np.testing.assert_allclose(trainer.model.predict(x), predictions(), atol=1e-6)
