"""A new primitive or elementwise function is not done until it has all its rules."""

import inspect

import pytest

from netkiln.engines import reference
from netkiln.ir import autodiff, gradients
from netkiln.ir import primitives as p
from netkiln.ir.dtypes import FLOATS
from netkiln.ir.graph import Primitive

PRIMITIVES = [
    kind
    for _, kind in inspect.getmembers(p, inspect.isclass)
    if issubclass(kind, Primitive) and kind not in (Primitive, p.MultiResult)
]
WITHOUT_OPERANDS = {p.Parameter, p.Constant, p.SizeOf, p.Iota}


@pytest.mark.parametrize("kind", PRIMITIVES, ids=lambda kind: kind.__name__)
def test_a_primitive_has_a_type_rule_a_gradient_and_a_numpy_rule(kind):
    assert kind.infer is not Primitive.infer
    if kind not in {*WITHOUT_OPERANDS, p.Result}:  # autodiff itself routes through Result
        assert kind in gradients.RULES or kind in autodiff.REGION_RULES
    if kind is not p.Parameter:
        assert f"p.{kind.__name__}(" in inspect.getsource(reference.Interpreter.evaluate)


@pytest.mark.parametrize("function", p.ELEMENTWISE)
def test_an_elementwise_function_has_a_gradient_and_a_numpy_rule(function):
    assert callable(reference.FUNCTIONS[function])
    gives_floats = set(FLOATS) & set(p.ELEMENTWISE[function]) and function not in p.COMPARISONS
    assert (function in gradients.PARTIALS) == bool(gives_floats)
