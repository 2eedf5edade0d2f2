"""Training on padded sequences, whole and in chunks."""

import numpy as np
import pytest
import tensor_oracles
import torch
import torch.nn.functional as F
from comparisons import assert_close, assert_same_weights
from sklearn import metrics as sk

import netkiln as nk

RNG = np.random.default_rng(0)
LENGTHS = [8, 3, 5, 0, 7, 6, 4, 8]
XS = [RNG.normal(size=(length, 2)) for length in LENGTHS]
YS = [(x[:, 0] > 0) + (x[:, 1] > 1) * 1 for x in XS]


def padded(rows, fill, left=False):
    room = max(map(len, rows))
    valid = np.arange(room) < np.array([[len(row)] for row in rows])
    valid = valid[:, ::-1] if left else valid
    values = np.full((*valid.shape, *rows[0].shape[1:]), fill)
    values[valid] = np.concatenate(rows)
    return nk.Masked(values, valid)


def tagger(*layers, loss="cross_entropy", rate=0, **options):
    model = nk.Sequential(nk.Input(T=None, C=2), *layers, seed=0, dtype="float64")
    return nk.Trainer(model, loss, nk.optim.sgd(rate), seed=0, **options)


def scalar(output, target):
    return nk.losses.cross_entropy(output, target)


def test_scores_cover_the_valid_steps_however_they_are_padded():
    trainer = tagger(nk.Dense(3), metrics=["accuracy", "f1", "auc", scalar])
    logits, labels = trainer.model.predict(np.concatenate(XS)[None])[0], np.concatenate(YS)
    p = torch.tensor(logits).softmax(1).numpy()
    expected = {
        "loss": sk.log_loss(labels, p),
        "accuracy": sk.accuracy_score(labels, p.argmax(1)),
        "f1": sk.f1_score(labels, p.argmax(1), average="macro"),
        "auc": sk.roc_auc_score(labels, p, multi_class="ovr"),
        "scalar": sk.log_loss(labels, p),
    }
    for x, y in (
        (XS, YS),
        (padded(XS, np.nan), YS),
        (XS, padded(YS, -100).values),
        (padded(XS, 0.0, left=True).values, padded(YS, np.nan, left=True)),
    ):
        assert trainer.evaluate(x, y, batch_size=4) == pytest.approx(expected, 1e-9)
    history = trainer.fit([x.tolist() for x in XS], [y.tolist() for y in YS], batch_size=4)
    assert {name: x[0] for name, x in history.items()} == pytest.approx(expected, 1e-9)
    assert trainer.evaluate([[], XS[0]], [[], YS[0]], batch_size=1) == trainer.evaluate(
        XS[:1], YS[:1]
    )


def test_weights_of_steps_and_of_classes_skip_the_padding():
    trainer, weights = tagger(nk.Dense(3)), [RNG.random(length) for length in LENGTHS]
    logits, labels = trainer.model.predict(np.concatenate(XS)[None])[0], np.concatenate(YS)
    p = torch.tensor(logits).softmax(1).numpy()
    for given, flat in (
        (weights, np.concatenate(weights)),
        (padded(weights, np.nan).values, np.concatenate(weights)),
        (np.arange(8), np.repeat(np.arange(8), LENGTHS)),
    ):
        loss = trainer.evaluate(XS, YS, sample_weight=given)["loss"]
        assert_close(loss, sk.log_loss(labels, p, sample_weight=flat))
    history = trainer.fit(XS, padded(YS, 0).values, class_weight="balanced")
    assert_close(
        history["loss"], [sk.log_loss(labels, p, sample_weight=1 / np.bincount(labels)[labels])]
    )


def test_the_gradient_behind_a_window_is_the_count_weighted_mean():
    trainer, ys = tagger(nk.Conv(3, 4)), [y[3:] for y in YS]
    kernel = torch.tensor(trainer.model.weights["conv.kernel"], requires_grad=True)
    logits = [F.conv1d(torch.tensor(x).T, kernel.permute(2, 1, 0)).T for x in XS if len(x) > 3]
    expected = F.cross_entropy(torch.cat(logits), torch.tensor(np.concatenate(ys)))
    expected.backward()
    assert_close(trainer.gradients(XS, ys)["conv.kernel"], kernel.grad)
    assert_close(trainer.step(padded(XS, np.nan), padded(ys, -1).values), expected.item())
    with pytest.raises(nk.ShapeError, match="output of 5 along T, but a target of 8"):
        trainer.step(XS, YS)


def anywhere(rows, side, room=9, seed=0):
    rows = [np.asarray(row, float) for row in rows]
    return rows if side == "list" else tensor_oracles.padded(rows, room, side, seed=seed)


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("side", ["list", "right", "left", "holes"])
def test_targets_and_weights_go_with_their_steps_wherever_the_padding_lies(side, window):
    trainer = tagger(nk.Conv(4, window), nk.GRU(3), metrics=["accuracy", scalar_or_not])
    ys = [y[window - 1 :] for y in YS]
    weights = [np.linspace(1, 2, len(y)) for y in ys]
    with nk.settings(engine="numpy"):
        expected = trainer.evaluate(XS, ys, sample_weight=weights)
        for own, other in (
            ("list", "left"),
            ("right", "holes"),
            ("left", "list"),
            ("holes", "right"),
        ):
            x, y, w = anywhere(XS, side), anywhere(ys, own, seed=1), anywhere(weights, other, 8, 2)
            assert trainer.evaluate(x, y, sample_weight=w, batch_size=3) == pytest.approx(expected)


def scalar_or_not(output, target):
    return abs(output.sum("C") - target)


@pytest.mark.parametrize("side", ["right", "left", "holes"])
def test_a_target_may_leave_out_some_steps(side):
    trainer, x, y = tagger(nk.Dense(3)), anywhere(XS, side), anywhere(YS, side)
    chosen = np.random.default_rng(1).random(x.valid.shape) < 0.6
    both = chosen & x.valid
    expected = trainer.evaluate(x.values[both][None], y.values[both][None])
    for valid in (both, chosen) if side == "right" else (both,):
        assert trainer.evaluate(x, nk.Masked(y.values, valid)) == pytest.approx(expected)


def test_targets_whose_steps_cannot_be_told_are_refused():
    x, ys = padded(XS, 0.0, left=True), [y[3:] for y in YS]
    with nk.settings(engine="numpy"):
        with pytest.raises(nk.ShapeError, match="output of 3 along T, but a target of 2"):
            tagger(nk.Dense(3)).step(x, padded([YS[0], YS[1][:2], *YS[2:]], 0))
        with pytest.raises(nk.ShapeError, match="output of 8 along T, but a target of 3"):
            tagger(nk.Dense(3)).step(x.values, YS)
        with pytest.raises(nk.ShapeError, match="unknown where those of the target lie"):
            tagger(nk.Conv(3, 4)).step(x, padded(ys, 0, left=True).values)


def test_an_empty_sequence_has_no_loss_and_its_label_is_not_read():
    trainer = tagger(nk.GlobalMeanPool(), nk.Dense(3))
    labels, filled = np.array([0, 1, 2, -1, 0, 1, 2, 0]), [x for x in XS if len(x)]
    assert trainer.evaluate(XS, labels) == pytest.approx(
        trainer.evaluate(filled, labels[labels >= 0])
    )


def test_truncation_follows_pytorch():
    trainer = tagger(nk.RNN(3), rate=0.5)
    w = {k: torch.tensor(x, requires_grad=True) for k, x in trainer.model.weights.items()}
    x, y = padded(XS, 0.0), torch.tensor(padded(YS, -100).values)
    peer, total = torch.optim.SGD(w.values(), 0.5), 0
    for _ in range(2):
        state = torch.zeros(8, 3, dtype=torch.float64)
        for xs, ys in zip(torch.tensor(x.values).split(3, 1), y.split(3, 1)):
            states, state = [], state.detach()
            for step in xs.unbind(1):
                state = torch.tanh(
                    step @ w["rnn.kernel"] + state @ w["rnn.recurrent"] + w["rnn.bias"]
                )
                states.append(state)
            loss = F.cross_entropy(torch.stack(states, 2), ys)
            peer.zero_grad(), loss.backward(), peer.step()
            total += loss.item() * (ys >= 0).sum().item() / (2 * sum(LENGTHS))
    history = trainer.fit(2 * XS, 2 * YS, batch_size=8, shuffle=False, truncate=3)
    assert trainer.steps == 6
    assert_close(history["loss"], [total])
    for name, weight in w.items():
        assert_close(trainer.model.weights[name], weight.detach(), what=name)


@pytest.mark.parametrize(
    ("side", "target_side"),
    [("left", "list"), ("holes", "left"), ("list", "holes"), ("left", None), ("holes", None)],
)
def test_chunks_are_cut_by_each_rows_own_steps(side, target_side):
    expected, trainer = (tagger(nk.GRU(3), rate=0.5) for _ in range(2))
    weights, options = [np.linspace(1, 2, n) for n in LENGTHS], {"batch_size": 4, "truncate": 3}
    y, w = (anywhere(x, target_side or side) for x in (YS, weights))
    y, w = (y, w) if target_side else (y.values, w.values)
    with nk.settings(engine="numpy"):
        history = expected.fit(XS, YS, sample_weight=weights, **options)
        found = trainer.fit(anywhere(XS, side), y, sample_weight=w, **options)
    assert_close(found["loss"], history["loss"])
    assert trainer.steps == expected.steps
    for name, weight in expected.model.weights.items():
        assert_close(trainer.model.weights[name], weight, what=name)


def test_chunks_skip_the_padding_that_the_model_marks():
    def short(x):
        nk.ops.check(x.count("T") <= 3, "The model's checks are for the chunks alone.")
        return x

    def trained(x, y):
        layers = nk.Embedding(4, 3, padding=0), nk.LearnedPositions(99), nk.Lambda(short), nk.GRU(3)
        model = nk.Sequential(nk.Input(T=None, dtype="int32"), *layers, seed=0)
        with nk.settings(engine="numpy"):
            nk.Trainer(model, "cross_entropy", nk.optim.sgd(0.5), seed=0).fit(x, y, truncate=3)
        return model.weights

    ids = [y + 1 for y in YS]
    expected, left = trained(ids, YS), padded(ids, 0, left=True).values
    for y in YS, padded(YS, -1, left=True).values:
        for name, weight in trained(left, y).items():
            assert_close(weight, expected[name], what=name)


def test_a_truncated_run_goes_on_from_between_two_chunks(tmp_path):
    whole, options = tagger(nk.LSTM(3), rate=0.5), {"batch_size": 4, "truncate": 4}
    x, saving = padded(XS, np.nan), nk.callbacks.Checkpoint(tmp_path / "{step}.nk", steps=1)
    history = whole.fit(x, YS, callbacks=[saving], **options)
    for step in (1, 2, 3):
        trainer = nk.Trainer.load(tmp_path / f"{step}.nk")
        assert trainer.fit(x, YS, **options) == history
        assert_same_weights(trainer.model.weights, whole.model.weights)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([nk.LSTM(3), nk.LastStep()], "must have a value for every step"),
        ([nk.Bidirectional(nk.GRU(2))], "bidirectional"),
        ([nk.Conv(3, 3)], 'padding="same"'),
        ([nk.ReverseTime(), nk.GRU(3), nk.ReverseTime()], "'reverse_time.*' reverses time"),
    ],
)
def test_truncation_refuses_models_that_have_no_meaning_in_chunks(layers, message):
    with pytest.raises(nk.UsageError, match=message):
        tagger(*layers).fit(np.ones((2, 4, 2)), np.zeros((2, 4)), truncate=2)


def test_attention_and_windows_train_on_each_chunk_as_on_a_sequence():
    def layers():
        return nk.Conv(4, 3, padding="same"), nk.Attention(2), nk.Dropout(0.2), nk.Dense(3)

    cut, expected = tagger(*layers(), rate=0.5), tagger(*layers(), rate=0.5)
    with nk.settings(engine="numpy"):
        cut.fit(XS, YS, shuffle=False, truncate=5)
        for span in (slice(5), slice(5, 10)):
            expected.step([x[span] for x in XS], [y[span] for y in YS])
    for name, weight in expected.model.weights.items():
        assert_close(cut.model.weights[name], weight, what=name)


@pytest.mark.parametrize("x", [XS, padded(XS, np.nan)], ids=["list", "masked"])
def test_lists_must_agree_in_every_row_and_not_only_in_the_longest(x):
    trainer, swapped = tagger(nk.Dense(3)), [YS[i] for i in (0, 2, 1, 3, 4, 5, 6, 7)]
    with nk.settings(engine="numpy"):
        for run in (trainer.step, trainer.gradients, trainer.evaluate, trainer.fit):
            with pytest.raises(
                nk.ShapeError, match=r"output of [35] along T, but a target of [35]"
            ):
                run(x, swapped)
            with pytest.raises(nk.ShapeError, match=r"^sample_weight: .*but a weight of [35]"):
                run(x, YS, sample_weight=swapped)
        with pytest.raises(nk.ShapeError, match="but a target of"):
            trainer.fit(x, swapped, truncate=2)
        trainer.evaluate(x, padded(swapped, 0))  # a mask leaves steps out on purpose
    assert trainer.steps == 0


def test_steps_that_the_model_masks_keep_their_place_in_a_list_of_targets():
    layers = nk.Embedding(5, 3, padding=0), nk.GRU(3)
    trainer = nk.Trainer(nk.Sequential(nk.Input(T=None, dtype="int32"), *layers), "cross_entropy")
    with nk.settings(engine="numpy"):
        scores = trainer.evaluate([[1, 0, 2], [3]], [[0, -1, 1], [2]])
        assert scores == pytest.approx(trainer.evaluate([[1, 2], [3]], [[0, 1], [2]]))


def test_a_batch_may_hold_only_rows_that_are_shorter_than_a_window():
    trainer, ys = tagger(nk.Conv(3, 4)), [y[3:] for y in YS]
    with nk.settings(engine="numpy"):
        alone, together = (trainer.evaluate(XS, ys, batch_size=size) for size in (1, 8))
    assert alone == pytest.approx(together)
