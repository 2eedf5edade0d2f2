"""Models through files, JSON, pickles and copies."""

import copy
import os
import pickle
import random
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import safetensors.numpy
from saved_models import TANGLED_INPUT, Counting, assert_same_model, predictions, small, tangled

import netkiln as nk
from netkiln.checkpoint.models import Extra, opened, save_model

X = np.linspace(-1, 1, 6).reshape(2, 3)


def test_saving_again_gives_the_same_bytes(tmp_path):
    model, path, found = (
        nk.Sequential(nk.Input(C=3), nk.Dense(2, name="größe")),
        tmp_path / "m.nk",
        set(),
    )
    for _ in range(12):
        nk.save(model, path)
        found.add(path.read_bytes())
        model = nk.load(path)
    (data,) = found
    assert int.from_bytes(data[:8], "little") % 8 == 0  # the arrays stay aligned


@pytest.fixture(params=["file", "json", "pickle", "deepcopy"])
def again(request, tmp_path):
    def through_file(model):
        nk.save(model, tmp_path / "model.nk")
        return nk.load(tmp_path / "model.nk")

    def through_json(model):
        twin = nk.Layer.from_json(model.to_json())
        twin.weights.update(model.weights)
        for name, variable in model.variables.items():
            if getattr(variable, "frozen", False):
                twin.variables[name].frozen = True
        return twin

    return {
        "file": through_file,
        "json": through_json,
        "pickle": lambda model: pickle.loads(pickle.dumps(model)),
        "deepcopy": copy.deepcopy,
    }[request.param]


def test_a_tangled_model_comes_back_and_can_go_again(again):
    model = tangled(own=True)
    twin = again(again(model))
    assert_same_model(twin, model, TANGLED_INPUT)
    assert twin.to_json() == model.to_json()
    for x in (twin, model):
        x.reset(seed=5)
    assert_same_model(twin, model, TANGLED_INPUT)


def test_a_shared_layer_gets_one_summed_update(again):
    shared = nk.Dense(3)
    model = nk.Sequential(nk.Input(C=3), shared, nk.Dense(3), shared, seed=0, dtype="float64")
    twin = again(model)
    for x in (twin, model):
        nk.Trainer(x, "mse", nk.optim.sgd(0.1)).step(X, X)
    assert len(twin.weights) == 4
    assert_same_model(twin, model, X)


def test_a_cut_keeps_the_names_that_it_had_in_the_whole(again):
    x = nk.Input(C=3)
    whole = nk.Model(x, [nk.Dense(2)(x), nk.Dense(4)(x)], seed=0)
    assert list(again(whole.cut("dense_1")).weights) == ["dense_1.kernel", "dense_1.bias"]
    assert_same_model(again(whole), whole, X)


def test_a_model_and_its_copy_keep_their_own_weights(again):
    online = nk.Sequential(small(), nk.Dense(1), seed=1)
    target = online.copy()
    target.reset(seed=2)
    x = nk.Input(C=3)
    both = nk.Model(x, (online(x), target(x)))
    assert len(both.weights) == 12
    assert_same_model(again(both), both, X)
    assert_same_model(again(target), target, X)


@pytest.mark.parametrize("seed", range(3))
def test_random_nests_of_cuts_and_copies_come_back(again, seed):
    rng = random.Random(seed)
    layers = [nk.Dense(3), nk.Dense(3), nk.BatchNorm()]
    layers += nk.Compose(*layers[:2]), nk.Recompute(layers[0]), Counting(layers[1])
    models = []
    for _ in range(4):
        x = nk.Input(C=3)
        first, second, third = rng.choices(layers + 2 * models[-6:], k=3)
        model = nk.Model(x, nk.Add()(first(x), third(second(x))), seed=rng.randrange(99))
        other = model.copy()
        other.reset(seed=rng.randrange(99))
        cuts = [whole.cut(rng.choice(list(model.layers))) for whole in (model, model, other)]
        models += model, other, *cuts
    for model in models[-5:]:
        assert_same_model(again(model), model, X)


def test_a_model_in_a_field_of_a_layer_keeps_its_weights(again):
    model = nk.Sequential(nk.Input(C=3), Counting(small()), nk.Recompute(nk.Dense(2)), seed=0)
    assert_same_model(again(model), model, X)


def test_nested_models_stay_on_the_weights_of_the_loaded_one(tmp_path):
    nk.save(tangled(), tmp_path / "model.nk")
    model = nk.load(tmp_path / "model.nk")
    nested = [layer for layer in model.layers.values() if isinstance(layer, nk.Model)]
    assert len(nested) == 2
    for inner in nested:
        assert set(inner.variables.values()) <= set(model.variables.values())


def test_loading_leaves_alone_a_live_model_that_a_layer_reaches(tmp_path):
    live = small()

    @dataclass(frozen=True)
    class Reaching(nk.Layer):
        def forward(self, scope, x):
            return scope.layer("live", live)(x)

    nk.save(nk.Sequential(nk.Input(C=3), Reaching()), tmp_path / "model.nk")
    saved = predictions(live, X)
    live.reset(seed=9)
    now = dict(live.weights)
    np.testing.assert_array_equal(predictions(nk.load(tmp_path / "model.nk"), X), saved)
    np.testing.assert_equal(dict(live.weights), now)


def test_a_loaded_model_can_be_built_upon(again):
    model = small()
    twin = again(model)
    longer = nk.Sequential(twin, nk.ReLU())
    np.testing.assert_array_equal(predictions(longer, X), predictions(model, X).clip(0))
    assert longer.variables["dense.kernel"] is twin.variables["dense.kernel"]


def test_names_are_only_text_and_values_keep_their_bits(again):
    odd = 'a/b "{0}" $ref \N{SNOWMAN}\n'
    x = nk.Input(C=3, name=odd)
    model = nk.Model(x, {"$class": nk.Dense(2, name=odd)(x)}, name=odd)
    model.weights[f"{odd}.kernel"] = [[np.nan, np.inf], [-0.0, 1e-45], [1, 2]]
    twin = again(model)
    assert twin.name == odd and list(twin.outputs) == ["$class"]
    assert twin.weights[f"{odd}.kernel"].tobytes() == model.weights[f"{odd}.kernel"].tobytes()


def test_a_long_chain_needs_no_recursion(again):
    model = nk.Sequential(nk.Input(C=3), *(nk.ReLU() for _ in range(600)))
    assert len(again(model).layers) == 600


class Classifier(nk.Sequential):
    def __init__(self, labels):
        super().__init__(nk.Input(C=3), nk.Dense(len(labels)), seed=0)
        self._labels = labels


def test_a_subclass_is_pickled_whole_and_saved_as_its_graph(tmp_path):
    model = Classifier(["cat", "dog"])
    twin = pickle.loads(pickle.dumps(model))
    assert type(twin) is Classifier and twin._labels == ["cat", "dog"]
    nk.save(model, tmp_path / "model.nk")
    found = predictions(nk.load(tmp_path / "model.nk"), X)
    np.testing.assert_array_equal(found, predictions(model, X))


def test_a_used_model_and_its_cut_still_share_after_one_pickle():
    model = small()
    model.predict(X)
    twin, cut = pickle.loads(pickle.dumps((model, model.cut("dense"))))
    assert cut.variables["dense.kernel"] is twin.variables["dense.kernel"]
    np.testing.assert_array_equal(twin.predict(X), model.predict(X))


def test_a_new_process_needs_the_users_classes_and_then_agrees(tmp_path):
    model = tangled(own=True)
    nk.save(model, tmp_path / "model.nk")
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(model))
    script = """
import pickle, numpy as np, netkiln as nk
try:
    nk.load("model.nk")
except nk.FormatError as error:
    print(error)
from saved_models import TANGLED_INPUT, predictions
models = nk.load("model.nk"), pickle.load(open("model.pickle", "rb"))
np.save("y.npy", [predictions(model, TANGLED_INPUT)["y"] for model in models])
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    said = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert b"class Counting of the module saved_models" in said
    expected = predictions(model, TANGLED_INPUT)["y"]
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), [expected, expected])


def test_joblib_workers_take_a_model_with_a_local_layer_and_a_lambda():
    joblib = pytest.importorskip("joblib")

    @dataclass(frozen=True)
    class Gain(nk.Layer):
        def forward(self, scope, x):
            return x * scope.weight("gain", 3.0)

    model = nk.Sequential(small(), Gain(), nk.Lambda(lambda x: x + 1))
    (found,) = joblib.Parallel(2)([joblib.delayed(predictions)(model, X)])
    np.testing.assert_array_equal(found, predictions(model, X))


def test_any_safetensors_reader_gets_the_weights(tmp_path):
    model = small()
    nk.save(model, tmp_path / "model.nk")
    expected = {f"model/{name}": weight for name, weight in model.weights.items()}
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "model.nk"), expected)


def test_extras_come_back_and_are_not_needed_for_the_model(tmp_path):
    @dataclass(frozen=True)
    class Own(nk.optim.Plugin):
        pass

    model, path = small(), tmp_path / "run.nk"
    extra = Extra({"optimizer": Own(), "losses": [1.5]}, {"a/b": X.T[::-1], "n": np.int64(3)})
    save_model(model, path, trainer=extra)
    with opened(path, "trainer") as (twin, saved):
        assert_same_model(twin, model, X)
        assert saved.value == extra.value
        np.testing.assert_equal(saved.arrays, extra.arrays)
    Own.__qualname__ = "Gone"
    assert_same_model(nk.load(path), model, X)
    with pytest.raises(nk.FormatError, match="no agent"), opened(path, "agent"):
        pass
