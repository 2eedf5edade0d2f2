"""Train a Siamese network to tell whether two pictures show the same kind of thing."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

import netkiln as nk
from examples import datasets
from examples.options import length_and_seed

THRESHOLD = 0.5  # half of the margin of the contrastive loss


def siamese(data: datasets.Dataset, seed: int) -> tuple[nk.Model, nk.Model]:
    """The encoder of one picture, and the distance of a pair under it. They share weights."""
    sizes = dict(zip("HWC", data.train.images.shape[1:]))
    encoder = nk.Sequential(
        nk.Input(**sizes, dtype="uint8"),
        nk.Rescale(1 / data.brightest),
        nk.Conv(16, 3, padding="same", activation="relu"),
        nk.MaxPool(2),
        nk.Conv(32, 3, padding="same", activation="relu"),
        nk.MaxPool(2),
        nk.Dense(128, activation="relu"),
        nk.Dense(16),
        seed=seed,
    )
    left, right = (nk.Input(**sizes, dtype="uint8", name=name) for name in ("left", "right"))
    distance = nk.PairwiseDistance()(encoder(left), encoder(right))
    return encoder, nk.Model([left, right], distance)


def pairs(
    split: datasets.Split, rng: np.random.Generator
) -> tuple[dict[str, NDArray[np.uint8]], NDArray[np.bool_]]:
    """A partner for each picture, of its own class half of the time, and whether it is."""
    images, labels = split
    classes = int(labels.max()) + 1
    same = rng.random(len(labels)) < 0.5
    wanted = (labels + np.where(same, 0, rng.integers(1, classes, len(labels)))) % classes
    partners = np.empty(len(labels), int)
    for label in range(classes):
        asking = wanted == label
        partners[asking] = rng.choice(np.flatnonzero(labels == label), asking.sum())
    return {"left": images, "right": images[partners]}, same


def nearest_mean_accuracy(encoder: nk.Model, data: datasets.Dataset) -> float:
    """Classify the test pictures by the nearest of the classes' mean embeddings."""
    embeddings, labels = encoder.predict(data.train.images), data.train.labels
    means = np.stack([embeddings[labels == label].mean(0) for label in np.unique(labels)], axis=1)
    classifier = nk.Sequential(encoder, nk.Euclidean(means.shape[1], init=nk.init.fixed(means)))
    return float((classifier.predict(data.test.images).argmin(1) == data.test.labels).mean())


def train(data: datasets.Dataset, epochs: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    encoder, model = siamese(data, seed)
    trainer = nk.Trainer(
        model, loss=nk.losses.contrastive, optimizer=nk.optim.adam(1e-3), seed=seed
    )
    for epoch in range(1, epochs + 1):
        history = trainer.fit(*pairs(data.train, rng), epochs=1, batch_size=64, progress=False)
        print(f"Epoch {epoch}: loss {history['loss'][-1]:.4f}")

    pictures, same = pairs(data.test, rng)
    judged_same = model.predict(pictures) < THRESHOLD
    print(f"Pairs judged rightly: {(judged_same == same).mean():.2%} of {len(same):,}")
    print(f"Accuracy by the nearest class mean: {nearest_mean_accuracy(encoder, data):.2%}")


def main(arguments: list[str] | None = None) -> None:
    epochs, seed = length_and_seed(__doc__, arguments, "epochs", default=4)
    data = datasets.best_available()
    print(f"Training on {data.name}: {len(data.train.labels):,} new pairs in each epoch")
    train(data, epochs, seed)


if __name__ == "__main__":
    main()
