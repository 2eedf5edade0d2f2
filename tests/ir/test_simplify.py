"""What simplification removes, and what it must keep."""

import numpy as np

import netkiln as nk
from netkiln import ops
from netkiln.data.padding import Layout
from netkiln.ir import build, control
from netkiln.ir import primitives as p
from netkiln.ir.graph import Program, Type, ordered
from netkiln.ir.simplify import simplify
from netkiln.ir.sizes import symbol
from netkiln.ir.text import program_text
from netkiln.jit.traced import Signature, Traced


def simplified(function, *masks):
    """The program of a function of x, which is (N, T, C=3)."""
    type = Type((symbol("N"), symbol("T"), 3), "float32")
    return Traced(function, Signature((("N", "T", "C"),), (type,), (masks,))).program


def nodes(roots, kind):
    return [
        x
        for x in ordered(roots)
        if (isinstance(x.op, kind) if isinstance(kind, type) else x.op == kind)
    ]


def test_common_subexpressions_are_computed_once():
    program = simplified(lambda x: (ops.exp(x + 1).sum("C"), ops.exp(x + 1).sum("C")))
    assert program.results[0] is program.results[1]


def test_dead_code_neutral_work_and_writes_of_the_same_value_vanish():
    weight = nk.Weight(np.ones(3), "C")

    def function(x):
        ops.exp(x)
        weight.assign(weight * 1)
        y = ops.stop_gradient(x * 1 + 0).transpose("C", ...).transpose("N", "T", "C")
        return y.merge(N="N T").split("N", N=None, T=x.extents["T"])

    program = simplified(function)
    assert program.results == program.arguments
    assert not program.updates


def test_a_function_is_applied_before_its_operand_is_repeated():
    program = simplified(lambda x: ops.exp(x.expand(K=100)))
    assert [x.rank for x in nodes(program.roots, p.Elementwise("exp"))] == [3]


def recurrent(x, weight):
    def cell(h, step):
        h = ops.tanh(step + ops.dot(h, ops.sin(weight), "C").rename(K="C"))
        return h, (h, ops.exp(h))

    return ops.scan(cell, ops.constant(np.zeros(3), "C"), x)[1][0].sum()


def test_a_gradient_through_a_scan_runs_one_lean_loop_each_way():
    weight = nk.Weight(np.eye(3), "C K")

    def function(x):
        loss = recurrent(x, weight)
        return loss, nk.grad(loss, weight)

    forward, backward = (x.op for x in nodes(simplified(function).roots, p.Scan))
    assert (forward.reverse, backward.reverse) == (False, True)
    for loop in forward, backward:
        assert len(nodes(loop.body.results, p.Contract)) == 1  # the weight's product is outside
        assert not nodes(loop.body.results, p.Elementwise("sin"))  # the same in every step
        assert not nodes(loop.body.results, p.Elementwise("exp"))  # an unused output


def test_a_recomputed_block_runs_again_only_for_a_gradient():
    block = ops.recompute(lambda x: ops.tanh(ops.exp(x)))

    def with_gradient(x):
        return block(x), nk.grad(block(x).sum(), x)

    assert len(nodes(simplified(block).roots, p.Elementwise("exp"))) == 1
    assert len(nodes(simplified(with_gradient).roots, p.Elementwise("exp"))) == 2


def attention(x):
    keys = x.rename(T="S")
    y = x + ops.dot(ops.softmax(ops.dot(x, keys, "C"), "S"), keys, "S")
    return nk.grad(ops.windows(y, {"T": 3}, padding="same").mean(), x)


def test_attention_computes_no_mask_over_pairs_and_a_prefix_is_never_packed():
    roots = simplified(attention, Layout(("N", "T"), "T")).roots
    computed = [x for x in ordered(roots) if not isinstance(x.op, p.Broadcast)]
    masks = [x for x in computed if x.op in (p.Elementwise("and"), p.Elementwise("or"))]
    assert all(x.rank < 3 for x in masks)
    assert not nodes(roots, p.Gather) and not nodes(roots, p.Scan)
    assert nodes(simplified(attention, Layout(("N", "T"), None)).roots, p.Gather)


def test_without_a_mask_nothing_is_selected():
    def function(x):
        y = ops.pad(ops.flip(x, "T"), "T", 1, 1)
        return nk.grad(ops.windows(ops.concat([x, y], "T"), {"T": 2}).mean(), x)

    assert all(x.dtype != "bool" for x in ordered(simplified(function).roots))


def test_the_text_of_a_program_tells_it_from_others_only():
    texts = [program_text(simplified(lambda x, k=k: x * k)) for k in (2, 2, 3)]
    assert texts[0] == texts[1] != texts[2]


def test_a_carry_that_nothing_needs_goes_from_nested_loops_too():
    x, count = build.parameter((3,), "float32"), build.parameter((), "int64")

    def inner(_, carries):
        return [build.apply("tanh", carries[0]), build.apply("exp", carries[1])]

    def outer(number, carries):
        return control.counted_loop(number, count, carries, inner)

    kept, _ = control.counted_loop(build.zeros_like(count), count, [x, x], outer)
    text = program_text(simplify(Program((x, count), (), (kept,))))
    assert "tanh" in text and "exp" not in text
