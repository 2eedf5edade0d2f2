"""Layers, plugins and other values as JSON."""

import json
import math
import sys
import types
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netkiln as nk
from netkiln.serialization import MAX_DEPTH, MAX_TEXT, from_json, to_json

SOURCE = """
from dataclasses import dataclass
import netkiln as nk

@dataclass(frozen=True)
class Shift(nk.Layer):
    {fields}
"""


@pytest.fixture
def define(monkeypatch):
    """Run a definition of Shift in a module of some name, as an import or a notebook cell does."""

    def define(module, fields="by: float = 0.0", name="Shift"):
        if module not in sys.modules or module == "__main__":
            monkeypatch.setitem(sys.modules, module, types.ModuleType(module))
        exec(SOURCE.format(fields=fields).replace("Shift", name), vars(sys.modules[module]))
        return getattr(sys.modules[module], name)

    return define


@dataclass(frozen=True)
class Holder(nk.Layer):
    value: object = None


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
keys = scalars.filter(lambda x: x == x) | st.sampled_from(["$class", "$ref", "$list"])
values = st.recursive(
    scalars, lambda x: st.lists(x) | st.lists(x).map(tuple) | st.dictionaries(keys, x), max_leaves=9
)


@settings(derandomize=True, deadline=None)
@given(values)
def test_plain_values_come_back_exactly_from_strict_json(value):
    text = to_json(value)
    json.loads(text, parse_constant=pytest.fail)
    assert repr(from_json(text)) == repr(value)


def test_the_json_of_a_layer_is_its_tag_and_all_of_its_fields():
    assert json.loads(nk.LeakyReLU(np.float32(0.5)).to_json()) == {
        "$class": "LeakyReLU",
        "name": None,
        "slope": 0.5,
    }
    assert json.loads(Holder((math.inf, nk.ops.tanh, nk.init.constant(2))).to_json()) == {
        "$class": "Holder",
        "$module": __name__,
        "name": None,
        "value": [
            {"$float": "inf"},
            {"$function": "ops.tanh"},
            {"$class": "init.constant", "value": 2},
        ],
    }


@pytest.mark.parametrize("name", nk.optim.recipes.NAMED)
def test_optimizers_come_back(name):
    chain = nk.optim.Optimizer(
        nk.optim.Only("*.bias", nk.optim.ClipGlobalNorm(1.0)),
        nk.optim.recipes.NAMED[name](),
        nk.optim.WarmUp(5, nk.optim.Cosine(10)),
    )
    assert from_json(to_json(chain)) == chain


def test_one_object_stays_one_and_equal_objects_stay_two():
    shared = nk.Dense(3)
    first, inner, equal = nk.Layer.from_json(
        nk.Compose(shared, nk.Compose(shared), nk.Dense(3)).to_json()
    ).layers
    assert first is inner.layers[0] and first is not equal and first == equal


def test_from_json_checks_the_class_that_it_is_called_on():
    assert nk.Dense.from_json(nk.Dense(2).to_json()) == nk.Dense(2)
    with pytest.raises(nk.FormatError, match="holds a ReLU, not a Dense"):
        nk.Dense.from_json(nk.ReLU().to_json())


def test_a_redefined_class_is_found_in_its_latest_form(define):
    old = define("notebook")(2.0)
    new = define("notebook", "by: float = 0.0; times: int = 5")
    assert nk.Layer.from_json(old.to_json()) == new(2.0, 5)
    define("notebook", "times: int = 5")
    with pytest.raises(nk.FormatError, match="Shift has no field 'by'"):
        nk.Layer.from_json(old.to_json())
    define("notebook", "by: float; times: int")
    with pytest.raises(nk.FormatError, match="Shift needs the field 'times'"):
        nk.Layer.from_json(old.to_json())


def test_namesakes_in_two_modules_stay_apart(define):
    pair = nk.Compose(define("ours")(1.0), define("theirs")(2.0), define("mine", name="ReLU")())
    assert nk.Layer.from_json(pair.to_json()) == pair
    with pytest.raises(nk.FormatError, match=r"Shift of the module others.*ours"):
        nk.Layer.from_json(pair.to_json().replace('"theirs"', '"others"'))


def test_a_class_may_leave_the_script_unless_that_is_ambiguous(define):
    text = '{"$class": "Mover", "$module": "__main__", "by": 1.0}'
    cls = define("library", name="Mover")
    assert nk.Layer.from_json(text) == cls(1.0)
    define("rival", name="Mover")
    with pytest.raises(nk.FormatError, match="in library and in rival"):
        nk.Layer.from_json(text)


def test_a_local_class_is_found_but_not_mistaken_for_its_successor():
    def factory():
        @dataclass(frozen=True)
        class Local(nk.Layer):
            pass

        return Local()

    first = factory()
    assert nk.Layer.from_json(first.to_json()) == first
    second = factory()
    with pytest.raises(nk.UsageError, match="top level of a module"):
        nk.Compose(first, second).to_json()


def test_loading_imports_nothing_and_builds_only_frozen_dataclasses(tmp_path, monkeypatch):
    (tmp_path / "unimported.py").write_text(SOURCE.format(fields="pass"))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(nk.FormatError, match="class Shift of the module unimported"):
        nk.Layer.from_json('{"$class": "Shift", "$module": "unimported"}')
    assert "unimported" not in sys.modules
    for name, module in [("Path", "pathlib"), ("print", "builtins"), ("Dense", "netkiln")]:
        with pytest.raises(nk.FormatError, match="no such frozen dataclass"):
            from_json(json.dumps({"$class": name, "$module": module}))


@dataclass(frozen=True)
class Job:
    folder: str

    def __post_init__(self):
        MADE.append(self)

    def __call__(self):
        """It is called as no activation, initializer or loss is."""


@dataclass(frozen=True)
class Times:
    factor: float

    def __call__(self, x):
        return self.factor * x


MADE, Jobs = [], dict[str, tuple[Job, ...]]


@dataclass(frozen=True)
class Declaring(nk.Layer):
    plain: Job | None = None
    aliased: "Jobs" = None
    other: int = 0


def test_a_class_that_is_no_part_of_a_network_is_built_only_where_a_field_declares_it():
    for layer in (Declaring(Job("a"), {"b": (Job("c"),)}), nk.Dense(2, activation=Times(2))):
        assert nk.Layer.from_json(layer.to_json()) == layer
    job = {"$class": "Job", "$module": __name__, "folder": "a"}
    for value in (Declaring(other=Job("a")), Holder(Job("a")), {"job": Job("a")}):
        with pytest.raises(nk.UsageError, match=r"Job is no layer.*: Job`"):
            to_json(value)
    MADE.clear()
    for data in (
        job,
        {"$class": "Dense", "units": 1, "init": job},
        {"$class": "Holder", "$module": __name__, "value": [job]},
        {"$class": "Declaring", "$module": __name__, "other": {"plain": job}},
    ):
        with pytest.raises(nk.FormatError, match="Job is no layer"):
            from_json(json.dumps(data))
    assert not MADE


class Undeclared(nk.Layer):
    def __init__(self, size=1, name=None):
        self.size = size


@dataclass(frozen=True)
class Doubling(nk.Layer):
    size: int

    def __post_init__(self):
        object.__setattr__(self, "size", 2 * self.size)


@dataclass(frozen=True)
class Derived(nk.Layer):
    size: int
    inner: nk.Layer = field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "inner", nk.Dense(self.size))


def test_derived_fields_are_worked_out_again():
    assert nk.Layer.from_json(Derived(3).to_json()).inner == nk.Dense(3)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nk.Compose(nk.Lambda(lambda x: x, name="twice")), r"Lambda\(name='twice'\).*<lambda>"),
        (nk.Dense(2, activation=abs), r"Dense\.activation: it holds the function abs"),
        (Holder((1, np.zeros(2))), r"Holder\.value\[1\]: it holds a ndarray"),
        (Undeclared(5), "'size' is no field"),
        (Doubling(1), "constructor changes 'size'"),
    ],
)
def test_what_would_not_come_back_is_refused(layer, message):
    with pytest.raises(nk.UsageError, match=message):
        layer.to_json()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        (None, "Expected a string"),
        ("[1]", "holds a tuple, not a Layer"),
        ('{"$class": "Dence"}', "no class 'Dence'"),
        ('{"$class": "Dense"}', "needs the field 'units'"),
        ('{"$class": "Dense", "units": -1}', "units of Dense must be"),
        ('{"$class": "Compose", "layers": [1]}', "Expected a layer"),
        ('{"$class": "Compose", "layers": 1}', "'layers' of Compose must be a list, but is 1"),
        ('{"$class": "Compose", "$id": 0, "layers": [{"$ref": 0}]}', "stands for no value"),
        ('{"$function": "os.getcwd"}', "no function 'os.getcwd'"),
        pytest.param("[" * 300 + "]" * 300, "nested more than", id="deep"),
        pytest.param("[" * 100_000, "nested more than", id="deeper"),
    ],
)
def test_bad_json_is_refused_with_the_cause(text, message):
    with pytest.raises(nk.FormatError, match=message):
        nk.Layer.from_json(text)


def test_the_limits_are_the_same_in_both_directions():
    layer = nk.Compose()
    for _ in range(MAX_DEPTH // 2 - 1):
        layer = nk.Compose(layer)
    assert nk.Layer.from_json(layer.to_json()) == layer
    with pytest.raises(nk.UsageError, match="nested more than"):
        nk.Compose(layer).to_json()
    with pytest.raises(nk.UsageError, match="the limit is"):
        to_json("x" * MAX_TEXT)
    with pytest.raises(nk.FormatError, match="the limit is"):
        from_json(" " * MAX_TEXT + "1")


def test_a_short_text_cannot_stand_for_an_endless_network():
    layer, data = nk.ReLU(), {"$class": "ReLU", "$id": 0}
    for level in range(40):
        layer = nk.Compose(layer, layer)
        data = {"$class": "Compose", "$id": level + 1, "layers": [data, {"$ref": level}]}
    with pytest.raises(nk.UsageError, match="more than 100,000"):
        layer.to_json()
    with pytest.raises(nk.FormatError, match="more than 100,000"):
        nk.Layer.from_json(json.dumps(data))
