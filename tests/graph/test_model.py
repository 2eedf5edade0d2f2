import numpy as np
import pytest
from comparisons import assert_close, assert_same_weights, randomize

import netkiln as nk


def mlp(seed=0, **options):
    layers = nk.Dense(4, activation="relu", name="hidden"), nk.Dense(2)
    return nk.Sequential(nk.Input(C=3), *layers, seed=seed, **options)


def layers_of(model):
    return list(dict.fromkeys(name.rpartition(".")[0] for name in model.weights))


def test_unnamed_layers_are_numbered_in_graph_order_around_taken_names():
    layers = nk.Conv(2, 1), nk.Dense(3), nk.Dense(3), nk.Dense(3, name="dense_1")
    model = nk.Sequential(nk.Input(H=2, W=2, C=1), *layers)
    assert layers_of(model) == ["conv", "dense", "dense_2", "dense_1"]


def test_nodes_know_their_types():
    x = nk.Conv(8, 3, stride=2)(nk.Input(T=None, C=4, H=9, W=11, dtype="uint8"))
    assert x.type == nk.TensorType(("N", "T", "C", "H", "W"), (None, None, 8, 4, 5))
    assert nk.Dense(3)(x).type == nk.TensorType(("N", "T", "C"), (None, None, 3))


def test_a_seed_fixes_the_weights_and_reset_draws_them_again():
    assert_same_weights(mlp(seed=1).weights, mlp(seed=1).weights)
    kernels = [mlp(seed).weights["hidden.kernel"].tobytes() for seed in (0, 1, None, None)]
    assert len(set(kernels)) == 4
    model = randomize(mlp(seed=0), np.random.default_rng(0))
    model.reset(seed=1)
    assert_same_weights(model.weights, mlp(seed=1).weights)


def test_one_object_has_one_set_of_weights_and_equal_objects_have_two():
    layer = nk.Dense(3)
    assert layers_of(nk.Sequential(nk.Input(C=3), layer, layer)) == ["dense"]
    a, b = nk.Sequential(nk.Input(C=3), nk.Dense(3), nk.Dense(3)).weights, "dense_1.kernel"
    assert (a["dense.kernel"] != a[b]).all()
    first, second = (nk.Sequential(nk.Input(C=3), layer) for _ in range(2))
    assert first.variables["dense.kernel"] is not second.variables["dense.kernel"]
    with pytest.raises(nk.ShapeError, match=r"^dense: 'kernel' is .*C=5.* needs .*C=3"):
        nk.Sequential(nk.Input(C=5), layer, layer)


def test_weights_are_read_only_copies_and_are_set_without_compiling(prepared):
    model = nk.Sequential(nk.Input(C=2), nk.Dense(1, init=1))
    kernel = model.weights["dense.kernel"]
    with pytest.raises(ValueError, match="read-only"):
        kernel[0] = 5
    assert model.predict([1, 2]) == [3]
    model.weights["dense.kernel"] = [[1], [10]]
    assert model.predict([1, 2]) == [21]
    assert kernel.tolist() == [[1], [1]] and len(prepared) == 1


def test_a_bad_assignment_changes_nothing():
    model = mlp()
    with pytest.raises(nk.ShapeError, match=r"'hidden\.kernel' has the shape \(3, 4\).*\(4, 3\)"):
        model.weights.update({"hidden.bias": np.ones(4), "hidden.kernel": np.ones((4, 3))})
    with pytest.raises(nk.Error, match=r"Did you mean 'hidden\.kernel'"):
        model.weights["hidden.kernal"] = np.ones((3, 4))
    assert model.weights.get("other") is None and "other" not in model.weights
    assert_same_weights(model.weights, mlp().weights)


def test_weights_as_arrays_are_refused_inside_a_step():
    model = mlp()
    with pytest.raises(nk.UsageError, match=r"model\.variables"):
        nk.compile()(lambda: model.weights["dense.bias"])()


def test_a_copy_has_its_own_weights_shared_and_frozen_alike(rng):
    inner = mlp()
    shared = nk.Dense(2, name="shared")
    model = nk.Sequential(inner, shared, shared, seed=0)
    model.freeze("hidden")
    twin, x, before = model.copy(), rng.normal(size=(4, 3)), dict(model.weights)
    assert_same_weights(twin.weights, before)
    assert twin.summary() == model.summary()
    expected = model.predict(x)
    randomize(model, rng)
    np.testing.assert_array_equal(twin.predict(x), expected)
    twin.unfreeze()
    assert model.variables["hidden.bias"].frozen


def test_a_nested_model_shares_its_weights_and_keeps_their_names_and_values(rng):
    model, x = randomize(mlp(dtype="float64"), rng), rng.normal(size=(4, 3))
    before = dict(model.weights)
    probabilities = nk.Sequential(model, nk.Softmax(), seed=5)
    assert_same_weights(probabilities.weights, before)
    model.weights["dense.bias"] = [3, -1]
    powers = np.exp(model.predict(x))
    assert_close(probabilities.predict(x), powers / powers.sum(1, keepdims=True))
    assert layers_of(nk.Sequential(probabilities, nk.Dense(1))) == ["hidden", "dense", "dense_1"]


def test_nested_models_get_a_prefix_if_they_are_named_or_their_names_collide():
    source, first = nk.Input(C=3), mlp()
    parts = first, first.copy(), mlp(name="critic"), first
    assert layers_of(nk.Model(source, [part(source) for part in parts])) == [
        *("hidden", "dense"),
        *("model.hidden", "model.dense"),
        *("critic.hidden", "critic.dense"),
    ]


def test_a_layer_object_is_shared_between_a_model_and_one_nested_in_it():
    layer = nk.Dense(3)
    inner = nk.Sequential(nk.Input(C=3), layer)
    outer = nk.Sequential(nk.Input(C=3), layer, inner)
    assert set(outer.variables.values()) == set(inner.variables.values())


def test_a_model_takes_tensors_by_axis_name_and_repeats_over_further_axes(rng):
    model = nk.Sequential(nk.Input(H=2, W=3, C=4), nk.Dense(2), seed=0)
    x = rng.normal(size=(5, 2, 3, 4))
    y = nk.compile(x="N T C H W")(lambda x: model(x))(np.moveaxis(x, -1, 1)[:, None])
    assert y.dtype == "float32"
    assert_close(y[:, 0], x.reshape(5, -1) @ model.weights["dense.kernel"], "float32")
    with pytest.raises(nk.ShapeError, match=r"'input' must be .*H=2, W=3.* but is .*H=3, W=2"):
        model(nk.Input(H=3, W=2, C=4))


@pytest.mark.parametrize(
    ("pattern", "frozen"),
    [
        ("*", ["hidden.kernel", "hidden.bias", "dense.kernel", "dense.bias"]),
        ("hid*", ["hidden.kernel", "hidden.bias"]),
        ("dense", ["dense.kernel", "dense.bias"]),
        ("*.bias", ["hidden.bias", "dense.bias"]),
        ("dense.bias", ["dense.bias"]),
    ],
)
def test_freeze_patterns(pattern, frozen):
    model = mlp()
    model.freeze(pattern)
    assert [name for name, weight in model.variables.items() if weight.frozen] == frozen


def test_move_toward_is_the_same_inside_and_outside_a_step():
    source, inside, outside = mlp(seed=1), mlp(), mlp()
    inside.freeze()
    nk.compile(rate="")(lambda rate: inside.move_toward(source, rate))(0.25)
    outside.move_toward(source, 0.25)
    for name, start in mlp().weights.items():
        for moved in (inside, outside):
            assert_close(moved.weights[name], 0.75 * start + 0.25 * source.weights[name], "float32")
    outside.weights["dense.bias"] = [np.nan, np.inf]
    outside.move_toward(source, 1)
    assert_same_weights(outside.weights, source.weights)


A, B = nk.Input(C=2, name="a"), nk.Input(C=2, name="b")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nk.Input((28, 28)), "sizes by axis name"),
        (lambda: nk.Input(N=4, C=2), "Leave out N"),
        (lambda: nk.Input(c=2), "'c' is no axis name"),
        (lambda: nk.Input(C=0), "C of Input"),
        (lambda: nk.Input(C=2, dtype="complex64"), "complex64 is not supported"),
        (lambda: nk.Sequential(nk.Dense(2)), r"takes an nk\.Input .* Dense\(2\) first"),
        (lambda: nk.Sequential([A, nk.Dense(2)]), "each as an argument"),
        (lambda: nk.Sequential(A, "relu"), "Expected a layer, but got 'relu'"),
        (lambda: nk.Sequential(A, dtype="int32"), "float32 or float64, not int32"),
        (lambda: nk.Sequential(A, seed=-1), "seed"),
        (lambda: nk.Sequential(A, nk.ReLU(name="x"), nk.ReLU(name="x")), "layers are named 'x'"),
        (lambda: nk.Model(A, nk.Add()(A, B)), r"Input\(C=2, name='b'\), which is not among"),
        (lambda: nk.Model([A, A], A), "stands twice"),
        (lambda: nk.Model([A, nk.Input(C=1, name="a")], A), "inputs are named 'a'"),
        (lambda: nk.Model(A, nk.Dense(2)), r"outputs of a model .* Dense\(2\)"),
        (lambda: mlp()(np.zeros((2, 3))), r"model\.predict"),
        (lambda: mlp()(A, B), r"takes the inputs \(input\), but got 2"),
        (lambda: mlp().freeze("conv*"), r"No weight matches 'conv\*'.*'hidden\.kernel'"),
        (lambda: mlp().move_toward(mlp(), 2), "at most 1"),
        (lambda: mlp().move_toward(nk.Sequential(A), 1), r"'hidden\.kernel' .* missing"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(nk.Error, match=message):
        mistake()
