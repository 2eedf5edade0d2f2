"""Inner outputs and their gradients, the halves of a model, and the callback that logs them."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparisons import assert_close, assert_same_weights, randomize

import netkiln as nk

RNG = np.random.default_rng(0)
IMAGES, X, Y = RNG.normal(size=(3, 6, 6, 2)), RNG.normal(size=(12, 4)), RNG.normal(size=(12, 2))
SERIES = [RNG.normal(size=(count, 4)) for count in (3, 1, 4)]


@pytest.fixture(autouse=True)
def reference_engine():
    with nk.settings(engine="numpy"):
        yield


def built(*layers):
    return randomize(nk.Sequential(*layers, seed=0, dtype="float64"), np.random.default_rng(1))


def twins_of(model):
    return {name: torch.tensor(x, requires_grad=True) for name, x in model.weights.items()}


def images():
    block = nk.Recompute(nk.Compose(nk.Conv(3, 3), nk.ReLU(), name="block"))
    return built(nk.Input(H=6, W=6, C=2), block, nk.MaxPool(2), nk.Dense(4))


@pytest.mark.parametrize("engine", ["numpy", "native"])
def test_activations_and_grad_cam_match_pytorch(engine):
    model, labels = images(), np.array([0, 3, 1])

    @nk.compile(x="N H W C", label="N")
    def grad_cam(x, label):
        seen = model.activations(x)
        maps, score = seen["block.relu"], nk.ops.take(seen["dense"], label, "C").sum()
        return nk.ops.relu((nk.grad(score, maps).mean("H", "W") * maps).sum("C"))

    w, x = twins_of(model), torch.tensor(IMAGES).permute(0, 3, 1, 2)
    maps = F.conv2d(x, w["block.conv.kernel"].permute(3, 2, 0, 1), w["block.conv.bias"]).relu()
    flat = F.max_pool2d(maps, 2).permute(0, 2, 3, 1).flatten(1)
    logits = flat @ w["dense.kernel"] + w["dense.bias"]
    (gradient,) = torch.autograd.grad(logits[range(3), labels].sum(), maps)
    with nk.settings(engine=engine):
        seen, heat = model.activations(IMAGES), grad_cam(IMAGES, labels)
    assert list(seen) == names_in_summary(model)[1:]
    assert_close(seen["block.relu"], maps.detach().permute(0, 2, 3, 1))
    assert_close(seen["dense.flatten"], flat.detach())
    assert_close(heat, (gradient.mean((2, 3), True) * maps).sum(1).relu().detach())


def test_a_layer_inside_a_cell_has_an_output_and_a_gradient_at_each_step():
    model = built(nk.Input(T=None, C=4), nk.RNN(3, activation=nk.Tanh()), nk.LastStep())

    @nk.compile(x="N T? C")
    def gradient(x):
        seen = model.activations(x)
        return nk.grad(seen["last_step"].sum(), seen["rnn.activation"])

    w, seen, found = twins_of(model), model.activations(SERIES, "rnn.*"), gradient(SERIES)
    for row, steps, own in zip(SERIES, seen["rnn.activation"], found):
        states = [torch.zeros(3).double()]
        for x in torch.tensor(row) @ w["rnn.kernel"] + w["rnn.bias"]:
            states.append(torch.tanh(x + states[-1] @ w["rnn.recurrent"]))
        assert_close(steps, torch.stack(states[1:]).detach())
        assert_close(
            own[: len(row)], torch.stack(torch.autograd.grad(states[-1].sum(), states[1:]))
        )


def test_a_layer_that_changes_nothing_has_a_gradient_of_its_own():
    x = nk.Input(C=4)
    model = nk.Model(x, nk.Add()(x, nk.Rescale(3)(nk.Dropout(0.5)(x))))

    @nk.compile(x="N C")
    def gradient(x):
        seen = model.activations(x)
        return nk.grad(seen["add"].sum(), seen["dropout"])

    assert (gradient(X) == 3).all()


@dataclass(frozen=True)
class Heads(nk.Layer):
    def forward(self, scope, x):
        x = scope.layer("norm", nk.BatchNorm())(x)
        scope.add_loss("early", x.mean("C"))
        hidden = scope.layer("hidden", nk.Dense(3))(x)
        scope.add_loss("late", hidden.mean("C"))
        return {"low": nk.ops.tanh(hidden), "high": 2 * hidden}


def towers():
    tower = nk.Sequential(nk.Input(C=4), nk.Dense(4), nk.Tanh(), name="tower", dtype="float64")
    a, b = nk.Input(C=4, name="a"), nk.Input(C=4, name="b")
    heads = Heads()(nk.Add()(tower(a), tower(b), a))
    return randomize(nk.Model([a, b], heads, dtype="float64"), RNG)


def sequences():
    body = nk.Sequential(nk.Input(T=None, C=4), nk.Attention(2), dtype="float64")
    return built(body, nk.Bidirectional(nk.RNN(2)), nk.GlobalMeanPool())


def test_further_uses_and_outputs_get_names_and_batches_are_joined():
    model, x = towers(), [X, -X]
    seen = model.activations(x, ["tower", "heads"], batch_size=5)
    assert list(seen) == ["tower", "tower:1", "heads[low]", "heads[high]"]
    assert_close(seen["tower:1"], model.layers["tower"].predict(-X))
    assert_close(seen["heads[high]"], model.predict(x)["high"])
    assert model.activations([X[0], X[1]])["add"].shape == (4,)
    with pytest.raises(nk.UsageError, match=r"Did you mean 'tower.dense'"):
        model.activations(x, "tower.dens")


def names_in_summary(model):
    return list(dict.fromkeys(line.split()[0] for line in model.summary().splitlines()[2:-2]))


@pytest.mark.parametrize(
    ("build", "x"),
    [(images, {"input": IMAGES}), (towers, {"a": X, "b": -X}), (sequences, {"input": SERIES})],
)
def test_the_halves_at_every_name_make_the_whole(build, x):
    def on(part, values):
        keys = [line.split()[0] for line in part.summary().splitlines() if " Input " in line]
        return part.predict({key: values[key] for key in keys})

    def flat(y):
        return np.concatenate([np.ravel(x) for x in (y.values() if isinstance(y, dict) else y)])

    model = build()
    seen, whole = model.activations(x) | x, flat(model.predict(x))
    for name in set(names_in_summary(model)) - {"heads"}:
        middle = on(model.cut(name), x)
        assert_close(flat(middle), flat(seen[name]), what=name)
        assert_close(flat(on(model.cut(after=name), x | {name: middle})), whole, what=name)


def test_a_back_has_only_the_inputs_and_weights_that_it_needs():
    model = images()
    back = model.cut(after="block.conv")
    assert list(back.weights) == ["dense.kernel", "dense.bias"] and len(back.inputs) == 1
    assert len(model.cut(after="dense.flatten").inputs) == 1
    middle = model.cut("max_pool", after="block.conv")
    assert middle.predict(np.full((4, 4, 3), -1.0)).tolist() == np.zeros((2, 2, 3)).tolist()
    nk.Trainer(back, "mse").step(np.ones((1, 4, 4, 3)), np.ones((1, 4)))
    assert_close(model.weights["dense.bias"], back.weights["dense.bias"])
    assert len(towers().cut(after="tower").inputs) == 3  # the other tower's, and the skip's
    assert len(towers().cut(after="add").inputs) == 1


def test_halves_of_a_layer_keep_their_own_losses_and_state_and_are_saved(tmp_path):
    model = towers()
    front, back = model.cut("heads.hidden"), model.cut(after="heads.hidden")
    mean = model.weights["heads.norm.mean"]
    assert list(nk.compile(x="N C")(lambda x: back.with_losses(x, training=True)[1])(X[:, :3])) == [
        "late"
    ]
    assert_close(model.weights["heads.norm.mean"], mean)
    assert list(nk.Trainer(front).evaluate([X, X])) == ["loss", "early_loss"]
    whole = nk.Sequential(front, back)
    nk.save(whole, tmp_path / "whole.nk")
    assert_close(
        nk.load(tmp_path / "whole.nk").predict([X, X])["low"], model.predict([X, X])["low"]
    )


def test_a_back_cannot_begin_after_a_layer_that_may_not_run():
    class Final(nk.Layer):
        def forward(self, scope, x):
            return x if scope.training else scope.layer("squash", nk.Tanh())(x)

    with pytest.raises(nk.UsageError, match="'squash' does not run in every mode"):
        nk.Sequential(nk.Input(C=4), Final()).cut(after="final.squash")


def test_the_callback_logs_what_pytorch_computes_and_changes_nothing(tmp_path):
    def new_trainer():
        model = built(nk.Input(C=4), nk.Dense(5, activation="relu"), nk.Dense(2))
        return nk.Trainer(model, "mse", nk.optim.sgd(0.1), seed=0)

    log, watched, plain = (
        nk.callbacks.LayerStatistics(tmp_path, steps=2),
        *(new_trainer() for _ in "ab"),
    )
    watched.fit(X, Y, epochs=3, callbacks=[log])
    plain.fit(X, Y, epochs=2)
    w = twins_of(plain.model)
    hidden = (torch.tensor(X) @ w["dense.kernel"] + w["dense.bias"]).relu()
    hidden.retain_grad()
    F.mse_loss(hidden @ w["dense_1.kernel"] + w["dense_1.bias"], torch.tensor(Y)).backward()
    kernel = w["dense.kernel"]
    size = max(x.abs().mean() for x in (kernel, kernel - 0.1 * kernel.grad))
    expected = {
        "activation_mean/dense": hidden.mean(),
        "activation_std/dense": hidden.std(correction=0),
        "activation_zeros/dense": (hidden == 0).double().mean(),
        "gradient_std/dense": hidden.grad.std(correction=0),
        "weight_gradient_std/dense.kernel": kernel.grad.std(correction=0),
        "update_ratio/dense.kernel": 0.1 * kernel.grad.abs().mean() / size,
    }
    for name, value in expected.items():
        assert list(log.history[name]) == [1, 2]
        assert log.history[name][2] == pytest.approx(value.item()), name
    plain.fit(X, Y)
    assert_same_weights(watched.model.weights, plain.model.weights)
    assert b"update_ratio/dense.kernel" in next(tmp_path.iterdir()).read_bytes()


def test_the_callback_waits_for_an_update_and_leaves_state_and_draws_alone():
    def fitted(*callbacks):
        model = built(nk.Input(C=4), nk.Dense(5), nk.BatchNorm(), nk.Dropout(0.5), nk.Dense(2))
        chain = nk.optim.Optimizer(nk.optim.Accumulate(3), nk.optim.sgd(0.1))
        nk.Trainer(model, "mse", chain, seed=0).fit(X, Y, batch_size=4, callbacks=callbacks)
        return model.weights

    assert_same_weights(fitted(log := nk.callbacks.LayerStatistics()), fitted())
    assert log.history["update_ratio/dense.kernel"][1] > 0
