"""What is learned does not depend on how the rows fall into batches."""

import numpy as np
import pytest
from comparisons import assert_close, assert_same_weights
from worker_threads import fit_all

import netkiln as nk
from netkiln import optim
from netkiln.optim import Accumulate, Optimizer


def one_weight(optimizer, loss="mse", **sizes):
    model = nk.Sequential(nk.Input(**sizes, C=1), nk.Dense(1, init=0, bias=False), dtype="float64")
    return nk.Trainer(model, loss, optimizer, seed=0)


def weight_of(trainer):
    return trainer.model.weights["dense.kernel"].item()


@pytest.mark.parametrize("batch_size", [1, 32, 2000])
@pytest.mark.parametrize("kind", ["class_weight", "sample_weight"])
def test_balanced_weights_give_even_odds_at_any_batch_size(kind, batch_size):
    y = np.arange(2000) % 100 == 0
    weights = {kind: "balanced" if kind == "class_weight" else np.where(y, 50, 50 / 99)}
    trainer = one_weight(optim.sgd(batch_size / 4000), "binary_cross_entropy")
    trainer.model.weights["dense.kernel"] = [[-1.0]]
    trainer.fit(np.ones((2000, 1)), y, batch_size=batch_size, epochs=40, **weights)
    assert abs(weight_of(trainer)) < 0.05


def test_the_pull_of_a_row_ignores_the_weights_beside_it_and_the_score_is_their_mean():
    model = nk.Sequential(nk.Input(C=2), nk.Dense(1, init=0, bias=False))
    trainer = nk.Trainer(model, "mse", optim.sgd(0))
    for beside in (0, 1, 98):
        batch = np.eye(2), [1.0, 3.0], [2, beside]
        assert trainer.gradients(*batch)["dense.kernel"].tolist() == [[-2], [-3 * beside]]
        assert trainer.step(*batch) == pytest.approx((2 + 9 * beside) / (2 + beside))


def test_accumulate_counts_each_batch_by_its_rows():
    trainer = one_weight(Optimizer(Accumulate(2), optim.sgd(0.5)))
    trainer.fit(np.ones((4, 1)), [1.0, 1, 1, 5], batch_size=3, shuffle=False)
    assert weight_of(trainer) == pytest.approx(2)


def test_accumulate_counts_the_rows_in_a_step_of_ones_own():
    for examples, expected in ((None, 2), (1, 3)):
        weight = nk.Weight(0.0)
        updater = Optimizer(Accumulate(3), optim.sgd(0.5)).bind(weight)

        @nk.compile(y="N")
        def step(y, weight=weight, updater=updater, examples=examples):
            updater.minimize(((weight - y) ** 2).mean() + 0 * weight, examples=examples)

        step(np.ones(3)), step(np.array([5.0]))
        assert weight.numpy() == 0
        updater.flush()
        assert weight.numpy() == pytest.approx(expected)


CHAINS = {
    "whole groups": lambda rest: (Accumulate(2), rest),
    "an unfinished group": lambda rest: (optim.SkipNonFinite(), Accumulate(7), rest),
    "groups of groups": lambda rest: (Accumulate(3), Accumulate(5), rest),
    "behind a penalty": lambda rest: (optim.Average(), optim.L2(0), Accumulate(7), rest),
}


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("chain", CHAINS)
def test_accumulate_is_the_large_batch(chain, workers, rng):
    x = [rng.normal(size=(length, 1)) for length in rng.integers(1, 8, 14)]
    y, rest = [row + 1 for row in x], optim.adamw(0.1, schedule=optim.Cosine(9))
    data = {"x": x, "y": y, "sample_weight": rng.random(14), "epochs": 3, "shuffle": False}
    large, small = (
        one_weight(rest, T=None),
        [one_weight(Optimizer(*CHAINS[chain](rest)), T=None) for _ in range(workers)],
    )
    large.fit(**data, batch_size=8 if chain == "whole groups" else 14)
    if workers == 1:
        small[0].fit(**data, batch_size=4)
    else:
        fit_all(small, data | {"batch_size": 4})
    assert_close(weight_of(small[0]), weight_of(large))
    assert small[0].updater.state[":count"].numpy() == large.updater.state[":count"].numpy()


def by_step_and_by_row(optimizer):
    x = nk.Input(T=None, C=1)
    hidden = nk.Dense(2, activation="tanh")(x)
    outputs = {"row": nk.Dense(1)(nk.LastStep()(hidden)), "step": nk.Dense(1)(hidden)}
    model = nk.Model(x, outputs | {"wide": nk.Dense(2)(hidden)}, dtype="float64", seed=0)
    return nk.Trainer(model, "mse", optimizer, loss_weights={"step": 3.0}, seed=0)


def sequences(rng, lengths):
    x = [rng.normal(size=(length, 1)) for length in lengths]
    wide = [row.repeat(2, 1) for row in x]
    return x, {"row": rng.normal(size=len(x)), "step": [row + 1 for row in x], "wide": wide}


@pytest.mark.parametrize(
    ("chain", "workers", "size"),
    [*((chain, 1, 4) for chain in CHAINS), ("whole groups", 2, 4), ("groups of groups", 1, 1)],
)
def test_accumulate_is_the_large_batch_for_each_of_several_outputs(chain, workers, size, rng):
    (x, y), rest = sequences(rng, rng.integers(1, 8, 14)), optim.sgd(0.1)
    data = {"x": x, "y": y, "epochs": 2, "shuffle": False}
    large = by_step_and_by_row(rest)
    small = [by_step_and_by_row(Optimizer(*CHAINS[chain](rest))) for _ in range(workers)]
    with nk.settings(engine="numpy"):
        large.fit(**data, batch_size=8 if chain == "whole groups" else 14)
        if workers == 1:
            small[0].fit(**data, batch_size=size)
        else:
            fit_all(small, data | {"batch_size": size})
    for name, expected in large.model.weights.items():
        assert_close(small[0].model.weights[name], expected)


def test_accumulate_weighs_outputs_apart_in_plain_arrays_and_across_a_file(rng, tmp_path):
    x, y = sequences(rng, [1, 6, 3])
    large, small = (by_step_and_by_row(Optimizer(Accumulate(n), optim.sgd(0.1))) for n in (1, 3))
    large.step(x, y)
    for i in range(3):
        small.step(x[i][None], {name: np.asarray(own[i])[None] for name, own in y.items()})
        small.save(tmp_path / "run.nk")
        small = nk.Trainer.load(tmp_path / "run.nk")
    for name, expected in large.model.weights.items():
        assert_close(small.model.weights[name], expected)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_batch_whose_outputs_are_not_told_apart_counts_once(order, rng):
    x, y = sequences(rng, [3])
    large, small = (by_step_and_by_row(Optimizer(Accumulate(n), optim.sgd(0.1))) for n in (1, 2))
    steps = (lambda: small.step(x, y)), (lambda: small.updater.apply(large.gradients(x, y)))
    for index in order:
        steps[index]()
    large.step(x, y)
    for name, expected in large.model.weights.items():
        assert_close(small.model.weights[name], expected)


def test_a_flush_is_an_update_like_any_other_and_with_nothing_held_it_is_none():
    chain = Optimizer(optim.Average(None), optim.Momentum(), Accumulate(4), optim.sgd(0.5))
    trainer = one_weight(chain)
    trainer.fit(np.ones((1, 1)), [3.0])
    before = {key: x.numpy() for key, x in trainer.updater.state.items()}
    trainer.updater.flush()
    assert_same_weights({key: x.numpy() for key, x in trainer.updater.state.items()}, before)
    assert before["dense.kernel:1.velocity"] == -6
    assert weight_of(trainer) == before["dense.kernel:0.averaged_weight"] == 3
