"""Losses that layers add, and training without targets, against PyTorch and worked values."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from comparisons import assert_close, assert_same_weights
from worker_threads import fit_all

import netkiln as nk
from netkiln import optim

RNG = np.random.default_rng(0)
X, Y, WEIGHTS = RNG.normal(size=(24, 3)), RNG.normal(size=(24, 2)), RNG.uniform(0, 3, 24)
LENGTHS = [5, 1, 3, 2, 6, 4]
SERIES, STEP_WEIGHTS = ([RNG.random((n, *c)) for n in LENGTHS] for c in ([3], []))


@pytest.fixture(autouse=True)
def reference_engine():
    with nk.settings(engine="numpy"):
        yield


@dataclass(frozen=True)
class Activity(nk.Layer):
    loss: str = "activity"

    def forward(self, scope, x):
        scope.add_loss(self.loss, (x**2).sum("C"))
        return x


@dataclass(frozen=True)
class Adding(nk.Layer):
    """Adds what a function of the scope and the input gives, unless that is None."""

    function: object

    def forward(self, scope, x):
        if (values := self.function(scope, x)) is not None:
            scope.add_loss("extra", values)
        return x


def network(*layers, **sizes):
    hidden = nk.Dense(4, activation="tanh")
    start = nk.Input(**sizes, C=3)
    return nk.Sequential(start, hidden, *layers, nk.Dense(2), seed=0, dtype="float64")


def assert_alike(model, other):
    for name, expected in other.weights.items():
        assert_close(model.weights[name], expected, what=name)


@pytest.mark.parametrize("engine", ["numpy", "native"])
def test_scores_and_gradients_match_pytorch(engine):
    model = network(Activity(), nk.Recompute(nk.Compose(nk.Tanh(), Activity())))
    trainer = nk.Trainer(model, "mse", metrics=["mae"], loss_weights={"activity": 0.3})
    twins = {k: torch.tensor(x, requires_grad=True) for k, x in model.weights.items()}
    x, y, w = map(torch.tensor, (X, Y, WEIGHTS))
    hidden = torch.tanh(x @ twins["dense.kernel"] + twins["dense.bias"])
    errors = hidden.tanh() @ twins["dense_1.kernel"] + twins["dense_1.bias"] - y
    rows = {"output_loss": (errors**2).mean(1)}
    rows["activity_loss"] = (hidden**2 + hidden.tanh() ** 2).sum(1)
    rows = {"loss": rows["output_loss"] + 0.3 * rows["activity_loss"], **rows}
    rows["mae"] = errors.abs().mean(1)
    (w * rows["loss"]).mean().backward()
    with nk.settings(engine=engine):
        scores = trainer.evaluate(X, Y, sample_weight=WEIGHTS, batch_size=12)
        gradients = trainer.gradients(X, Y, WEIGHTS)
    assert list(scores) == list(rows)
    assert scores == pytest.approx({k: (x @ w / w.sum()).item() for k, x in rows.items()})
    for name, twin in twins.items():
        assert_close(gradients[name], twin.grad, what=name)


def test_padding_does_not_count_and_steps_have_their_weights():
    x = nk.Input(T=None, C=3)
    steps = Activity("step")(x)
    model = nk.Model(x, [steps, Activity("last")(nk.LastStep()(steps))], dtype="float64")
    scores = nk.Trainer(model).evaluate(SERIES, sample_weight=STEP_WEIGHTS, batch_size=4)
    squares = [(row**2).sum(1) for row in SERIES]
    step = np.average(np.concatenate(squares), weights=np.concatenate(STEP_WEIGHTS))
    last = np.average([row[-1] for row in squares], weights=list(map(np.mean, STEP_WEIGHTS)))
    assert scores == pytest.approx({"loss": step + last, "step_loss": step, "last_loss": last})


def test_a_dict_of_sample_weights_names_the_losses():
    trainer = nk.Trainer(nk.Sequential(nk.Input(C=3), Activity(), dtype="float64"), "mse")
    scores = trainer.evaluate(X, 0 * X, sample_weight={"activity": WEIGHTS})
    assert scores["output_loss"] == pytest.approx((X**2).mean())
    assert scores["activity_loss"] == pytest.approx(np.average((X**2).sum(1), weights=WEIGHTS))


def test_a_loss_inside_a_cell_or_a_model_for_each_step_is_one_for_each_step():
    inner = nk.Sequential(nk.Input(C=4), Activity(), dtype="float64")
    cells = [[nk.RNN(4), Activity()], [nk.RNN(4), inner]]
    cells.append([nk.RNN(4, activation=nk.Compose(nk.Tanh(), Activity()))])
    first, *others = (nk.Trainer(network(*layers, T=None)) for layers in cells)
    data = {"x": SERIES, "sample_weight": STEP_WEIGHTS}
    for other in others:
        assert other.evaluate(**data) == pytest.approx(first.evaluate(**data))
        assert_close(*(x.gradients(**data)["rnn.recurrent"] for x in (other, first)))


def test_a_scalar_counts_for_every_row_and_a_mode_may_lack_a_loss():
    def penalty(scope, x):
        size = scope.weight("size", 3.0, C=1)
        return (size**2).sum() if scope.training else None

    trainer = nk.Trainer(network(Adding(penalty)), "mse", optim.sgd(0.25))
    history = trainer.fit(X, Y, epochs=2, validation=(X, Y))
    assert history["extra_loss"] == [9, 2.25] and np.isnan(history["val_extra_loss"]).all()
    assert history["val_loss"] == history["val_output_loss"]


def test_accumulated_batches_give_the_update_of_one():
    layers = Activity(), nk.LastStep(), Activity()
    chains = optim.sgd(0.1), optim.Optimizer(optim.Accumulate(3), optim.sgd(0.1))
    whole, parts = (nk.Trainer(network(*layers, T=None), "mse", chain) for chain in chains)
    history = whole.fit(SERIES, Y[:6], batch_size=6)
    for name, values in parts.fit(SERIES, Y[:6], batch_size=2).items():
        assert values == pytest.approx(history[name])
    assert_alike(parts.model, whole.model)


@pytest.mark.parametrize("loss", ["mse", None])
def test_several_processes_give_the_weights_of_one(loss):
    model = network(Activity(), nk.LastStep(), Activity(), T=None)
    alone = nk.Trainer(model, loss, optim.sgd(0.1), loss_weights={"activity": 0.5}, seed=0)
    workers = [copy.deepcopy(alone) for _ in range(2)]
    data = {"x": SERIES, "y": Y[:6] if loss else None, "batch_size": 3, "validation": 0.3}
    fit_all(workers, data)
    for name, values in alone.fit(**data).items():
        assert workers[1].history[name] == pytest.approx(values)
    assert_alike(workers[1].model, model)


def annealed(seed=0, weight=2.0):
    model = nk.Sequential(nk.Input(C=3), nk.Dense(4), nk.Dropout(0.2), Activity(), seed=seed)
    chain = optim.Optimizer(optim.Scheduled("loss_weights.activity", optim.WarmUp(8)), optim.adam())
    return nk.Trainer(model, optimizer=chain, loss_weights={"activity": weight}, seed=seed)


def test_the_weight_follows_a_schedule_and_may_be_set():
    trainer, model = annealed(), annealed().model
    plain = nk.Trainer(model, seed=0)
    for number in range(3):
        model.load_weights(trainer.model)
        assert trainer.step(X) == pytest.approx(2 * number / 8 * plain.step(X))
    scores = trainer.evaluate(X)  # or else a rising weight would make early epochs look the best
    assert scores["loss"] == pytest.approx(2 * scores["activity_loss"])
    plain.settings["loss_weights.activity"] = 3
    scores = plain.evaluate(X)
    assert scores["loss"] == pytest.approx(3 * scores["activity_loss"])


def test_a_run_resumes_within_an_epoch(tmp_path):
    whole, arguments = annealed(), {"x": X, "batch_size": 5, "validation": 0.2}
    saving = nk.callbacks.Checkpoint(tmp_path / "{step}.nk", steps=6)
    history = whole.fit(**arguments, epochs=2, callbacks=[saving])
    resumed = nk.Trainer.load(tmp_path / "6.nk")
    assert resumed.fit(**arguments) == {name: values[1:] for name, values in history.items()}
    assert_same_weights(resumed.model.weights, whole.model.weights)


def test_members_of_a_population_end_as_they_would_alone():
    population = nk.Population([annealed(seed, 1 + seed) for seed in range(2)])
    histories, alone = population.fit(X, epochs=2, batch_size=8), annealed(1, 2)
    assert histories[1] == alone.fit(X, epochs=2, batch_size=8)
    assert_same_weights(population[1].model.weights, alone.model.weights)


def test_without_targets_all_forms_of_data_give_the_same():
    halves = np.split(X, 2)
    expected = annealed().fit(X, batch_size=12, shuffle=False, validation=X[:5])
    for x, validation in [
        (iter(halves), (X[:5],)),
        ([(x,) for x in halves], X[:5].tolist()),
        (torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.tensor(X)), 12), X[:5]),
        ([({"input": x}, None, np.ones(12)) for x in halves], (X[:5], None, np.ones(5))),
    ]:
        for name, values in annealed().fit(x, validation=validation).items():
            assert values == pytest.approx(expected[name])


def test_truncated_training_needs_no_target():
    trainer = nk.Trainer(network(nk.GRU(4), Activity(), T=None), optimizer=optim.sgd(0))
    history = trainer.fit(SERIES, sample_weight=STEP_WEIGHTS, truncate=2)
    expected = trainer.evaluate(SERIES, sample_weight=STEP_WEIGHTS)["loss"]
    assert trainer.steps == 3 and history["loss"] == pytest.approx([expected])


def test_a_step_of_ones_own_gets_the_losses_or_an_error():
    model, twin = (network(Activity(), nk.Tanh(), Activity()) for _ in range(2))
    updater = optim.sgd(0.1).bind(model)

    @nk.compile(x="N C", y="N C")
    def careless(x, y):
        updater.minimize(nk.losses.mse(model(x), y))

    @nk.compile(x="N C", y="N C")
    def step(x, y):
        output, added = model.with_losses(x, training=True)
        updater.minimize(nk.losses.mse(output, y) + sum(added.values()))

    with pytest.raises(nk.UsageError, match=r"adds the loss 'activity'.*with_losses"):
        careless(X, Y)
    assert nk.compile(x="N C")(lambda x: nk.grad(model(x).sum(), x))(X).shape == X.shape
    step(X, Y)
    nk.Trainer(twin, "mse", optim.sgd(0.1)).step(X, Y)
    assert_alike(model, twin)


def in_a_loop(scope, x):
    nk.ops.fori_loop(0, 2, lambda i, x: scope.layer("inner", Activity())(x), x)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: nk.Trainer(network()), "no layer adds one"),
        (lambda: nk.Trainer(network(Activity())).fit(X, Y), "takes no target"),
        (lambda: nk.Trainer(network(Activity())).fit([(X, Y)]), "takes no target"),
        (lambda: nk.Trainer(network(Activity()), "mse").fit(X), "target y is missing"),
        (lambda: nk.Trainer(network(Activity()), metrics=["mae"]), "metric needs a target"),
        (lambda: nk.Trainer(network(Activity())).fit(X, class_weight=[1, 2]), "needs labels"),
        (lambda: nk.Trainer(network(Activity("output")), "mse"), "are named 'output'"),
        (lambda: nk.Trainer(network(Activity()), loss_weights={"activty": 1}), "mean 'activity'"),
        (lambda: network(Adding(lambda scope, x: 1.0)), "A loss is a tensor"),
        (lambda: network(Adding(in_a_loop)), "inside a loop or a branch"),
        (
            lambda: nk.Trainer(network(Adding(lambda _, x: x.mean()))).step(X, None, WEIGHTS),
            "extra_loss: With sample weights it needs a value for each row",
        ),
    ],
)
def test_misuse_is_named(use, message):
    with pytest.raises(nk.Error, match=message):
        use()


def test_a_loss_cannot_pass_for_a_validation_score():
    with pytest.raises(nk.UsageError, match="reported as val_loss"):
        nk.Trainer(network(Activity("val")))


def test_a_tuple_of_inputs_validates_without_targets():
    inputs = nk.Input(C=3), nk.Input(C=2)
    trainer = nk.Trainer(nk.Model(inputs, Activity()(nk.Dense(2)(nk.Concat()(*inputs)))))
    history = trainer.fit((X, Y), validation=(X[:5], Y[:5]))
    assert history["val_loss"] == [trainer.evaluate((X[:5], Y[:5]))["loss"]]


def test_a_call_that_training_would_pass_by_is_refused():
    class Doubled(nk.Sequential):
        def __call__(self, *inputs, training=False):
            return 2 * super().__call__(*inputs, training=training)

    with pytest.raises(nk.UsageError, match=r"Doubled has a __call__.*forward"):
        nk.Trainer(Doubled(nk.Input(C=3), nk.Dense(2)), "mse")
