import numpy as np

import netkiln as nk


def test_clipping_by_tensors_keeps_the_order_of_the_axes_and_passes_nan(rng):
    x, high = rng.standard_normal((2, 3, 3), "float32"), rng.random(3, "float32")
    x[0, 1, 2] = np.nan
    step = nk.compile(x="N T C", high="C")(lambda x, high: nk.ops.clip(x, -high, high))
    np.testing.assert_array_equal(step(x, high), np.clip(x, -high, high))
