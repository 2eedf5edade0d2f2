import re

import numpy as np
import pytest

from benchmarks.workloads import WORKLOADS
from examples import classify_images, datasets

needs_fashion_mnist = pytest.mark.skipif(
    not datasets.has_fashion_mnist(), reason="needs Debian's dataset-fashion-mnist"
)


def test_without_fashion_mnist_the_demo_learns_digits_and_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(datasets, "FASHION_MNIST", tmp_path)
    classify_images.main([])
    text = capsys.readouterr().out
    assert "Training on scikit-learn's digits" in text
    assert float(re.search(r"Test accuracy: ([\d.]+)% on 359 images", text)[1]) > 92
    assert re.search(r"[1-9][\d,]* examples a second", text)


def test_the_demo_refuses_to_train_for_no_epochs(capsys):
    with pytest.raises(SystemExit):
        classify_images.main(["--epochs", "0"])
    assert "--epochs must be at least 1" in capsys.readouterr().err


@needs_fashion_mnist
def test_fashion_mnist_is_read_as_published():
    data = datasets.fashion_mnist()
    assert data.train.images.shape == (60_000, 28, 28, 1)
    assert data.test.images.shape == (10_000, 28, 28, 1)
    assert np.bincount(data.train.labels).tolist() == [6000] * 10
    assert data.test.labels[:5].tolist() == [9, 2, 1, 1, 6]
    assert data.train.images.mean() / data.brightest == pytest.approx(0.2860, abs=1e-4)


@needs_fashion_mnist
def test_the_demo_trains_the_network_that_the_benchmark_times():
    model = classify_images.lenet(datasets.fashion_mnist(), seed=0)
    stages = WORKLOADS["lenet"].draw().stages
    expected = [values.shape for stage in stages for values in stage.weights.values()]
    assert [values.shape for values in model.weights.values()] == expected
