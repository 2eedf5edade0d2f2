import pytest
from spark_sessions import session

import netkiln as nk


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    """Its jobs take the reference engine, which compiles nothing."""
    with (
        session("local[2]", tmp_path_factory.mktemp("spark")) as spark,
        nk.settings(engine="numpy"),
    ):
        yield spark
