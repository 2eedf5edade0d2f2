"""Each pass, by what it leaves in the plan."""

import itertools

import numpy as np
import pytest
from generated_programs import generated

import netkiln as nk
from netkiln.engines.native.planning.arena import buffer_bytes, lifetimes
from netkiln.engines.native.planning.plan import plan
from netkiln.engines.native.runtime.executable import size_range
from netkiln.engines.native.schedule import Bucket, Gate, Kernel, kernels
from netkiln.engines.native.target import TARGETS
from netkiln.ir import build
from netkiln.ir.graph import Program
from netkiln.ir.simplify import simplify
from netkiln.ir.sizes import symbol
from netkiln.tensor.trace import tracing

ops = nk.ops


def tensor(**sizes):
    shape = tuple(symbol("N") if axis == "N" else size for axis, size in sizes.items())
    return nk.Tensor(build.parameter(shape, "float32"), tuple(sizes))


def planned(results, arguments, state=(), updates=(), checks=(), batch=64, target="avx2"):
    def nodes(tensors):
        return tuple(x.node for x in tensors)

    changes = dict(zip(nodes(state), nodes(updates)))
    program = Program(nodes(arguments), nodes(state), nodes(results), changes, nodes(checks))
    return plan(simplify(program), TARGETS[target], Bucket(N=size_range(batch)))


@pytest.fixture(autouse=True)
def _traced():
    with tracing():
        yield


def test_bias_and_activation_join_the_product():
    x, w, b = tensor(N=1, C=30), tensor(C=30, K=50), tensor(K=50)
    result = planned([ops.tanh(ops.dot(x, w, "C") + b)], [x, w, b])
    assert len(result.items) == 1 and result.arena.size == 0


def test_a_chain_of_views_costs_no_copy():
    x, w = tensor(N=1, H=4, W=6, C=5), tensor(C=120, K=8)
    folded = x.merge(C="H W C").split("C", A=10, B=12).merge(C="A B")
    assert len(planned([ops.dot(folded, w, "C")], [x, w]).items) == 1


def test_an_update_joins_its_gradient_after_the_check_and_the_last_read():
    x, w, v = tensor(N=1, C=30), tensor(C=30, K=50), tensor(C=30, K=50)
    loss = ops.tanh(ops.dot(x, w, "C")).sum()
    dw, dx = nk.grad(loss, [w, x])
    velocity = 0.9 * v + dw
    items = planned([dx], [x], [w, v], [w - velocity, velocity], [ops.isfinite(loss)]).items
    (update,) = [item for item in items if any(b.home == "state" for b in item.writes)]
    assert update.reduction and len(update.stores) == 2
    later = items[items.index(update) + 1 :]
    assert not any(isinstance(item, Gate) or set(item.reads) & set(update.writes) for item in later)
    assert any(isinstance(item, Gate) for item in items)


def test_pairwise_differences_are_never_stored():
    x, centers = tensor(N=1, C=128), tensor(C=128, K=256)
    loss = (abs(x - centers).sum("C") ** 2).sum()
    arena = planned(nk.grad(loss, [x, centers]), [x, centers]).arena
    assert arena.size < 3 * 64 * 256 * 4


def test_a_convolution_and_its_gradients_store_no_patches():
    x, w = tensor(N=1, H=20, W=20, C=16), tensor(KH=4, KW=4, C=16, O=32)
    y = ops.dot(ops.windows(x, {"H": 4, "W": 4}, stride=2), w, "KH KW C")
    result = planned(nk.grad(ops.tanh(y).sum(), [x, w]), [x, w])
    assert result.arena.size < 64 * 9 * 9 * (4 * 4 * 16) * 4 / 2


def test_channels_first_images_are_computed_with_channels_in_the_vectors():
    x, w = tensor(N=1, C=3, H=21, W=21), tensor(KH=3, KW=3, C=3, O=32)
    y = ops.relu(ops.dot(ops.windows(x, {"H": 3, "W": 3}), w, "KH KW C").transpose("N O H W"))
    pooled = ops.windows(y, {"H": 3, "W": 3}, stride=2).max("KH KW")
    result = planned([pooled.sum("H W")], [x, w])
    assert [kernel.axes[tiling.column] for kernel, tiling in result.tilings.items()] == [32] * 3


def test_elementwise_loops_over_contiguous_arrays_become_one():
    x = tensor(N=1, H=5, W=7, C=3)
    (kernel,) = planned([ops.exp(x)], [x]).items
    assert list(kernel.axes.values()) == [105 * symbol("N")]


def test_long_reductions_are_cut_into_chunks_that_threads_share():
    x = tensor(A=3_000_000)
    result = planned([x.sum()], [x])
    first = result.items[0]
    assert result.pieces[first] >= 16
    assert all(
        result.bucket.most(size) <= 2048 for k in result.items for size in k.reduction.axes.values()
    )


@pytest.mark.parametrize("target", TARGETS)
def test_a_large_product_fills_most_registers_and_has_many_pieces(target):
    x, w = tensor(N=1, C=500), tensor(C=500, K=960)
    result = planned([ops.dot(x, w, "C")], [x, w], batch=256, target=target)
    ((kernel, tiling),) = result.tilings.items()
    registers = TARGETS[target].registers
    assert registers * 0.7 <= tiling.tile_rows * len(tiling.offsets) < registers
    assert tiling.width * 4 == TARGETS[target].vector_bytes and result.pieces[kernel] >= 16


def test_small_programs_stay_on_one_thread():
    x, w = tensor(N=1, C=8), tensor(C=8, K=8)
    assert not planned([ops.dot(x, w, "C")], [x, w]).pieces


def test_a_deep_chain_reuses_its_workspace():
    h = x = tensor(N=1, C=40)
    w = tensor(C=40, K=40)
    for _ in range(30):
        h = ops.relu(ops.dot(h, w, "C")).rename(K="C")
    assert planned([h], [x, w]).arena.size == 2 * 64 * 40 * 4


def test_a_very_long_formula_is_cut_into_kernels_of_bounded_size():
    h = x = tensor(N=1, C=40)
    for step in range(1500):
        h = h * 0.5 + step
    items = planned([h], [x]).items
    assert all(isinstance(item, Kernel) and len(item.expressions) <= 300 for item in items)


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_live_at_once_do_not_overlap(seed):
    program, _, _, sizes = generated(seed)
    bucket = Bucket({axis: size_range(size) for axis, size in sizes.items()})
    result = plan(program, TARGETS["avx2"], bucket)
    spans = lifetimes(result.items, itertools.count())
    assert set(spans) == {b for k in kernels(result.items) for b in k.writes if b.home == "arena"}
    for time, _ in spans.values():
        taken = np.zeros(result.arena.size // 64, int)
        for buffer, (birth, death) in spans.items():
            start = result.arena.offsets[buffer] // 64
            taken[start : start + buffer_bytes(buffer, bucket) // 64] += birth <= time <= death
        assert taken.max() == 1
