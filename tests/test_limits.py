"""Cores and memory, as containers ration them."""

import os

import numpy as np
import pytest
from processes import in_a_process

import netkiln as nk
from netkiln import config
from netkiln.support import limits

MIB = 2**20


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Lays out the files of a machine with 64 cores and 8 GiB free."""
    monkeypatch.setattr(limits, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)

    def lay_out(membership, groups):
        files = {f"sys/fs/cgroup/{name}": text for name, text in groups.items()}
        files["proc/self/cgroup"] = membership
        files["proc/meminfo"] = f"MemAvailable: {8 * MIB} kB\nHugePages_Total: 0"
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return lay_out


def first_version(group, quota):
    return {f"cpu/{group}/cpu.cfs_quota_us": quota, f"cpu/{group}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "groups", "cores"),
    [
        ("0::/", {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/pod/a:b", {"pod/cpu.max": "400000 100000", "pod/a:b/cpu.max": "max 100000"}, 4),
        ("3:cpuset:/\n2:cpu,cpuacct:/job\n0::/", first_version("job", 200000), 2),
        ("2:cpu,cpuacct:/docker/unseen", first_version(".", 500000), 5),
        ("2:cpu:/", first_version(".", -1), 64),
    ],
)
def test_quotas_limit_the_cores(system, membership, groups, cores):
    system(membership, groups)
    assert limits.usable_cores() == cores


@pytest.mark.parametrize(
    ("membership", "groups", "mebibytes"),
    [
        ("0::/", {"memory.max": "max"}, 8192),
        ("0::/a/b", {"a/memory.max": 500 * MIB, "a/memory.stat": f"anon {MIB}\nfile 9999"}, 499),
        ("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, 8192),
        (
            "4:memory:/docker/unseen",
            {"memory/memory.limit_in_bytes": 90 * MIB, "memory/memory.stat": f"total_rss {MIB}"},
            89,
        ),
    ],
)
def test_quotas_limit_the_memory(system, membership, groups, mebibytes):
    system(membership, groups)
    assert limits.free_memory() == mebibytes * MIB


def test_a_system_without_those_files_and_calls_has_its_cores_and_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROOT", tmp_path)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert limits.usable_cores() == os.cpu_count()
    assert limits.free_memory() > 100 * MIB
    monkeypatch.delattr(os, "sysconf", raising=False)
    assert limits.free_memory() > 2**60


@pytest.mark.parametrize(
    ("share", "threads"), [("3", 3), ("4,2", 4), ("99", 64), ("0", 64), ("", 64)]
)
def test_the_default_thread_count_keeps_to_a_launchers_share(system, monkeypatch, share, threads):
    system("0::/", {})
    monkeypatch.delenv("NETKILN_THREADS", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", share)
    assert config._from_environment.__wrapped__().threads == threads


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no affinity")
def test_the_default_thread_count_follows_affinity_also_after_a_fork():
    source = """
        import os, netkiln as nk
        del os.environ["NETKILN_THREADS"]
        os.environ.pop("OMP_NUM_THREADS", None)
        with nk.settings() as parent:
            pass
        if not os.fork():
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            with nk.settings() as child:
                print(parent.threads, child.threads)
        else:
            os.wait()
    """
    assert in_a_process(source) == f"{limits.usable_cores()} 1"


def test_a_workspace_beyond_the_quota_is_refused_and_nothing_is_lost(system):
    model = nk.Sequential(nk.Input(C=1), nk.Dense(2000, activation="tanh"), nk.Dense(1), seed=0)
    trainer, x = nk.Trainer(model, "mse"), np.ones((16384, 1), "float32")
    system("0::/", {"memory.max": 100 * MIB})
    with nk.settings(engine="native"):
        with pytest.raises(nk.UsageError, match=r"workspace .* only 0.10 GiB .* smaller batch"):
            trainer.step(x, x)
        assert trainer.steps == 0
        system("0::/", {"memory.max": "max"})
        assert np.isfinite(trainer.step(x, x))


@pytest.mark.parametrize("length", [None, 256])
def test_predict_takes_as_many_examples_at_a_time_as_fit(system, rng, length):
    layers = nk.Dense(2000, activation="tanh"), nk.Dense(64), nk.GlobalMeanPool()
    model = nk.Sequential(nk.Input(T=length, C=1), *layers, seed=0)
    x = rng.normal(size=(64, 256, 1)).astype("float32")
    system("0::/", {"memory.max": 50 * MIB})
    with nk.settings(engine="native"):
        expected = model.predict(x, batch_size=8)
        for given in (x, list(x)):
            np.testing.assert_allclose(model.predict(given), expected, atol=1e-6)
        assert nk.Trainer(model, "mae").evaluate(x, expected + 1)["loss"] == pytest.approx(1)
        with pytest.raises(nk.UsageError, match="smaller batch"):
            nk.Sequential(model, nk.Lambda(lambda y: y - y.mean("N"))).predict(x)


def test_results_and_weights_beyond_any_machine_are_refused():
    outer = nk.compile(x="N")(lambda x: x * x.rename(N="K"))
    with nk.settings(engine="native"), pytest.raises(nk.UsageError, match=r"result .* 59,604"):
        outer(np.ones(4_000_000, "float32"))
    with pytest.raises(nk.UsageError, match=r"'dense.kernel', which is .* takes 372,529"):
        nk.Sequential(nk.Input(C=10**7), nk.Dense(10**7))
