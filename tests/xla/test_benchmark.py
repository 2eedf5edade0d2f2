import re

import jax
import pytest

from benchmarks import gpu, measure
from netkiln.engines.xla.devices import find_device

HAS_GPU = jax.default_backend() == "gpu"
QUICK = ["--workloads=mlp-tiny", "--rounds=1", "--seconds=0.001", "--libraries", "netkiln", "jax"]


def test_it_times_the_engine_beside_plain_jax(capsys, monkeypatch):
    monkeypatch.setattr(measure, "PAUSE", 0)
    gpu.main([*QUICK, "--device=gpu" if HAS_GPU else "--device=cpu"])
    shown = capsys.readouterr().out
    assert re.search(r"mlp-tiny( +[\d.]+ [µm]s){2} +[\d.]+ *\n", shown) and "engine=jax" in shown


def test_without_a_gpu_it_says_what_to_do(monkeypatch):
    def no_gpu(backend):
        raise RuntimeError(f"Unknown backend {backend}.")

    monkeypatch.setattr(jax, "local_devices", no_gpu)
    find_device.cache_clear()
    with pytest.raises(SystemExit, match=r"(?s)device 'gpu'.*--device cpu"):
        gpu.main(QUICK)
