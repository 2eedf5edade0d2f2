"""Real data that comes with a package, so that no example downloads anything."""

from __future__ import annotations

import gzip
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


class Split(NamedTuple):
    """Images of shape (N, H, W, 1), and their classes from 0 to 9."""

    images: NDArray[np.uint8]
    labels: NDArray[np.uint8]


class Dataset(NamedTuple):
    """Grey images, whose pixels run from 0 to `brightest`."""

    name: str
    brightest: int
    train: Split
    test: Split


def has_fashion_mnist() -> bool:
    return (FASHION_MNIST / "train-images-idx3-ubyte.gz").exists()


def fashion_mnist() -> Dataset:
    """70,000 pictures of clothes, 28 by 28, from Debian's package dataset-fashion-mnist."""
    train, test = (
        Split(
            _read_idx(FASHION_MNIST / f"{part}-images-idx3-ubyte.gz")[..., None],
            _read_idx(FASHION_MNIST / f"{part}-labels-idx1-ubyte.gz"),
        )
        for part in ("train", "t10k")
    )
    return Dataset("Fashion-MNIST", 255, train, test)


def digits() -> Dataset:
    """1,797 handwritten digits, 8 by 8, from scikit-learn. A fixed fifth is the test set."""
    from sklearn.datasets import load_digits

    pixels, classes = load_digits(return_X_y=True)
    images, labels = pixels.astype(np.uint8).reshape(-1, 8, 8, 1), classes.astype(np.uint8)
    test, train = np.split(np.random.default_rng(0).permutation(len(labels)), [len(labels) // 5])
    return Dataset(
        "scikit-learn's digits",
        16,
        Split(images[train], labels[train]),
        Split(images[test], labels[test]),
    )


def _read_idx(path: Path) -> NDArray[np.uint8]:
    """An IDX file of bytes: its fourth byte is the rank, and big-endian sizes follow."""
    content = gzip.decompress(path.read_bytes())
    rank = content[3]
    shape = np.frombuffer(content, ">u4", count=rank, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)


def best_available() -> Dataset:
    """Fashion-MNIST, or else the digits, with a word on how to get the former."""
    if has_fashion_mnist():
        return fashion_mnist()
    print("Fashion-MNIST is not installed (on Debian: apt install dataset-fashion-mnist).")
    return digits()
