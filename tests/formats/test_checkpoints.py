"""Saving and restoring a user's own loop."""

import numpy as np
import pytest
from saved_models import small

import netkiln as nk


def loop(seed, optimizer=None, width=4):
    model = nk.Sequential(
        nk.Input(C=3),
        nk.Dense(width),
        nk.BatchNorm(),
        nk.Dropout(0.5),
        nk.Lambda(lambda x: x * x),
        seed=seed,
    )
    scale = nk.Weight(1.0 + seed)
    updater = (optimizer or nk.optim.adam(0.1)).bind({"model": model, "scale": scale})

    @nk.compile(x="N C", seed=seed)
    def step(x):
        loss = ((model(x, training=True) * scale - 1) ** 2).mean()
        updater.minimize(loss)
        return loss

    rng = np.random.default_rng(seed)
    return {"rng": rng, "step": step, "scale": scale, "model": model, "updater": updater}


def advance(run, steps):
    return [float(run["step"](run["rng"].normal(size=(5, 3)))) for _ in range(steps)]


def snapshot(run):
    variables = {**run["model"].variables, **run["updater"].state, "scale": run["scale"]}
    arrays = {name: x.numpy() for name, x in variables.items()}
    return arrays, run["step"].seed, run["step"].calls, run["rng"].bit_generator.state


def test_a_restored_loop_goes_on_bit_for_bit(tmp_path):
    first, second = loop(0), loop(1)
    advance(first, 3)
    first["updater"].rate = 0.05
    first["model"].freeze("dense.bias")
    nk.save(first, tmp_path / "run.nk")
    advance(second, 1)
    assert nk.restore(second, tmp_path / "run.nk") == {}
    assert advance(second, 3) == advance(first, 3)
    np.testing.assert_equal(snapshot(second), snapshot(first))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: loop(1, nk.optim.sgd(0.1)), "in 'updater'"),
        (lambda: loop(1, width=5), r"'dense.kernel' is float32\[3, 5\] in 'model'"),
        (lambda: loop(1) | {"critic": small()}, "but no 'critic'"),
        (lambda: loop(1) | {"epoch": small()}, "'epoch' is a value in it, but got a Sequential"),
        (lambda: loop(1) | {"rng": np.random.Generator(np.random.Philox(0))}, "Philox"),
    ],
)
def test_one_misfit_leaves_everything_as_it_was(tmp_path, spoil, message):
    nk.save(loop(0) | {"epoch": 3}, tmp_path / "run.nk")
    run = spoil()
    before = snapshot(run)
    with pytest.raises(nk.FormatError, match=message):
        nk.restore(run, tmp_path / "run.nk")
    np.testing.assert_equal(snapshot(run), before)


def test_values_and_arrays_are_returned_and_other_names_may_be_left_out(tmp_path):
    values = {"epoch": 3, "best": float("inf"), "replay": np.arange(6, dtype=">i2")[::-2]}
    twister = np.random.Generator(np.random.MT19937(0))
    nk.save(loop(0) | values | {"twister": twister}, tmp_path / "run.nk")
    scale, other = nk.Weight(9.0), np.random.Generator(np.random.MT19937(1))
    found = nk.restore({"scale": scale, "twister": other, "epoch": 0}, tmp_path / "run.nk")
    np.testing.assert_equal(found, values)
    assert scale.numpy() == 1 and other.random() == twister.random()


def test_a_model_alone_takes_the_weights_of_its_file(tmp_path):
    model, other = small(), small()
    model.reset(seed=1)
    nk.save(model, tmp_path / "model.nk")
    nk.restore(other, tmp_path / "model.nk")
    np.testing.assert_equal(dict(other.weights), dict(model.weights))


def test_the_wrong_call_for_a_file_names_the_right_one(tmp_path):
    nk.save(small(), tmp_path / "model.nk")
    nk.save({"actor": small()}, tmp_path / "run.nk")
    with pytest.raises(nk.FormatError, match=r"nk\.restore"):
        nk.load(tmp_path / "run.nk")
    with pytest.raises(nk.FormatError, match="holds 'actor'"):
        nk.restore(small(), tmp_path / "run.nk")
    with pytest.raises(nk.FormatError, match=r"nk\.load"):
        nk.restore({"actor": small()}, tmp_path / "model.nk")


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"a/b": 1}, "without a slash"),
        ({"critics": [small()]}, "a name of its own"),
        ({"words": np.array(["a"])}, "real numbers"),
        ({"log": print}, "Cannot save log"),
    ],
)
def test_what_cannot_be_restored_is_not_saved(tmp_path, objects, message):
    with pytest.raises(nk.UsageError, match=message):
        nk.save(objects, tmp_path / "run.nk")
    assert not list(tmp_path.iterdir())
