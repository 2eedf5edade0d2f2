import os
from pathlib import Path

import numpy as np
import pytest

from netkiln import engines

pytest.register_assert_rewrite("comparisons")
os.environ.setdefault("NETKILN_CACHE", str(Path(__file__).parents[1] / ".netkiln_cache"))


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
