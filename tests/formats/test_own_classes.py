"""Users' subclasses of the library's bases are saved and loaded, wherever those bases live."""

import dataclasses

import pytest

import netkiln as nk
from netkiln.serialization import from_json, to_json

BASES = [nk.Layer, nk.Preprocessor, nk.optim.Plugin, nk.optim.Schedule, nk.init.he_normal]
BASES += [nk.metrics.F1, nk.metrics.R2]


def subclass(base):
    name = f"Own{base.__name__}"
    fields = [("extra", int, dataclasses.field(default=0, kw_only=True))]
    cls = dataclasses.make_dataclass(name, fields, bases=(base,), frozen=True)
    cls.__module__ = __name__
    return cls


@pytest.mark.parametrize("base", BASES, ids=lambda base: base.__name__)
def test_a_subclass_comes_back_after_its_bases_have_moved(base, monkeypatch):
    for cls in base.__mro__[:-1]:
        monkeypatch.setattr(cls, "__module__", "netkiln.elsewhere")
    value = subclass(base)(extra=3)
    again = from_json(to_json(value))
    assert type(again) is type(value) and again.extra == 3


def test_a_callback_is_not_saved():
    with pytest.raises(nk.UsageError, match="is no layer"):
        to_json(subclass(nk.callbacks.Callback)())
