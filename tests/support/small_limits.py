"""The planner's limits, scaled down so that small programs take the paths of large ones."""

from dataclasses import replace

from netkiln.engines.native import runner, target, tuning

LIMITS = {
    "LINES_A_MODULE": 200,
    "MAX_SELECTED_PATCH": 9,
    "MIN_GATHERED_TERMS": 0,
    "GATHERED_BYTES": 0,
    "MIN_GATHERED_CHUNK": 6,
    "WINOGRAD_EXTRAS": (0, 0, 0),
    "WINOGRAD_BYTES": 20_000,
    "ITEMS_A_DRIVER": 7,
    "MAX_TERMS": 200,
    "TERMS_A_PAIR": 0,
    "PAIRS_A_POINT": 0,
    "WORTH_EXPANDING": 0,
    "MAX_SCATTERED_TERMS": 8,
    "CHUNK_TERMS": 90,
    "OUTER_PRODUCT_TERMS": 70,
    "MIN_CHUNK_TERMS": 6,
    "MANY_OUTPUTS": 300,
    "STREAMED_BYTES": 200,
    "FIRST_CACHE_BYTES": 512,
    "FAR_BYTES": 64,
    "NEGLIGIBLE_BYTES": 0,
    "MAX_BLOCK": 96,
    "MAX_ELEMENTWISE_BLOCK": 48,
    "MIN_GROUP_ROWS": 8,
    "LARGE_CYCLES": 1000,
    "WORTH_UNROLLING": 0,
    "PARALLEL_PROGRAM": 0,
    "PARALLEL_KERNEL": 100,
    "PARALLEL_LOOP_STEP": 100,
    "PIECE_CYCLES": 30,
    "WORTH_KEEPING": 1,
    "WORTH_SKIPPING": 0,
    "SKIPPED_ROW_BYTES": 0,
    "PAIRS_BYTES": 0,
    "LARGE_PAIRS_BYTES": 0,
    "PAIRS_GROWTH": 1,
    "PAIRS_ROWS": 8,
    "BLOCK_ROWS": 40,
    "LEAST_CHAINED_ROWS": 16,
    "LEAST_BLOCK_EXAMPLES": 3,
    "CHAIN_CYCLES": 50,
    "FORK_CYCLES": 40,
    "FORK_MARGIN": 2,
}


def shrink_limits(monkeypatch):
    for name, value in LIMITS.items():
        monkeypatch.setattr(tuning, name, value)
    # Another target also keeps this code apart in the cache.
    monkeypatch.setattr(
        runner, "resolve", lambda name: replace(target.resolve(name), panel_bytes=16_384)
    )
