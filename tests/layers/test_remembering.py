"""`nk.remembering` carries state from one part of a sequence to the next, or says why not."""

import pytest
from tensor_oracles import close, compiled, draws

import netkiln as nk

MODEL = nk.Sequential(nk.Input(T=None, C=2), nk.GRU(3), seed=0, dtype="float64")
X = draws(2, 9, 2)


def in_two_parts(early, late):
    with nk.remembering() as memory:
        MODEL(early)
    with nk.remembering(memory.last):
        return MODEL(late)


def test_the_parts_may_differ_in_length():
    step = compiled(in_two_parts, "N T? C", "N T? C")
    close(step(X[:, :4], X[:, 4:]), MODEL.predict(X)[:, 4:])


@pytest.mark.parametrize("axes", [("N T C", "N T C"), ("N T? C", "N T C")])
def test_a_fixed_length_is_refused(axes):
    with pytest.raises(nk.UsageError, match="T must be a variable axis"):
        compiled(in_two_parts, *axes)(X[:, :4], X[:, 4:])
