"""A damaged file may declare any size, so tracing a layer must not spend memory on one."""

import tracemalloc

import pytest

import netkiln as nk
from netkiln.module.store import abstract_init

HUGE = 2**26
STEPS, IDS = {"T": None, "C": HUGE}, {"T": None, "dtype": "int32"}


@pytest.mark.parametrize(
    ("layer", "sizes"),
    [
        (nk.RNN(HUGE), STEPS),
        (nk.Bidirectional(nk.LSTM(HUGE, peephole=True, forget_bias=1), last=True), STEPS),
        (nk.GRU(HUGE), STEPS),
        (nk.SinusoidalPositions(), STEPS),
        (nk.LearnedPositions(HUGE), STEPS),
        (nk.Attention(HUGE // 2, rotary=True), STEPS),
        (nk.TransformerBlock(1, HUGE, causal=True, rotary=True), STEPS),
        (nk.Conv(HUGE, HUGE, groups=HUGE, stride=HUGE, padding="same"), STEPS),
        (nk.ConvTranspose(2, HUGE, stride=HUGE, dilation=2), STEPS),
        (nk.MeanPool(HUGE, padding="same"), STEPS),
        (nk.Compose(nk.Pad(HUGE), nk.Upsample(HUGE), nk.LastStep(), nk.RepeatTime(HUGE)), STEPS),
        (nk.Compose(nk.BatchNorm(), nk.GroupNorm(HUGE), nk.RBF(HUGE), nk.Dropout(0.5)), STEPS),
        (nk.Embedding(HUGE, HUGE), IDS),
        (nk.OneHot(HUGE), IDS),
    ],
    ids=lambda x: type(x).__name__,
)
def test_tracing_takes_no_memory_for_a_size(layer, sizes):
    tracemalloc.start()
    try:
        with abstract_init():
            nk.Sequential(nk.Input(**sizes), layer)
        assert tracemalloc.get_traced_memory()[1] < HUGE / 16
    finally:
        tracemalloc.stop()


def test_the_number_of_outputs_is_limited():
    with pytest.raises(nk.UsageError, match="count of Unstack must be at most 1024"):
        nk.Unstack(HUGE)
