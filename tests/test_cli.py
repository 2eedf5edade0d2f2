"""`netkiln summary` and `netkiln convert`."""

import os
import subprocess
import sys
from pathlib import Path

import corpus
import numpy as np
import onnx
import pytest
from bigdl_files import module, write
from comparisons import assert_close
from dl4j_files import Writer, chain, layer

import netkiln as nk
from netkiln.cli import main


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    model = nk.Sequential(nk.Input(T=None, C=3), nk.Dense(2, name="fc"), seed=0)
    nk.save(model, "a.nk")
    nk.save(model, "a.onnx")
    settings = {"inputSize": 3, "outputSize": 2, "withBias": False}
    write(module("Linear", parameters=[rng.normal(size=(2, 3))], **settings), Path("a.model"))
    with nk.settings(engine="numpy"):
        yield


@pytest.mark.filterwarnings("ignore:Training will differ")
@pytest.mark.parametrize("source", ["a.nk", "a.onnx", "a.model", "dl4j"])
def test_each_format_is_summarized_and_converted(source, capsys, rng):
    if source == "dl4j":
        source = str(corpus.DL4J / "080_mlp_2" / "model.zip")
        if not corpus.DL4J.exists():
            pytest.skip(corpus.MISSING)
    model = nk.load(source)
    assert main(["summary", source]) == 0
    assert capsys.readouterr().out == model.summary() + "\n"
    x = rng.normal(size=[size or 2 for size in model.inputs[0].type.shape])
    for target in ("b.nk", "b.onnx"):
        assert main(["convert", source, target]) == 0
        assert_close(nk.load(target).predict(x), model.predict(x), "float32")


def test_options_choose_formats_axes_and_masks():
    assert main(["convert", "a.nk", "b", "--to", "onnx", "--masks"]) == 0
    assert [x.name for x in onnx.load("b").graph.input] == ["input", "input_mask"]
    Path("a.model").rename("c")
    assert main(["convert", "c", "c.nk", "--format", "bigdl", "--input", "speed", "N C"]) == 0
    assert nk.load("c.nk").predict({"speed": np.ones((4, 3))}).shape == (4, 2)


@pytest.mark.parametrize("source", ["a.onnx", "a.zip", "b.model"])
def test_an_input_takes_sizes_in_every_format(source):
    Writer(Path()).write(chain(layer("ActivationLayer"))).rename("a.zip")
    write(module("Tanh"), Path("b.model"))
    assert main(["convert", source, "b.nk", "--input", "input", "N T=7 C=3"]) == 0
    assert nk.load("b.nk").inputs[0].type.sizes == {"N": None, "T": 7, "C": 3}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("summary absent.nk", "absent.nk"),
        ("summary a.model --format onnx", "Cannot load 'a.model'"),
        ("summary a.nk --import absent_module", "Cannot import the module 'absent_module'"),
        ("convert a.nk a.model", "only read"),
        ("convert a.nk b.txt", "tells no format"),
        ("convert a.nk absent/b.onnx", "nothing has changed"),
    ],
)
def test_an_error_is_one_message_and_changes_no_file(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(arguments.split()) == 1
    out, error = capsys.readouterr()
    assert not out and error.startswith("netkiln: ") and message in error
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_as_a_program_with_a_layer_of_ones_own_and_an_ascii_pipe():
    Path("mine.py").write_text(
        "import dataclasses, netkiln as nk\n"
        "@dataclasses.dataclass(frozen=True)\n"
        "class Twice(nk.Layer):\n"
        "    def forward(self, scope, x): return 2 * x\n"
        "nk.save(nk.Sequential(nk.Input(C=2), Twice()), 'mine.nk')\n"
    )
    command = [sys.executable, "-P", "-m", "netkiln", "summary", "mine.nk", "--import", "mine"]
    run = subprocess.run(
        command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert run.returncode == 0 and b"Twice()" in run.stdout, run.stderr
