import pytest

import netkiln as nk
from netkiln.engines.native.runtime import jit


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """The modules compiled from here on, with an empty cache."""
    texts, real = [], jit.compile_object
    monkeypatch.setenv("NETKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        jit, "compile_object", lambda text, to: texts.append(text) or real(text, to)
    )
    with nk.settings(threads=1):
        yield texts
