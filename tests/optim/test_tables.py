"""Updates that touch only the rows of a batch."""

import pickle
import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest
from worker_threads import fit_all

import netkiln as nk
from netkiln import engines, ops, optim
from netkiln.optim import binding
from netkiln.optim.updater import binding_of

ROWS, UNITS = 4099, 16
TABLE = "embedding.table"


@dataclass(frozen=True)
class Signum(optim.Plugin):
    def delta(self, delta, update):
        mean = update.slot("mean", 0.5)
        return ops.tanh(mean.set(0.9 * mean + delta)) + 0.01 * update.weight


@dataclass(frozen=True)
class RowAdagrad(optim.Plugin):
    def delta(self, delta, update):
        total = update.slot("total", axes=delta.axes[0])
        return delta / (ops.sqrt(total.set(total + (delta * delta).sum("C"))) + 1e-6)


@dataclass(frozen=True)
class Centered(optim.Plugin):
    def delta(self, delta, update):
        return delta - delta.mean(delta.axes[0])


@dataclass(frozen=True)
class Mean(nk.Layer):
    def forward(self, scope, x):
        return x.mean("T")


def chain(*plugins):
    return optim.Optimizer(*plugins, optim.LearningRate(0.05))


BY_ROWS = {
    **{
        x: getattr(optim, x)()
        for x in ["adam", "amsgrad", "adamw", "nadam", "adagrad", "adadelta", "lion"]
    },
    "momentum": optim.sgd(0.1, momentum=0.9, nesterov=True),
    "clipped": chain(optim.ClipGlobalNorm(0.1), optim.Adam(), optim.ClipNorm(1), optim.L1(0.1)),
    "scheduled": chain(optim.SkipNonFinite(), optim.RMSProp(centered=True), optim.Cosine(5)),
    "own": chain(Signum()),
    "own, by row": chain(optim.Only("embedding", RowAdagrad())),
}
WHOLE = {
    "lamb": optim.lamb(),
    "muon": optim.muon(),
    "average": chain(optim.Adam(), optim.Average(0.5)),
    "accumulate": chain(optim.Accumulate(2), optim.Adam()),
    "centered": chain(optim.Only("embedding", Centered())),
}


def towers(sparse=True, rows=ROWS, dtype="float64"):
    """One table for a padded sequence and for a single id."""
    table = nk.Embedding(rows, UNITS, padding=0, sparse=sparse)
    words, word = nk.Input(T=None, dtype="int32"), nk.Input(dtype="int64")
    mean = Mean()(table(words))
    return nk.Model([words, word], nk.Dense(1)(nk.Add()(mean, table(word))), seed=0, dtype=dtype)


def batches(count=4, size=6):
    rng = np.random.default_rng(0)
    for _ in range(count):
        words = rng.choice([0, 1, 2, 3, 7, 50, 99, ROWS - 1, *rng.integers(1, 40, 8)], (size, 3))
        words[:, 0] = rng.integers(1, 30, size)
        yield [words, rng.integers(1, 9, size)], rng.normal(size=(size, 1))


def trained(optimizer, model=None):
    trainer = nk.Trainer(model or towers(), "mse", optimizer, seed=0)
    for x, y in batches():
        trainer.step(x, y)
    return trainer


def everything(trainer):
    return dict(trainer.model.weights) | {k: x.numpy() for k, x in trainer.updater.state.items()}


def assert_same(a, b, tolerance=0):
    assert a.keys() == b.keys()
    for name in a:
        np.testing.assert_allclose(a[name], b[name], tolerance, tolerance, err_msg=name)


@pytest.fixture
def passes(monkeypatch):
    """The kernels of the table's size in the programs that are compiled."""
    found, prepare = [], engines.prepare

    def recording(*arguments):
        runner = prepare(*arguments)
        found.extend(x for x in runner.stage_texts(["fuse"])[1].values() if f"< {ROWS}" in x)
        return runner

    monkeypatch.setattr(engines, "prepare", recording)
    return found


def test_adam_is_the_sparse_adam_of_pytorch():
    torch = pytest.importorskip("torch")
    model = towers()
    model.freeze("dense")
    table = torch.tensor(model.weights[TABLE], requires_grad=True)
    kernel = torch.tensor(model.weights["dense.kernel"])
    peer = torch.optim.SparseAdam([table], 0.1, eps=1e-30)  # it adds eps before its correction

    def look_up(ids):
        return torch.nn.functional.embedding(torch.tensor(ids), table, padding_idx=0, sparse=True)

    for (words, word), y in batches():
        valid = torch.tensor(words != 0)[..., None]
        mean = (look_up(words) * valid).sum(1) / valid.sum(1)
        peer.zero_grad()
        (((mean + look_up(word)) @ kernel - torch.tensor(y)) ** 2).mean().backward()
        peer.step()
    trained(optim.adam(0.1, eps=1e-30), model)
    np.testing.assert_allclose(model.weights[TABLE], table.detach(), atol=1e-12)


@pytest.mark.parametrize("name", BY_ROWS)
def test_picking_rows_gives_what_a_masked_pass_over_all_does(name, passes, monkeypatch):
    picked = trained(BY_ROWS[name])
    assert not passes
    monkeypatch.setattr(binding, "look_ups", lambda gradient: [])
    with nk.settings(engine="numpy"):
        assert_same(everything(picked), everything(trained(BY_ROWS[name])), 1e-9)


@pytest.mark.parametrize("name", [*WHOLE, "adamw", "own"])
def test_only_the_rows_of_the_batches_move(name):
    with nk.settings(engine="numpy"):
        trainer = trained((WHOLE | BY_ROWS)[name])
    moved = (trainer.model.weights[TABLE] != towers().weights[TABLE]).any(1)
    seen = {int(id) for x, _ in batches() for ids in x for id in ids.flat}
    assert set(np.flatnonzero(moved)) == seen - {0}
    assert binding_of(trainer.updater).picks_rows(TABLE, "Vocabulary") == (name in BY_ROWS)


def test_plain_sgd_needs_no_flag_and_keeps_its_bits(passes, monkeypatch):
    monkeypatch.setattr(binding, "ROWS_AN_ID", 0)  # the sequences are short
    sgd = optim.sgd(0.1, schedule=optim.Cosine(9))
    picked = trained(sgd, towers(sparse=False, dtype="float32"))
    assert not passes
    monkeypatch.setattr(binding, "look_ups", lambda gradient: [])
    assert_same(everything(picked), everything(trained(sgd, towers(sparse=False, dtype="float32"))))
    assert passes


@pytest.mark.parametrize(
    ("plugin", "picks"),
    [
        (optim.ClipGlobalNorm(1), True),
        (optim.SkipNonFinite(), True),
        *((x, False) for x in (optim.Momentum(), optim.L2(0.1), optim.L1(0.1), Centered())),
    ],
)
def test_without_the_flag_rows_are_picked_only_if_the_others_would_stay(plugin, picks):
    updater = chain(plugin).bind(towers(sparse=False))
    assert binding_of(updater).picks_rows(TABLE, "Vocabulary") == picks


def test_a_table_with_fewer_rows_than_a_batch_has_words_takes_one_pass(passes):
    trained("sgd", towers(sparse=False))
    assert passes


def test_any_weight_that_is_only_taken_from_along_any_axis(passes):
    start = np.random.default_rng(0).normal(size=(UNITS, ROWS)).astype("float32")
    weight = nk.Weight(start, "C V")
    updater = optim.sgd(0.5).bind(weight)

    @nk.compile(ids="N")
    def step(ids):
        ops.fori_loop(0, 2, lambda i, _: updater.minimize(ops.take(weight, ids + i, "V").sum()))

    step(np.array([5, 9, 5, 6]))
    counts = np.bincount([5, 9, 5, 6, 6, 10, 6, 7], minlength=ROWS)
    np.testing.assert_allclose(weight.numpy(), start - 0.5 * counts, atol=1e-6)
    assert not passes


def test_accumulate_gives_the_update_of_the_large_batch():
    small, large = nk.Trainer(towers(), "mse", WHOLE["accumulate"]), towers()
    whole = nk.Trainer(large, "mse", chain(optim.Adam()))
    x, y = next(batches(size=18))
    for start in (0, 6, 12):
        whole.step([ids[start : start + 6] for ids in x], y[start : start + 6])
    small.fit([ids[:12] for ids in x], y[:12], batch_size=3, shuffle=False, progress=False)
    small.step([ids[12:] for ids in x], y[12:])
    small.updater.flush()
    assert_same(dict(small.model.weights), dict(large.weights), 1e-9)


def test_an_average_covers_the_rows_that_stand_still():
    trainer = trained(WHOLE["average"])
    with trainer.updater.averaged():
        np.testing.assert_allclose(trainer.model.weights[TABLE][200], towers().weights[TABLE][200])


def test_whole_gradients_from_outside_move_the_same_rows():
    trainer = pickle.loads(pickle.dumps(nk.Trainer(towers().copy(), "mse", "adamw")))
    source = towers()
    for x, y in batches():
        source.load_weights(trainer.model)
        trainer.updater.apply(nk.Trainer(source, "mse").gradients(x, y))
    assert_same(everything(trainer), everything(trained("adamw")), 1e-9)


@pytest.mark.parametrize("skips", [False, True])
def test_the_guard_keeps_the_table_whole_and_reads_only_its_rows(skips, passes):
    optimizer = chain(*[optim.SkipNonFinite()][:skips], optim.Momentum())
    trainer, (x, y) = trained(optimizer, towers(dtype="float32")), next(batches())
    trainer.rate = 1e35
    before = everything(trainer)
    if skips:
        trainer.step(x, y)
        assert trainer.updater.skipped == 1
    else:
        with pytest.raises(nk.DataError, match="would become"):
            trainer.step(x, y)
    assert_same(before, everything(trainer))
    trainer.rate = 1e4  # beyond what the ordinary program assumes, but sound
    trainer.step(x, y)
    assert (trainer.model.weights[TABLE] != before[TABLE]).any() and not passes


def test_a_bad_id_and_a_frozen_table_write_nothing():
    trainer, ((words, word), y) = trained("adam"), next(batches())
    before = everything(trainer)
    with pytest.raises(nk.DataError, match=str(ROWS)):
        trainer.step([words, word * 0 + ROWS], y)
    assert_same(before, everything(trainer))
    trainer.model.freeze("embedding")
    trainer.step([words, word], y)
    assert_same(*({k: x[k] for k in before if TABLE in k} for x in (before, everything(trainer))))


def test_a_saved_run_goes_on_by_rows(tmp_path, passes):
    trainer = trained("adam")
    trainer.save(tmp_path / "run.nk")
    resumed = nk.Trainer.load(tmp_path / "run.nk")
    for x in (trainer, resumed):
        x.step(*next(batches(size=2)))
    assert_same(everything(trainer), everything(resumed))
    assert not passes


def test_a_concurrent_updater_goes_by_rows(passes):
    model = towers()
    updater = optim.adam().bind(model, concurrent=True)

    @nk.compile(words="N T", word="N", y="N C")
    def step(words, word, y):
        updater.minimize(nk.losses.mse(model(words, word), y))

    for (words, word), y in batches():
        step(words.astype("int32"), word, y)
    assert not passes
    assert_same(dict(model.weights), dict(trained("adam").model.weights), 1e-12)


def test_fit_copies_no_huge_table_and_bad_data_still_changes_nothing():
    trainer = nk.Trainer(towers(rows=100_000), "mse", "adam", seed=0)
    x, y = next(batches(size=64))
    trainer.fit(x, y, validation=(x, y), progress=False)
    tracemalloc.start()
    trainer.fit(x, y, validation=(x, y), epochs=2, progress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 * UNITS
    before, bad = everything(trainer), [x[0], np.append(x[1][:-1], -1)]
    for data in ({"x": bad}, {"x": x, "validation": (bad, y)}):
        with pytest.raises(nk.DataError, match="-1"):
            trainer.fit(y=y, shuffle=False, progress=False, **data)
    assert_same(before, everything(trainer))


def test_workers_move_the_rows_that_one_process_does():
    pytest.importorskip("torch")
    alone, *workers = (nk.Trainer(towers(), "mse", "adamw", seed=0) for _ in range(3))
    x, y = next(batches(size=12))
    arguments = {"x": x, "y": y, "batch_size": 4}
    with nk.settings(engine="numpy"):
        fit_all(workers, arguments)
        alone.fit(**arguments, progress=False)
    assert_same(everything(workers[1]), everything(alone), 1e-9)
