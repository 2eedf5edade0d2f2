"""Train a convolutional network on Fashion-MNIST, or on digits where that is not installed."""

from __future__ import annotations

import time

import netkiln as nk
from examples import datasets
from examples.options import length_and_seed


def lenet(data: datasets.Dataset, seed: int, *augmentation: nk.Layer) -> nk.Model:
    _, height, width, channels = data.train.images.shape
    # Without padding, an image of 8 by 8 is used up before the second pooling.
    padding = "valid" if min(height, width) >= 10 else "same"
    return nk.Sequential(
        nk.Input(H=height, W=width, C=channels, dtype="uint8"),
        nk.Rescale(1 / data.brightest),
        *augmentation,
        nk.Conv(32, 3, padding=padding, activation="relu"),
        nk.MaxPool(2),
        nk.Conv(64, 3, padding=padding, activation="relu"),
        nk.MaxPool(2),
        nk.Dense(128, activation="relu"),
        nk.Dense(10),
        seed=seed,
    )


def train(data: datasets.Dataset, epochs: int, seed: int) -> None:
    model = lenet(data, seed)
    print(model.summary())
    trainer = nk.Trainer(
        model, loss="cross_entropy", optimizer=nk.optim.adam(1e-3), metrics=["accuracy"], seed=seed
    )

    start = time.perf_counter()
    trainer.fit(data.train.images, data.train.labels, epochs=epochs, batch_size=64)
    seconds = time.perf_counter() - start

    scores = trainer.evaluate(data.test.images, data.test.labels)
    rate = epochs * len(data.train.labels) / seconds
    print(f"Test accuracy: {scores['accuracy']:.2%} on {len(data.test.labels):,} images")
    print(f"Training speed: {rate:,.0f} examples a second ({seconds:.1f} s, compilation included)")


def main(arguments: list[str] | None = None) -> None:
    epochs, seed = length_and_seed(__doc__, arguments, "epochs", default=8)
    data = datasets.best_available()
    print(f"Training on {data.name}: {len(data.train.labels):,} images, epochs: {epochs}")
    train(data, epochs, seed)


if __name__ == "__main__":
    main()
