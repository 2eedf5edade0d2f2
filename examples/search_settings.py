"""Search a network's settings by cross-validation, and keep the best as an ensemble."""

from __future__ import annotations

import itertools
import time
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold, train_test_split

import netkiln as nk
from examples.options import length_and_seed

FOLDS, KEPT = 4, 2


class Setting(NamedTuple):
    units: int
    rate: float


SETTINGS = list(itertools.starmap(Setting, itertools.product([16, 128], [3e-4, 3e-3, 3e-2])))


def new_trainer(setting: Setting, seed: int) -> nk.Trainer:
    model = nk.Sequential(
        nk.Input(C=64),
        nk.Rescale(1 / 16),
        nk.Dense(setting.units, activation="relu"),
        nk.Dropout(0.1),
        nk.Dense(10),
        seed=seed,
    )
    return nk.Trainer(model, "cross_entropy", nk.optim.adam(setting.rate), seed=seed)


def search(x: NDArray[Any], y: NDArray[Any], epochs: int, seed: int) -> list[nk.Model]:
    """Train each setting on each fold, all side by side. It gives the best settings' models."""
    folds = [
        {"x": x[train], "y": y[train], "validation": (x[held], y[held])}
        for train, held in StratifiedKFold(FOLDS, shuffle=True, random_state=seed).split(x, y)
    ]
    population = nk.Population(
        [new_trainer(setting, seed + fold) for setting in SETTINGS for fold in range(FOLDS)]
    )
    start, stopping = time.perf_counter(), nk.callbacks.EarlyStopping()
    histories = population.fit(each=folds * len(SETTINGS), epochs=epochs, callbacks=[stopping])
    print(f"Trained {len(population)} networks in {time.perf_counter() - start:.1f} s")

    lowest = [min(history["val_loss"], default=np.inf) for history in histories]
    losses = np.reshape(lowest, (len(SETTINGS), FOLDS)).mean(axis=1)
    ranking = np.argsort(losses)
    for place in ranking:
        print(f"{SETTINGS[place]}: validation loss {losses[place]:.3f}")
    return [population[i * FOLDS + fold].model for i in ranking[:KEPT] for fold in range(FOLDS)]


def main(arguments: list[str] | None = None) -> None:
    epochs, seed = length_and_seed(__doc__, arguments, "epochs", default=60)
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images, labels, stratify=labels, random_state=seed)
    models = search(x, y, epochs, seed)

    def tested(model: nk.Model) -> list[float]:
        scores = nk.Trainer(model, "cross_entropy", metrics=["accuracy"]).evaluate(x_test, y_test)
        return [scores["loss"], scores["accuracy"]]

    results = {
        f"The {len(models)} best networks, on average": np.mean(list(map(tested, models)), axis=0),
        "Their ensemble": tested(nk.Ensemble(models)),
    }
    for name, (loss, accuracy) in results.items():
        print(f"{name}: test loss {loss:.3f}, accuracy {accuracy:.2%}")


if __name__ == "__main__":
    main()
