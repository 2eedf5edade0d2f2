"""Files that are damaged or foreign, and saves that fail."""

import errno
import json
import os
import signal
import subprocess
import sys
import tracemalloc
import zipfile
from dataclasses import dataclass

import numpy as np
import pytest
import safetensors.numpy
from saved_models import assert_same_model, small, tangled

import netkiln as nk
from netkiln.checkpoint import container

X = np.ones((1, 3))


@pytest.fixture
def path(tmp_path):
    nk.save(small(), tmp_path / "model.nk")
    return tmp_path / "model.nk"


def edit(path, change):
    """Change the JSON or the arrays of the model, and repair the checksum."""
    text, arrays = container.unpacked(path)
    parts = json.loads(text)
    change(parts["model"]["graph"], arrays)
    path.write_bytes(container.packed(json.dumps(parts), arrays))


def test_a_file_cut_off_anywhere_is_called_truncated(path):
    data = path.read_bytes()
    for length in [*range(12), *range(12, len(data), 37), len(data) - 1]:
        path.write_bytes(data[:length])
        with pytest.raises(nk.FormatError, match=r"model\.nk.*truncated"):
            nk.load(path)


def test_a_flipped_bit_anywhere_is_noticed(path):
    data = path.read_bytes()
    for index in range(len(data)):
        path.write_bytes(data[:index] + bytes([data[index] ^ 1 << index % 8]) + data[index + 1 :])
        with pytest.raises(nk.FormatError):
            nk.load(path)
    with pytest.raises(nk.FormatError, match="checksum"):
        nk.load(path)


def test_foreign_files_are_named(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", "weights")
    with pytest.raises(nk.FormatError, match=r"no \.nk file, but a zip archive"):
        nk.load(path)
    path.write_text('{"class_name": "Sequential"}')
    with pytest.raises(nk.FormatError, match=r"no \.nk file"):
        nk.load(path)
    safetensors.numpy.save_file({"w": X}, path)
    with pytest.raises(nk.FormatError, match=r"safetensors file, but no \.nk file"):
        nk.load(path)


def test_a_newer_file_asks_for_an_upgrade(path):
    safetensors.numpy.save_file({"w": X}, path, {"netkiln.version": "2"})
    with pytest.raises(nk.FormatError, match=r"version 2.*Upgrade"):
        nk.load(path)


def test_an_oversized_header_is_refused(path):
    path.write_bytes((2**31).to_bytes(8, "little") + path.read_bytes()[8:])
    with pytest.raises(nk.FormatError, match="the limit is 100,000,000"):
        nk.load(path)


@pytest.mark.parametrize("units", [5, 10**7, 10**12, 10**17])
def test_layers_larger_than_their_arrays_are_refused_before_allocation(path, units):
    edit(path, lambda graph, arrays: graph["calls"][0]["layer"].update(units=units))
    tracemalloc.start()
    try:
        with pytest.raises(nk.FormatError, match=r"'dense\.kernel' is .*float32\[3, 4\]"):
            nk.load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda graph, arrays: arrays.pop("model/dense.bias"), "missing among the file's"),
        (lambda graph, arrays: arrays.update({"model/extra": X}), "missing in the model"),
        (lambda graph, arrays: graph.update(dtype="float64"), r"float64\[3, 4\] in the model"),
        (lambda graph, arrays: graph["calls"][0].update(inputs=["2:0"]), "Unknown node '2:0'"),
        (lambda graph, arrays: graph.update(tied={"dense.bias": "x"}), "ties weights"),
        (lambda graph, arrays: graph.update(tied={"dense_1.bias": "dense.bias"}), "dense_1.bias"),
    ],
)
def test_contents_that_disagree_are_refused(path, change, message):
    edit(path, change)
    with pytest.raises(nk.FormatError, match=message):
        nk.load(path)


def test_paths_and_formats(tmp_path):
    model = small()
    with pytest.raises(nk.UsageError, match="tells no format"):
        nk.save(model, tmp_path / "model.bin")
    with pytest.raises(nk.UsageError, match="Unknown format 'h5'"):
        nk.save(model, tmp_path / "model.nk", format="h5")
    with pytest.raises(nk.UsageError, match="got a str first"):
        nk.save("model.nk", model)
    with pytest.raises(nk.UsageError, match="Expected the path"):
        nk.load(None)
    with pytest.raises(nk.FileError, match=r"Cannot write .*absent"):
        nk.save(model, tmp_path / "absent" / "model.nk")
    with pytest.raises(FileNotFoundError, match=r"Cannot read .*model\.nk"):
        nk.load(tmp_path / "model.nk")
    for attempt in (nk.load, lambda *path, **format: nk.save(model, *path, **format)):
        with pytest.raises(nk.FileError, match="folder"):
            attempt(tmp_path, format="nk")
    assert not os.listdir(tmp_path)
    nk.save(model, str(tmp_path / "model.bin"), format="nk")
    assert_same_model(nk.load(tmp_path / "model.bin", format="nk"), model, X)


def test_saving_again_keeps_links_and_permissions(path):
    path.chmod(0o600)
    link = path.with_name("latest.nk")
    link.symlink_to(path)
    nk.save(model := nk.Sequential(nk.Input(C=3), nk.Dense(1)), link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert_same_model(nk.load(path), model, X)


@dataclass(frozen=True)
class Idle(nk.Layer):
    model: nk.Model

    def forward(self, scope, x):
        return x


class Doubled(nk.Sequential):
    def forward(self, scope, x):
        return 2 * super().forward(scope, x)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nk.Sequential(small(), nk.Lambda(lambda x: x)), "Lambda"),
        (lambda: nk.Sequential(small(), Idle(small())), "weights are not among"),
        (lambda: Doubled(nk.Input(C=3)), "overrides forward"),
    ],
)
def test_what_cannot_be_saved_touches_no_file(path, build, message):
    before = path.read_bytes()
    with pytest.raises(nk.UsageError, match=message):
        nk.save(build(), path)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_a_full_disk_leaves_the_earlier_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(nk.FileError, match="No space left") as caught:
        nk.save(tangled(), path)
    assert caught.value.errno == errno.ENOSPC
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_a_kill_in_the_middle_of_writing_leaves_the_earlier_file(path):
    script = """
import resource, signal, sys, netkiln as nk
model = nk.Sequential(nk.Input(C=100), nk.Dense(100))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the system ends the process at byte 5000
nk.save(model, sys.argv[1])
"""
    before = path.read_bytes()
    assert subprocess.run([sys.executable, "-B", "-c", script, path]).returncode == -signal.SIGXFSZ
    assert path.read_bytes() == before
    assert [x.stat().st_size for x in path.parent.glob(".*.tmp")] == [5000]
