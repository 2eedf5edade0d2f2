"""A model inside a compiled step takes the step's frames by name."""

import numpy as np
import pandas as pd
import pytest
from comparisons import assert_close

import netkiln as nk

FRAME = pd.DataFrame({"age": [30.0, 50.0], "pay": [1.0, 2.0]})
SWAPPED = FRAME[["pay", "age"]]


@pytest.mark.parametrize("before", [lambda x: x, lambda x: (x * 2 / 2).astype("float32")])
def test_a_step_hands_on_a_frame_by_name(before):
    model = nk.Sequential(nk.Input(C=2), nk.Standardize.from_data(FRAME))
    step = nk.compile(x="N C")(lambda x: model(before(x)))
    for data in (FRAME, SWAPPED, FRAME.to_numpy(), SWAPPED.assign(other=0.0)):
        assert_close(step(data), np.array([[-1, -1], [1, 1]]), "float32")
    with pytest.raises(nk.UsageError, match="needs 'pay'"):
        step(FRAME.rename(columns={"pay": "rent"}))


def test_a_step_follows_names_that_are_learned_later():
    model = nk.Sequential(nk.Input(C=2), nk.Dense(1), seed=0)
    (step := nk.compile(x="N C")(lambda x: model(x)))(SWAPPED)
    nk.Trainer(model, "mse").fit(FRAME, [0.0, 1.0])
    assert_close(step(SWAPPED), model.predict(FRAME), "float32")
