"""Models that are exported with their recurrent states, in ONNX Runtime against `nk.Stream`."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import pytest
from comparisons import assert_close, randomize

import netkiln as nk
from netkiln.cli import main


@pytest.fixture(autouse=True)
def in_a_folder_and_on_numpy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with nk.settings(engine="numpy"):
        yield


class Served:
    """What a program that knows only the file does."""

    def __init__(self, model, rows, **options):
        nk.save(model, "model.onnx", states=True, **options)
        onnx.checker.check_model("model.onnx", full_check=True)
        self.session, self.states = onnxruntime.InferenceSession("model.onnx"), {}
        for x in onnx.load("model.onnx").graph.input:
            if x.name.startswith("state_"):
                shape = [size.dim_value or rows for size in x.type.tensor_type.shape.dim]
                dtype = onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type)
                self.states[x.name] = np.zeros(shape, dtype)

    def __call__(self, **inputs):
        names = [x.name for x in self.session.get_outputs()]
        outputs = dict(zip(names, self.session.run(None, inputs | self.states)))
        self.states = {name: outputs.pop(f"next_{name}") for name in self.states}
        return outputs


@dataclass(frozen=True)
class Primed(nk.Recurrent):
    """It has a learned start, and counts its steps."""

    def initial(self, scope):
        return {"h": scope.weight("start", C=self.units), "count": 0}

    def step(self, scope, state, x):
        h = nk.ops.tanh(x + state["h"] + 0.1 * state["count"].astype(x.dtype))
        return {"h": h, "count": state["count"] + 1}, h


SHARED = nk.GRU(3)
STACKS = {
    "lstm": ([nk.LSTM(4), nk.Dense(2)], 2),
    "shared": ([SHARED, nk.LayerNorm(), SHARED, nk.Recompute(nk.RNN(2)), nk.Dropout(0.5)], 3),
    "last": ([nk.GRU(2), nk.LastStep()], 1),
    "primed": ([nk.LSTM(3), Primed(3)], 5),
    "cached": (
        [nk.Conv(4, 2, dilation=2, padding="causal"), nk.Attention(2, causal=True, window=3)],
        5,
    ),
    "transformer": ([nk.LearnedPositions(9), nk.TransformerBlock(1, causal=True)], 4),
    "forgetful": ([nk.Dense(2)], 0),
}


def built(kind, rng):
    return randomize(nk.Sequential(nk.Input(T=None, C=3, name="x"), *STACKS[kind][0]), rng)


@pytest.mark.parametrize("kind", STACKS)
def test_steps_and_chunks_follow_a_stream_and_zeros_start_a_row_again(kind, rng):
    model = built(kind, rng)
    served, stream = Served(model, 2), nk.Stream(model)
    assert list(served.states) == [f"state_{i}" for i in range(STACKS[kind][1])]
    for turn, length in enumerate([1, 1, 4, 1, 2]):
        if turn == 3:
            stream.reset([False, True])
            for state in served.states.values():
                state[1] = 0
        x = rng.normal(size=(2, length, 3)).astype("float32")
        assert_close(served(x=x)["output"], stream.feed(x), "float32")


@pytest.mark.parametrize("kind", ["lstm", "primed", "cached"])
def test_a_masked_row_keeps_its_state(kind, rng):
    model = built(kind, rng)
    served, stream = Served(model, 3, masks=True), nk.Stream(model)
    for lengths in [(2, 0, 1), (0, 2, 1), (2, 2, 2)]:
        x, valid = rng.normal(size=(3, 2, 3)).astype("float32"), np.arange(2) < np.c_[list(lengths)]
        outputs = served(x=x, x_mask=valid)
        assert_close(outputs["output"], stream.feed(nk.Masked(x, valid)), "float32")
        assert (outputs["output_mask"] == valid).all()


def test_each_of_several_inputs_carries_its_state(rng):
    a, b = nk.Input(T=None, C=1, name="a"), nk.Input(C=2, T=None, name="b")
    model = nk.Model([a, b], {"u": nk.RNN(2)(a), "v": nk.GRU(3)(b)}, seed=0, dtype="float64")
    served, stream = Served(model, 2), nk.Stream(model)
    for _ in range(3):
        x = {"a": rng.normal(size=(2, 2, 1)), "b": rng.normal(size=(2, 2, 2))}
        found, expected = served(**x), stream.feed(x)
        assert_close(found["u"], expected["u"])
        assert_close(found["v"], expected["v"])


def test_a_recurrent_policy_acts_as_its_agent_does(rng):
    agent = nk.rl.PPO("Pendulum-v1", middleware=nk.rl.LSTMMiddleware([8], units=8), seed=0)
    for _ in range(2):
        served = Served(agent.policy, 1)
        name = served.session.get_inputs()[0].name
        assert len(served.states) == 2  # the critic's are left out
        agent.reset()
        for seen in rng.normal(size=(6, 3)).astype("float32"):
            (actions,) = served(**{name: seen[None, None]}).values()
            assert_close(actions[0, 0], agent.act(seen), "float32")


def test_convert_has_the_option(rng):
    nk.save(built("lstm", rng), "a.nk")
    assert main(["convert", "a.nk", "a.onnx", "--states"]) == 0
    graph = onnx.load("a.onnx").graph
    assert [x.name for x in graph.input] == ["x", "state_0", "state_1"]
    assert [x.name for x in graph.output] == ["output", "next_state_0", "next_state_1"]


@pytest.mark.parametrize(
    ("layer", "length", "path", "message"),
    [
        (nk.Attention(1, name="culprit"), None, "a.onnx", "culprit"),
        (nk.GRU(2, reverse=True), None, "a.onnx", "backwards"),
        (nk.GRU(2), 4, "a.onnx", "T=None"),
        (nk.GRU(2), None, "a.nk", "for ONNX"),
    ],
)
def test_what_cannot_be_streamed_is_refused(layer, length, path, message, tmp_path):
    with pytest.raises(nk.UsageError, match=message):
        nk.save(nk.Sequential(nk.Input(T=length, C=2), layer), path, states=True)
    assert not (tmp_path / path).exists()
