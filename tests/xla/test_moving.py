"""What users do to a model between steps has the same effect while a device holds its weights."""

import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from comparisons import assert_close

import netkiln as nk

_rng = np.random.default_rng(0)
X, Y = _rng.normal(size=(32, 4)).astype("float32"), _rng.integers(2, size=32)
QUIET = {"batch_size": 8, "progress": False}


def tuning(folder):
    body = nk.Sequential(nk.Input(C=4), nk.Dense(4, bias=False), nk.BatchNorm(), seed=1)
    shared = nk.Dense(4, activation="tanh")
    model = nk.Sequential(nk.Input(C=4), body, shared, shared, nk.Dense(2), seed=0)
    optimizer = nk.optim.Optimizer(nk.optim.sgd(0.1, momentum=0.9), nk.optim.Average(0.5))
    trainer, target = nk.Trainer(model, "cross_entropy", optimizer, seed=0), model.copy()

    def averaged():
        with trainer.updater.averaged():
            return model.copy()

    def stop_early():
        stopping = nk.callbacks.EarlyStopping(patience=1)
        history = trainer.fit(X, Y, validation=(X, 1 - Y), epochs=9, callbacks=[stopping], **QUIET)
        assert len(history["loss"]) < 9

    def reloaded():
        trainer.save(folder / "run.nk")
        return nk.Trainer.load(folder / "run.nk").model

    for act in (
        stop_early,
        lambda: target.move_toward(model, 0.25) or target,
        lambda: body.weights.update({"dense.kernel": np.eye(4)}),
        lambda: setattr(trainer, "rate", 0.05),
        averaged,
        body.freeze,
        lambda: target.load_weights(model) and target,
        body.unfreeze,
        lambda: pickle.loads(pickle.dumps(model)),
        lambda: copy.deepcopy(trainer).model,
        reloaded,
        lambda: model.reset(3),
    ):
        trainer.fit(X, Y, **QUIET)
        other = act() or body
        yield [trainer.step(X[:8], Y[:8]), *other.weights.values(), *model.weights.values()]


def streaming(_):
    model = nk.Sequential(nk.Input(T=None, C=2), nk.GRU(3), seed=0)
    stream, x = nk.Stream(model), X.reshape(4, 16, 2)
    valid = np.arange(16) < np.array([[16], [3], [1], [9]])
    masked = nk.Masked(np.where(valid[..., None], x, np.nan), valid)
    trainer = nk.Trainer(model, "mse", nk.optim.sgd(0.1))
    for time in range(4):
        loss = trainer.fit(masked, np.ones((4, 16, 3)), progress=False)["loss"]
        if time == 2:
            stream.reset([True, False, False, False])
        yield [loss, stream.step(x[:, time])]


def estimating(_):
    from netkiln.sklearn import Classifier

    estimator = Classifier(batch_size=8, random_state=0)
    for _ in range(3):
        estimator.partial_fit(X, Y, classes=[0, 1])
        yield [pickle.loads(pickle.dumps(estimator)).predict_proba(X)]


def reinforcing(folder):
    agent = nk.rl.DQN("CartPole-v1", seed=0, warm_up=16, batch_size=8, train_every=8, updates=1)
    for _ in range(3):
        agent.learn(32, progress=False)
        agent.save(folder / "agent.nk")
        yield list(nk.rl.load(folder / "agent.nk").policy.weights.values())


# `make test-jax` takes the longer ones too.
LONGER = [streaming, estimating, reinforcing] if nk.config.current().engine == "jax" else []


@pytest.mark.parametrize("story", [tuning, *LONGER])
def test_any_order_of_engines_gives_the_results_of_one(story, tmp_path):
    def results(*engines):
        parts, found = story(tmp_path), []
        for engine in itertools.cycle(engines):
            with nk.settings(engine=engine):
                if (part := next(parts, None)) is None:
                    return found
            found += part

    expected = results("numpy")
    for found in (results("jax"), results("jax", "native", "jax")):
        for number, pair in enumerate(zip(found, expected, strict=True)):
            assert_close(*pair, "float32", what=f"result {number}")


def test_threads_predict_on_any_engine_while_fit_runs_ahead():
    def new_trainer():
        model = nk.Sequential(nk.Input(C=4), nk.Dense(2), seed=0)
        return nk.Trainer(model, "cross_entropy", nk.optim.sgd(0.1), seed=0)

    def on(engine, function, *arguments, **options):
        with nk.settings(engine=engine):
            return function(*arguments, **options)

    watched, alone = new_trainer(), new_trainer()
    with ThreadPoolExecutor(4) as pool:
        fit = pool.submit(on, "jax", watched.fit, X, Y, epochs=20, **QUIET)
        while not fit.done():
            list(pool.map(lambda x: on(x, watched.model.predict, X), nk.config.ENGINES))
    assert fit.result()["loss"] == on("jax", alone.fit, X, Y, epochs=20, **QUIET)["loss"]
    for engine in nk.config.ENGINES:
        assert_close(on(engine, watched.model.predict, X), alone.model.predict(X), "float32")
