"""What the shared properties do not cover."""

import numpy as np
import pytest
from comparisons import assert_close

import netkiln as nk
from netkiln.layers.activations import NAMED


def test_dropout_draws_afresh_while_training_and_does_nothing_otherwise():
    model, x = nk.Sequential(nk.Input(C=500), nk.Dropout(0.25)), np.full((40, 500), 3, "float32")
    step = nk.compile(x="N C", seed=0)(lambda x: model(x, training=True))
    first, second = step(x), step(x)
    assert set(np.unique(first)) == {0, 4}
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert ((first == 0) & (second == 0)).mean() == pytest.approx(0.25**2, abs=0.01)
    np.testing.assert_array_equal(model.predict(x), x)


def test_every_activation_has_finite_gradients_far_from_zero():
    source = nk.Input(C=4)
    model = nk.Model(source, {name: layer(source) for name, layer in NAMED.items() if layer})

    @nk.compile(x="N C")
    def step(x):
        return {name: (y, nk.grad(y.sum(), x)) for name, y in model(x).items()}

    for name, results in step([[-1000.0, -100, 100, 1000]]).items():
        assert np.isfinite(results).all(), name


def test_an_activation_is_a_name_a_layer_or_a_function(rng):
    source, x = nk.Input(C=3), rng.normal(size=(2, 3))
    kinds = "tanh", nk.Tanh(), nk.ops.tanh
    model = nk.Model(source, [nk.Dense(2, activation=kind, init=0.5)(source) for kind in kinds])
    for y in model.predict(x):
        assert_close(y, np.tanh(x @ np.full((3, 2), 0.5)), "float32")


def test_bytes_do_not_wrap_and_keep_the_precision_of_float64():
    source = nk.Input(T=2, C=1, dtype="uint8")
    outputs = [nk.Add()(source, source), nk.MeanPool(2)(source), nk.Rescale(1 / 255)(source)]
    total, mean, scaled = nk.Model(source, outputs, dtype="float64").predict([[200], [101]])
    assert total.tolist() == [[400], [202]] and mean.tolist() == [[150.5]]
    assert_close(scaled, [[200 / 255], [101 / 255]])


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [({"H": 2, "W": 3, "C": 4}, [10, 11, 12, 13]), ({"C": 2, "H": 3, "W": 4}, [5.5, 17.5])],
)
def test_the_declared_layout_decides_where_the_channels_are(sizes, expected):
    model = nk.Sequential(nk.Input(**sizes), nk.MeanPool((sizes["H"], sizes["W"])), nk.Flatten())
    assert_close(model.predict(np.arange(24).reshape(2, 3, 4)), expected, "float32")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nk.Dense(0), "units of Dense .* from 1 up, but is 0"),
        (lambda: nk.Dense(2.5), "units of Dense .* 2.5"),
        (lambda: nk.Dense(2, activation="rellu"), "activation 'rellu'. Did you mean 'relu'"),
        (lambda: nk.Dense(2, activation=nk.ReLU), r"Write ReLU\(\.\.\.\)"),
        (lambda: nk.Dense(2, init="xavier"), "initializer 'xavier'.*glorot_uniform"),
        (lambda: nk.Dense(2, name=""), "name must be a string"),
        (lambda: nk.Conv(2, (3, 0)), "window of Conv .* 0"),
        (lambda: nk.Conv(2, 3, stride=-1), "stride of Conv .* -1"),
        (lambda: nk.MaxPool(2, stride=0), "stride of MaxPool .* 0"),
        (lambda: nk.Dropout(1), "rate of Dropout .* below 1"),
        (lambda: nk.Rescale(float("nan")), "scale of Rescale .* nan"),
    ],
)
def test_a_bad_setting_is_refused_at_once(make, message):
    with pytest.raises(nk.Error, match=message):
        make()


@pytest.mark.parametrize(
    ("sizes", "layers", "message"),
    [
        ({"H": 6, "W": 9}, [nk.Conv(2, 3), nk.Conv(2, 5)], "^conv_1: .*spans 5 along H.* only 4"),
        ({"H": 1, "W": 4}, [nk.MaxPool(2, name="{pool}")], r"^\{pool\}: .*spans 2 along H"),
        ({"H": 4, "W": 4}, [nk.MaxPool(2, padding=2)], "^max_pool: A padding of 2 along H"),
        ({"H": 4, "W": 4}, [nk.Conv(2, 3, padding="full")], "^conv: padding is .* not 'full'"),
        ({"H": 4, "W": 4}, [nk.Conv(2, (3, 3, 3))], "^conv: .*window needs one value for each of"),
        ({"C": 4}, [nk.Conv(2, 3)], r"^conv: .*D, H and W, or else T.*float32\(N, C=4\)"),
        ({"H": None, "W": 4}, [nk.Dense(2)], "^dense: The axis H .* no fixed size"),
        ({"T": 4}, [nk.Dense(2)], r"^dense: Expected an axis C, but got float32\(N, T=4\)"),
    ],
)
def test_a_layer_that_does_not_fit_its_input_is_named(sizes, layers, message):
    with pytest.raises(nk.ShapeError, match=message):
        nk.Sequential(nk.Input(**sizes), *layers)


def test_a_window_larger_than_a_variable_axis_is_named_when_the_data_comes():
    model = nk.Sequential(nk.Input(T=None, C=1), nk.Conv(2, 5, name="wide"))
    with pytest.raises(nk.ShapeError, match=r"^wide: The window spans 5 along T.* only 4"):
        model.predict(np.zeros((2, 4, 1)))


@pytest.mark.parametrize("layer", [nk.Concat(name="join"), nk.Add(name="join")])
def test_inputs_that_disagree_are_both_shown(layer):
    with pytest.raises(nk.ShapeError, match=r"^join: .*T=3, C=2.*T=4, C=2"):
        layer(nk.Input(T=3, C=2), nk.Input(T=4, C=2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nk.Attention(2, causal="False"), "causal of Attention must be True or False"),
        (lambda: nk.Dense(2, bias=np.zeros(2)), "bias of Dense must be True or False"),
        (lambda: nk.GlobalMeanPool(0)(nk.Input(T=3, C=1)), "Axes go by name"),
        (lambda: nk.Conv(1, 1, padding=np.ones(2))(nk.Input(H=3, W=3)), "padding must be a whole"),
        (lambda: nk.ReLU().output_type(nk.TensorType("N C", (3,))), "need one size each"),
        (lambda: nk.Masked(np.ones((2, 3)), [3, 2]), "If these are lengths"),
        (lambda: nk.Sequential(nk.Input(C=1)).predict(iter([1])), "but is a list_iterator"),
        (lambda: nk.Sequential(nk.Input(T=None, C=1)).predict([[1], [1, 2]]), r"axes \(T, C\)"),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(make, message):
    with pytest.raises(nk.Error, match=message):
        make()
