import os
import signal
import zlib
from pathlib import Path

import numpy as np
import pytest

from netkiln import engines

pytest.register_assert_rewrite("comparisons")
os.environ.setdefault("NETKILN_CACHE", str(Path(__file__).parents[1] / ".netkiln_cache"))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # processes share a GPU
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")  # tests compare runs' bits


def pytest_addoption(parser):
    parser.addoption(
        "--one-in", type=int, default=1, metavar="N", help="run a fixed Nth of the tests"
    )


def pytest_collection_modifyitems(config, items):
    """Tests of one case stay together, since they share its compiled programs."""

    def is_chosen(item):
        case = item.callspec.id if hasattr(item, "callspec") else item.name
        return zlib.crc32(case.encode()) % config.getoption("--one-in") == 0

    config.hook.pytest_deselected(items=[item for item in items if not is_chosen(item)])
    items[:] = filter(is_chosen, items)


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_is_heard():
    """A shell starts a background job with SIGINT ignored, and child processes inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def prepared(monkeypatch):
    """The programs that are handed to an engine during a test, each once."""
    programs, prepare = set(), engines.prepare

    def recording(program, *arguments):
        programs.add(program)
        return prepare(program, *arguments)

    monkeypatch.setattr(engines, "prepare", recording)
    return programs
