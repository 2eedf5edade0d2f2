"""Each pass, by what it leaves in the plan."""

import itertools

import pytest
from generated_programs import generated
from plans import arena_bytes, extents, planned, tensor

import netkiln as nk
from netkiln.engines.native.compiler import plan
from netkiln.engines.native.kernels import Bucket, Gate, Kernel, Packer, ParallelFor, kernels
from netkiln.engines.native.runner import bucket_of
from netkiln.engines.native.schedule.memory import lifetimes
from netkiln.engines.native.target import TARGETS
from netkiln.ir.sizes import symbol
from netkiln.layers.distance import root
from netkiln.tensor.trace import tracing

ops = nk.ops


@pytest.fixture(autouse=True)
def _traced():
    with tracing():
        yield


def test_bias_and_activation_join_the_product():
    x, w, b = tensor(N=1, C=30), tensor(C=30, K=50), tensor(K=50)
    result = planned([ops.tanh(ops.dot(x, w, "C") + b)], [x, w, b])
    assert len(result.items) == 1 and arena_bytes(result) == 0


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
    assert arena_bytes(planned(nk.grad(loss, [x, centers]), [x, centers])) < 3 * 64 * 256 * 4


def test_a_convolution_and_its_gradients_store_no_patches():
    x, w = tensor(N=1, H=20, W=20, C=16), tensor(KH=4, KW=4, C=16, O=32)
    y = ops.dot(ops.windows(x, {"H": 4, "W": 4}, stride=2), w, "KH KW C")
    result = planned(nk.grad(ops.tanh(y).sum(), [x, w]), [x, w])
    assert arena_bytes(result) < 64 * 9 * 9 * (4 * 4 * 16) * 4 / 2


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


def test_the_chunks_of_a_large_product_add_up_in_one_array():
    x, w = tensor(N=1, C=30_000), tensor(C=30_000, K=2048)
    assert arena_bytes(planned([ops.dot(x, w, "C")], [x, w], batch=2048)) == 2048 * 2048 * 4


@pytest.mark.parametrize("target", TARGETS)
def test_a_large_product_fills_most_registers_and_has_many_pieces(target):
    x, w = tensor(N=1, C=500), tensor(C=500, K=960)
    result = planned([ops.dot(x, w, "C")], [x, w], batch=256, target=target)
    ((kernel, tiling),) = result.tilings.items()
    registers = TARGETS[target].registers
    assert registers * 0.7 <= tiling.tile_rows * len(tiling.offsets) < registers
    assert tiling.width * 4 == TARGETS[target].vector_bytes and result.pieces[kernel] >= 16


def recurrent(units, batch, cell=lambda h: h):
    x, w = tensor(N=1, T=20, C=units), tensor(C=units, K=units)

    def step(h, x):
        h = ops.tanh(ops.dot(cell(h), w, "C").rename(K="C") + x)
        return h, h

    return planned([ops.scan(step, ops.full_like(x.sum("T"), 0), x)[1]], [x, w], batch=batch)


def test_threads_keep_their_examples_through_a_loop_whose_weights_are_packed_before_it():
    result = recurrent(200, batch=32)
    (share,) = [item for item in result.items if isinstance(item, ParallelFor)]
    packer = result.items[result.items.index(share) - 1]
    (step,) = kernels(share.body)
    assert isinstance(packer, Packer) and list(step.packed.values()) == packer.writes
    assert len(step.stores) == 1, "the carry is its own stack of outputs"


def test_the_gradient_of_a_bias_inside_a_loop_does_not_mix_the_examples():
    x, w, b = tensor(N=1, T=20, C=64), tensor(C=64, K=64), tensor(C=64)

    def step(h, x):
        h = ops.tanh(x * (ops.dot(h, w, "C").rename(K="C") + b))
        return h, h

    loss = ops.scan(step, ops.full_like(x.sum("T"), 0), x)[1].sum()
    items = planned(nk.grad(loss, [w, b]), [x, w, b]).items
    assert sum(isinstance(item, ParallelFor) for item in items) == 2


@pytest.mark.parametrize(
    ("units", "batch", "cell"),
    [(200, 4, lambda h: h), (2000, 32, lambda h: h), (200, 32, lambda h: h - h.mean("N"))],
    ids=["few examples", "weights beyond the cache", "examples that mix"],
)
def test_other_loops_are_shared_kernel_by_kernel(units, batch, cell):
    assert not any(isinstance(item, ParallelFor) for item in recurrent(units, batch, cell).items)


def test_the_gradient_of_a_one_by_one_convolution_is_a_plain_product():
    x, w = tensor(N=1, H=9, W=9, C=16), tensor(KH=1, KW=1, C=16, O=32)
    y = ops.dot(ops.windows(x, {"H": 1, "W": 1}), w, "KH KW C")
    last = planned([nk.grad(ops.tanh(y).sum(), x)], [x, w]).items[-1]
    assert not last.control_axes and list(last.axes.values()) == [81 * symbol("N"), 16]


def test_a_transposed_convolution_stores_no_taps():
    x, w = tensor(N=1, H=9, W=9, C=16), tensor(KH=4, KW=4, C=16, O=32)
    y = ops.overlap_add(ops.dot(x, w, "C"), "H W", stride=2)
    assert arena_bytes(planned([y], [x, w])) == 0


def test_margins_that_pooling_ignores_are_computed_in_neither_direction():
    x, w = tensor(N=1, H=13, W=13, C=16), tensor(KH=3, KW=3, C=16, O=32)
    y = ops.relu(ops.dot(ops.windows(x, {"H": 3, "W": 3}), w, "KH KW C"))
    pooled = ops.windows(y, {"H": 2, "W": 2}, stride=2).mean("KH KW")
    result = planned([nk.grad(ops.tanh(pooled).sum(), w)], [x, w])
    loops = [{**k.axes, **(k.reduction.axes if k.reduction else {})} for k in result.items]
    assert [size for axes in loops for size in axes.values() if size in (10, 11)] == [10] * 6


def test_padding_is_a_copy_so_that_the_inner_loop_has_no_guard():
    x, w = tensor(N=1, H=9, W=9, C=16), tensor(KH=3, KW=3, C=16, O=32)
    y = ops.dot(ops.windows(x, {"H": 3, "W": 3}, padding="same"), w, "KH KW C")
    _, product = planned([y], [x, w]).items
    assert all(x.op != "guard" for x in product.expressions)


@pytest.mark.parametrize(
    ("batch", "inputs", "outputs"), [(1, 2000, 1000), (8, 500, 500), (1024, 900, 3), (2**16, 4, 40)]
)
def test_large_products_and_their_gradients_have_at_least_sixteen_pieces(batch, inputs, outputs):
    x, w = tensor(N=1, C=inputs), tensor(C=inputs, K=outputs)
    result = planned(nk.grad(ops.tanh(ops.dot(x, w, "C")).sum(), [x, w]), [x, w], batch=batch)
    large = [kernel for kernel, tiling in result.tilings.items() if tiling.cycles > 100_000]
    assert len(large) >= 3 and all(result.pieces[kernel] >= 16 for kernel in large)


def test_small_programs_stay_on_one_thread():
    x, w = tensor(N=1, C=8), tensor(C=8, K=8)
    assert not planned([ops.dot(x, w, "C")], [x, w]).pieces


def test_a_deep_chain_reuses_its_workspace():
    h = x = tensor(N=1, C=40)
    w = tensor(C=40, K=40)
    for _ in range(30):
        h = ops.relu(ops.dot(h, w, "C")).rename(K="C")
    assert arena_bytes(planned([h], [x, w])) == 2 * 64 * 40 * 4


def test_a_very_long_formula_is_cut_into_kernels_of_bounded_size():
    h = x = tensor(N=1, C=40)
    for step in range(1500):
        h = h * 0.5 + step
    items = planned([h], [x]).items
    assert all(isinstance(item, Kernel) and len(item.expressions) <= 300 for item in items)


@pytest.mark.parametrize("seed", range(20))
def test_buffers_that_live_at_once_do_not_overlap(seed):
    program, _, _, sizes = generated(seed)
    bucket = Bucket(bucket_of(sizes))
    result = plan(program, TARGETS["avx2"], bucket)
    spans = lifetimes(result.items, itertools.count())
    assert set(spans) == {b for k in kernels(result.items) for b in k.writes if b.home == "arena"}
    taken = extents(result.arena, sizes)
    for time, _ in spans.values():
        live = [taken[b] for b, (birth, death) in spans.items() if birth <= time <= death]
        live.sort(key=lambda extent: extent.start)
        assert all(low.stop <= high.start for low, high in itertools.pairwise(live))


def test_each_weight_is_updated_before_the_next_layers_gradient_is_made():
    h = x = tensor(N=1, C=200)
    weights = [tensor(C=200, K=200) for _ in range(8)]
    for w in weights:
        h = ops.relu(ops.dot(h, w, "C")).rename(K="C")
    updates = [w - g for w, g in zip(weights, nk.grad(h.sum(), weights))]
    activation = 64 * 200 * 4
    assert arena_bytes(planned([], [x], weights, updates)) <= 9 * activation


def test_a_multiple_of_a_stored_value_is_not_stored_too():
    x, w = tensor(N=1, C=30), tensor(C=30, K=50)
    z = ops.tanh(ops.dot(x, w, "C"))
    half = 0.5 * z
    result = planned([half.sum("K"), half.max("N"), z.min("K")], [x, w])
    assert len(result.arena) == 1


def test_few_rows_read_a_large_matrix_along_its_own_rows():
    x, w = tensor(N=1, C=3000), tensor(C=3000, K=768)
    kernel, tiling = next(iter(planned([ops.dot(x, w, "C")], [x, w], batch=32).tilings.items()))
    assert kernel.axes[tiling.column] == 768


@pytest.mark.parametrize(("width", "is_unrolled"), [(8, False), (200, True)])
def test_only_kernels_that_run_long_are_unrolled(width, is_unrolled):
    x, w = tensor(N=1, C=width), tensor(C=width, K=2 * width)
    (tiling,) = planned([ops.tanh(ops.dot(x, w, "C"))], [x, w]).tilings.values()
    assert (tiling.unroll > 1, tiling.interleave > 1) == (is_unrolled, is_unrolled)


def test_a_softmax_works_in_the_memory_of_its_scores():
    x, w, v = tensor(N=1, C=30), tensor(C=30, K=200), tensor(K=200, O=3)
    result = planned([ops.dot(ops.softmax(ops.dot(x, w, "C"), "K"), v, "K")], [x, w, v])
    assert arena_bytes(result) < 1.1 * 64 * 200 * 4


@pytest.mark.parametrize(
    ("results", "overwrites"),
    [
        (lambda z, y: [y.sum("K"), y.max("C")], True),
        (lambda z, y: [y.sum("K"), (z * y.max("C")).sum("C")], False),
        (lambda z, y: [(s := y + z.rename(K="C", C="K")).sum("K"), s.max("C")], False),
    ],
    ids=["spent", "read later", "read by other points"],
)
def test_only_a_spent_input_is_overwritten(results, overwrites):
    x, w = tensor(N=1, C=40, J=30), tensor(J=30, K=40)
    z = ops.dot(x, w, "J")
    items = planned(results(z, ops.exp(z - z.max("K"))), [x, w]).items
    assert any(set(kernel.reads) & set(kernel.writes) for kernel in items) == overwrites


def test_the_gradient_of_a_distance_keeps_only_the_distance():
    x, centers = tensor(N=1, C=20), tensor(C=20, K=200)
    distances = root(((x - centers) ** 2).sum("C"))
    loss = ops.logsumexp(distances, "K").sum()
    assert len(planned(nk.grad(loss, [x, centers]), [x, centers]).items[0].stores) == 1


@pytest.mark.parametrize(("batch", "is_streamed"), [(1, True), (8, True), (256, False)])
def test_few_examples_stream_a_large_matrix_in_short_chunks(batch, is_streamed):
    x, w = tensor(N=1, C=900), tensor(C=900, K=1500)
    result = planned([ops.dot(x, w, "C")], [x, w], batch=batch)
    kernel, tiling = next(iter(result.tilings.items()))
    assert ("chunk" in kernel.axes, bool(tiling.streamed)) == (is_streamed, is_streamed)


def test_a_weights_gradient_reads_both_its_operands_from_copies():
    x, g = tensor(N=1, C=100), tensor(N=1, K=300)
    (tiling,) = planned([ops.dot(x, g, "N")], [x, g], batch=256).tilings.values()
    assert len(tiling.panels) == len(tiling.strips) == 1


def test_large_weights_are_fetched_a_tile_before_their_update():
    x, g, w = tensor(N=1, C=300), tensor(N=1, K=500), tensor(C=300, K=500)
    result = planned([], [x, g], [w], [w - ops.dot(x, g, "N")], batch=8)
    ((kernel, tiling),) = result.tilings.items()
    assert [x.buffer for x in tiling.prefetched_early] == kernel.writes
