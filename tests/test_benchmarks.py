import dataclasses
import re

import numpy as np
import pytest

from benchmarks import BenchmarkError, machine, measure, report, runs
from benchmarks.__main__ import main
from benchmarks.layers import (
    LSTM,
    Conv,
    Dense,
    Embedding,
    Euclidean,
    Flatten,
    LastStep,
    MaxPool,
    ReLU,
    Rescale,
    TransformerBlock,
)
from benchmarks.worker import Runner
from benchmarks.workloads import WORKLOADS, Workload

IMAGES = Workload(
    "images",
    {"H": 11, "W": 9, "C": 2},
    [Rescale(1 / 255), Conv(3, 3, stride=2), ReLU(), MaxPool(2), Flatten(), Dense(4)],
    batch=5,
    dtype="uint8",
)
TOKENS = Workload(
    "tokens",
    {"T": 5},
    [Embedding(7, 6), TransformerBlock(2, 9), LSTM(3), LastStep(), Euclidean(4), Rescale(-1)],
    batch=3,
    dtype="int32",
)
LOSSES = np.array([2.30, 2.20, 2.12, 2.05])


@pytest.mark.parametrize(
    ("task", "libraries"),
    [
        ("train", ["netkiln", "pytorch", "jax"]),
        ("inference", ["netkiln", "pytorch", "jax", "onnxruntime"]),
        ("int8", ["netkiln", "onnxruntime"]),
        ("bfloat16", ["netkiln", "pytorch"]),
    ],
)
def test_the_libraries_agree_on_every_kind_of_layer(task, libraries, monkeypatch):
    monkeypatch.setattr(measure, "PAUSE", 0)
    plan = measure.Plan([IMAGES, TOKENS], libraries, rounds=1, seconds=0.001)
    images, tokens = measure.steady(plan, task).rows
    assert list(images.seconds) == list(tokens.seconds) == libraries


def test_start_up_is_measured_with_an_empty_and_a_warm_cache(capsys):
    main(["--mode=startup", "--workloads=mlp-tiny", "--libraries=netkiln", "--rounds=1"])
    states = re.findall(r"mlp-tiny, (\w+) cache +[\d.]+ m?s", capsys.readouterr().out)
    assert states == ["empty", "warm"]


def test_a_network_that_differs_fails_the_check():
    no_relu = [Rescale(1) if layer == ReLU() else layer for layer in IMAGES.layers]
    runner = Runner("netkiln", threads=1)
    _, right = runner.load("train", IMAGES)
    _, wrong = runner.load("train", dataclasses.replace(IMAGES, layers=no_relu))
    with pytest.raises(BenchmarkError, match=r"(?s)On images.*right: \[.*wrong: \["):
        measure.check_agreement(IMAGES, {"right": right, "wrong": wrong})


@pytest.mark.parametrize(
    "wrong",
    [
        pytest.param(LOSSES + 0.001, id="another first loss"),
        pytest.param(np.full(4, 2.30), id="no update"),
        pytest.param(2.30 + 1.05 * (LOSSES - 2.30), id="another rate"),
        pytest.param(np.array([2.30, 2.20, 2.12, np.nan]), id="nan"),
        pytest.param(LOSSES[:, None], id="another shape"),
    ],
)
def test_a_wrong_loss_fails_the_check(wrong):
    rounded = LOSSES * (1 + 1e-6)
    measure.check_agreement(IMAGES, {"one": LOSSES, "two": rounded})
    with pytest.raises(BenchmarkError, match="three"):
        measure.check_agreement(IMAGES, {"one": LOSSES, "two": rounded, "three": wrong})


def test_a_library_that_fails_stops_the_run():
    plan = measure.Plan([IMAGES], ["netkiln"], 1, 0.001, {"NETKILN_ENGINE": "steam"})
    with pytest.raises(BenchmarkError, match="netkiln ended with status 1"):
        measure.steady(plan, "train")


@pytest.mark.parametrize(
    ("name", "forward", "first_input_gradient"),
    [
        ("mlp-tiny", 8 * 64 + 64 * 64 + 64 * 4, 8 * 64),
        ("lenet", 26 * 26 * 32 * 9 + 11 * 11 * 64 * 288 + 1600 * 128 + 128 * 10, 26 * 26 * 32 * 9),
        ("nature", 400 * 32 * 256 + 81 * 64 * 512 + 49 * 64 * 576 + 3136 * 512 + 3072, 3_276_800),
        ("lstm", 64 * (32 + 128) * 512 + 128 * 10, 64 * 32 * 512),
        ("euclid", 64 * 128 + 128 * 1024, 64 * 128),
        ("transformer", 2 * (64 * 196_608 + 2 * 2080 * 128) + 64 * 128 * 256, 0),
    ],
)
def test_flops_match_multiply_adds_counted_by_hand(name, forward, first_input_gradient):
    workload = WORKLOADS[name]
    assert workload.inference_flops() == 2 * forward
    assert workload.train_flops() == 2 * workload.batch * (3 * forward - first_input_gradient)


def test_the_peak_loop_does_every_multiply_add_that_it_counts():
    loop = machine.FmaLoop()
    starts = loop.vectors.lanes * sum(range(1, loop.vectors.chains + 1))
    assert loop.run(5, 1.0) == starts * 2**5


def test_the_report_compares_with_the_fastest_peer(capsys):
    rows = [
        measure.Row("small", {"netkiln": 2e-5, "pytorch": 4e-4, "jax": 8e-5}, flops=10**6),
        measure.Row("large", {"netkiln": 2e-3, "pytorch": 2e-3, "jax": 5e-3}, flops=15 * 10**7),
        measure.Row("peers", {"pytorch": 1.5, "jax": 2.0}, flops=10**6),
    ]
    versions = {"netkiln": "1", "pytorch": "2", "jax": "3"}
    report.show("Times.", measure.Results(rows, versions, peak=1e11), markdown=True)
    text = capsys.readouterr().out
    table = [line.strip("|").split("|") for line in text.splitlines() if line.startswith("|")]
    assert [[cell.strip() for cell in row] for row in table[2:]] == [
        ["small", "20.0 µs", "400.0 µs", "80.0 µs", "4.00", "50%"],
        ["large", "2.00 ms", "2.00 ms", "5.00 ms", "1.00", "75%"],
        ["peers", "-", "1.50 s", "2.00 s", "-", "-"],
    ]
    assert "geometric mean 2.00, worst 1.00" in text
    assert machine.description() in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--workloads resnet", "invalid choice: 'resnet'"),
        ("--libraries onnxruntime", "onnxruntime cannot run"),
        ("--avx2 --libraries jax", "jax cannot run"),
        ("--rounds 0", "must be positive"),
        ("--seconds nan", "must be positive"),
    ],
)
def test_bad_options_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments.split())
    assert message in capsys.readouterr().err


def test_whole_runs_are_compared_at_the_same_loss(capsys):
    pytest.importorskip("optax")
    data = runs.draw(2048)
    ours, theirs = runs.netkiln_run(data, 2, True), runs.jax_run(data, 2, 1)
    runs.compare("two", {"netkiln": ours, "JAX": theirs}, epochs=2, rounds=1)
    rows = capsys.readouterr().out.splitlines()[2:4]
    a, b = (float(row.split("|")[-2]) for row in rows)
    assert a == pytest.approx(b, abs=0.03) and a < 1.1  # guessing gives 1.39
