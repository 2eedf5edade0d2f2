import pytest

import netkiln as nk


@pytest.fixture
def uncompiled():
    with nk.settings(engine="numpy"):
        yield
