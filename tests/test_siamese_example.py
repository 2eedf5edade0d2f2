import re

import numpy as np

from examples import datasets, siamese


def test_pairs_are_labelled_truly_and_half_are_alike(rng):
    labels = rng.integers(10, size=2000).astype("uint8")
    pictures, same = siamese.pairs(datasets.Split(labels.reshape(-1, 1, 1, 1), labels), rng)
    np.testing.assert_array_equal((pictures["left"] == pictures["right"]).ravel(), same)
    assert 0.45 < same.mean() < 0.55


def test_the_siamese_network_learns_digits(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(datasets, "FASHION_MNIST", tmp_path)
    siamese.main(["--epochs", "8"])
    pairs, classes = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert pairs > 90 and classes > 90
