"""Tell from a sentence of Python's own documentation which package it describes.

The sentences have 4 to 40 words. They go in as a list, and no code here deals with padding.
"""

from __future__ import annotations

import ast
import collections
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import netkiln as nk
from examples.options import length_and_seed

PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "unittest", "xml")
UNKNOWN = 0

Sentence = tuple[str, ...]


def sentences_of(package: str) -> Iterator[Sentence]:
    """The words of each sentence in the docstrings of a package of the standard library."""
    for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
        if "test" in path.parent.parts[-2:]:
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                for sentence in re.split(r"\.\s|\n\n", ast.get_docstring(node) or ""):
                    words = tuple(re.findall(r"[a-z]+", sentence.lower()))
                    if 4 <= len(words) <= 40:
                        yield words


def classifier(words: int, seed: int) -> nk.Model:
    return nk.Sequential(
        nk.Input(T=None, dtype="int32"),
        nk.Embedding(words, 48, init=nk.init.normal(0, 0.1)),
        nk.Dropout(0.3),
        nk.Bidirectional(nk.GRU(48)),
        nk.GlobalMaxPool(),
        nk.Dropout(0.3),
        nk.Dense(len(PACKAGES)),
        seed=seed,
    )


def train(epochs: int, seed: int) -> None:
    # A dict keeps a repeated sentence from landing in both the training set and the test set.
    labelled = {x: label for label, name in enumerate(PACKAGES) for x in sentences_of(name)}
    sentences, labels = list(labelled), np.array(list(labelled.values()))
    order = np.random.default_rng(seed).permutation(len(labels))
    test, training = np.split(order, [len(labels) // 5])

    counts = collections.Counter(word for row in training for word in sentences[row])
    known = [word for word, count in counts.items() if count > 1]
    ids = {word: index for index, word in enumerate(known, UNKNOWN + 1)}
    encoded = [np.array([ids.get(word, UNKNOWN) for word in x], np.int32) for x in sentences]

    model = classifier(len(ids) + 1, seed)
    print(model.summary())
    trainer = nk.Trainer(
        model, loss="cross_entropy", optimizer=nk.optim.adam(3e-3), metrics=["accuracy"], seed=seed
    )
    trainer.fit([encoded[row] for row in training], labels[training], epochs=epochs, batch_size=32)

    scores = trainer.evaluate([encoded[row] for row in test], labels[test])
    commonest = np.bincount(labels[test]).max() / len(test)
    print(f"Test accuracy: {scores['accuracy']:.1%} on {len(test):,} sentences")
    print(f"Always naming the commonest package: {commonest:.1%}")


def main(arguments: list[str] | None = None) -> None:
    epochs, seed = length_and_seed(__doc__, arguments, "epochs", default=6)
    train(epochs, seed)


if __name__ == "__main__":
    main()
