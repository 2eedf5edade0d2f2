import re

import numpy as np
import pytest

from benchmarks.workloads import WORKLOADS
from examples import (
    classify_images,
    classify_sentences,
    datasets,
    find_anomalies,
    forecast_demand,
    generate_text,
    search_settings,
    siamese,
)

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


def test_the_sentence_classifier_beats_the_commonest_class(capsys):
    classify_sentences.main(["--epochs", "2"])
    accuracy, commonest = map(float, re.findall(r": ([\d.]+)%", capsys.readouterr().out)[-2:])
    assert accuracy > commonest + 20


def test_the_transformer_beats_the_frequencies_of_characters(capsys):
    generate_text.main(["--steps", "100"])
    text = capsys.readouterr().out
    bits, by_frequency = map(float, re.findall(r": ([\d.]+) bits", text))
    assert 2 < bits < by_frequency - 0.5  # far fewer bits would mean that it sees the future
    assert len(text.rpartition(f"\n{generate_text.PROMPT}")[2]) == 301


def test_the_search_ends_in_an_ensemble_that_beats_its_members(capsys):
    search_settings.main(["--epochs", "15"])
    found = re.findall(r"test loss ([\d.]+), accuracy ([\d.]+)%", capsys.readouterr().out)
    (single, _), (loss, accuracy) = np.array(found, float)
    assert loss < single and accuracy > 95


def test_the_forecast_beats_repeating_the_past(capsys):
    forecast_demand.main(["--epochs", "10"])
    *naive, error = map(float, re.findall(r"(\d+) MW", capsys.readouterr().out))
    assert error < 0.85 * min(naive)


def test_the_anomalies_are_mostly_holidays(capsys):
    find_anomalies.main(["--epochs", "30"])
    assert int(re.search(r"(\d+) of 20 alarms", capsys.readouterr().out)[1]) > 12
