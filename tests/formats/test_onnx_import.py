"""Networks exported from PyTorch, against ONNX Runtime."""

import functools
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from comparisons import assert_close
from torch import nn
from torch_networks import Bert, Formula, ResNet, assert_matches_runtime, export, run_onnx

import netkiln as nk


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def on_numpy():
    with nk.settings(engine="numpy"):
        yield


def floats(rng, *shape):
    return {"x": rng.normal(size=shape).astype("float32")}


def tokens(rng, batch, length):
    mask = np.arange(length) < rng.integers(2, length + 1, (batch, 1))
    return {"ids": rng.integers(0, 20, (batch, length)), "mask": mask.astype("int64")}


def trainable(model):
    return [name for name, x in model.variables.items() if isinstance(x, nk.Weight)]


def assert_fine_tunes(body, x, labels):
    model = nk.Sequential(body, nk.Dense(2), seed=0)
    before = dict(body.weights)
    trainer = nk.Trainer(model, loss="cross_entropy", optimizer=nk.optim.adam(1e-2), seed=0)
    losses = [trainer.step(x, labels) for _ in range(40)]
    assert losses[-1] < losses[0] / 3
    for name in before:
        # Softmax ignores what is added to all keys.
        assert "key" in name or not np.array_equal(before[name], body.weights[name]), name


def test_a_residual_network_matches_and_fine_tunes(path, rng):
    network = ResNet(width=8, depths=(1, 1), classes=5)
    network(torch.randn(8, 3, 16, 16))  # moves the running statistics
    export(network, path, floats(rng, 2, 3, 16, 16), do_constant_folding=False)
    model, x = nk.load(path), floats(rng, 6, 3, 16, 16)
    assert_matches_runtime(model, path, x)
    assert model.weights["conv1.Conv.kernel"].shape == (7, 7, 3, 8)
    assert model.weights["fc.Gemm.kernel"].shape == (16, 5)
    assert isinstance(model.layers["bn1.BatchNormalization"], nk.BatchNorm)
    count = sum(model.weights[name].size for name in trainable(model))
    assert count == sum(weight.numel() for weight in network.parameters())
    assert_fine_tunes(model.cut("Flatten"), x, np.arange(6) % 2)


def test_an_encoder_matches_and_fine_tunes(path, rng):
    network = Bert(vocabulary=20, width=16, heads=2, depth=1, longest=12)
    export(network, path, tokens(rng, 2, 5), variable=(0, 1), outputs=("states", "pooled"))
    model, x = nk.load(path), tokens(rng, 6, 8)
    assert_matches_runtime(model, path, x)
    with nk.settings(engine="numpy"):
        assert_matches_runtime(model, path, tokens(rng, 1, 12))
        with pytest.raises(nk.ShapeError, match="reaches to 13, but its axis has 12"):
            model.predict(tokens(rng, 1, 13))
        with pytest.raises(nk.DataError, match=r"words\.Gather: .* but is 2\d"):
            model.predict({**x, "ids": x["ids"] % 10 + 20})
    assert_fine_tunes(model.cut("Tanh"), x, np.arange(6) % 2)


def last_states(layer, x):
    y, states = layer(x)
    return y[:, -1], states[0] if isinstance(states, tuple) else states


def attend(linear, x):
    heads = linear(x).unflatten(-1, (2, 2)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=True).mean(1)


def shuffled(x):
    n, c, h, w = x.shape
    return x.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, -1, h, w)


def with_token(table, x):
    return torch.cat([table.weight[None].expand(x.shape[0], -1, -1), x], 1)[:, ::2].mean(1)


def with_positions(linear, table, x):
    return linear(x) + table.weight[None, : x.shape[1]]


SERIES, IMAGE = [(3, 5, 4), (2, 7, 4)], [(3, 4, 8, 6), (2, 4, 11, 9)]
VARIABLE = {3: (0, 1), 4: (0, 2, 3)}
NETWORKS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(4, 3), nn.PReLU(), nn.Linear(3, 1)), SERIES),
    "lstm": (lambda: Formula(last_states, nn.LSTM(4, 3, 2, True, True, 0, True)), SERIES),
    "gru": (lambda: Formula(last_states, nn.GRU(4, 3, batch_first=True)), SERIES),
    "rnn": (lambda: Formula(last_states, nn.RNN(4, 3, 1, "relu", batch_first=True)), SERIES),
    "causal": (lambda: Formula(attend, nn.Linear(4, 4)), SERIES),
    "token": (lambda: Formula(with_token, nn.Embedding(1, 4)), SERIES),
    "positions": (lambda: Formula(with_positions, nn.Linear(4, 4), nn.Embedding(9, 4)), SERIES),
    "top_k": (lambda: Formula(lambda x: x.topk(2)[0] * x.sort(1)[0][..., :2]), SERIES),
    "mean": (lambda: Formula(lambda x: x.cumsum(1).flip(1) / x.shape[1]), SERIES),
    "squeeze": (lambda: Formula(lambda f, x: f(x).squeeze(-1), nn.Linear(4, 1)), SERIES),
    "rolled": (lambda: Formula(lambda x: x.roll(1, 1).repeat(1, 2, 1).chunk(2, -1)[1]), SERIES),
    "shuffle": (lambda: Formula(shuffled), IMAGE),
    "mobile": (
        lambda: nn.Sequential(
            nn.Conv2d(4, 8, 3, 2, 1, groups=4), nn.ReLU6(), nn.GroupNorm(2, 8), nn.Hardswish()
        ),
        IMAGE,
    ),
    "decoder": (
        lambda: nn.Sequential(
            nn.ReflectionPad2d(1),
            nn.ConvTranspose2d(4, 8, 3, 2, 1, 1, groups=2),
            nn.InstanceNorm2d(8, affine=True),
            nn.PixelShuffle(2),
            nn.AvgPool2d(3, 2, 1, ceil_mode=True),
            nn.Upsample(scale_factor=2),
        ),
        IMAGE,
    ),
    "skip": (
        lambda: Formula(
            lambda x: x + F.interpolate(F.max_pool2d(x, 2), x.shape[2:], mode="bilinear")
        ),
        IMAGE,
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.usefixtures("on_numpy")
def test_networks_match_at_other_sizes_with_their_gradients(name, path, rng):
    make, (first, second) = NETWORKS[name]
    network, x = make(), floats(rng, *second)
    outputs = ("y", "state") if name in ("lstm", "gru", "rnn") else ("y",)
    export(network, path, floats(rng, *first), VARIABLE[len(first)], outputs)
    model = nk.load(path)
    assert len(model.inputs[0].type.axes) == len(first)
    assert_matches_runtime(model, path, x)

    nk.save(model, path.with_suffix(".nk"))
    for twin in nk.load(path.with_suffix(".nk")), pickle.loads(pickle.dumps(model)):
        assert_matches_runtime(twin, path, x)

    @nk.compile(x=" ".join(model.inputs[0].type.axes))
    def gradients(x):
        y = model(x)["y"] if len(outputs) > 1 else model(x)
        return nk.grad(nk.ops.sin(y).sum(), [x, *model.variables.values()])

    given = torch.tensor(x["x"], requires_grad=True)
    y = network(given)
    (y[0] if len(outputs) > 1 else y).sin().sum().backward()
    of_input, *of_weights = gradients(x["x"])
    assert_close(of_input, given.grad, "float32")
    # The weights have other names and layouts, which their joint norm does not see.
    expected = sum(weight.grad.square().sum().item() for weight in network.parameters())
    assert sum((g**2).sum() for g in of_weights) == pytest.approx(expected, rel=1e-3)


@pytest.mark.usefixtures("on_numpy")
@pytest.mark.parametrize("make", [lambda: ResNet(4, (1, 1), 3), lambda: NETWORKS["shuffle"][0]()])
def test_a_batch_that_is_fixed_at_one_takes_any_size(make, path, rng):
    network = make()
    x = floats(rng, 3, 3 if isinstance(network, ResNet) else 4, 8, 8)["x"]
    model = nk.load(export(network, path, {"x": x[:1]}, variable=()))
    assert_close(model.predict(x), network(torch.from_numpy(x)).detach(), "float32")


@pytest.mark.usefixtures("on_numpy")
def test_pytorchs_own_encoder_and_lstm_with_a_fixed_batch(path, rng):
    parts = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.LSTM(4, 3, batch_first=True)
    network, x = Formula(lambda a, b, x: b(a(x))[0][:, -1], *parts), floats(rng, 3, 5, 4)["x"]
    model = nk.load(export(network, path, {"x": x[:1]}, variable=()))
    assert_close(model.predict(x), network(torch.from_numpy(x)).detach(), "float32")
    assert_fine_tunes(model, x, np.arange(3) % 2)


def packed(is_sorted, layer, x, lengths):
    first = x[:, :1, :3].transpose(0, 1).repeat(layer.num_layers * (1 + layer.bidirectional), 1, 1)
    steps = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=is_sorted)
    y, last = layer(steps, (first, -first) if isinstance(layer, nn.LSTM) else first)
    last = torch.cat(last) if isinstance(layer, nn.LSTM) else last
    return nn.utils.rnn.pad_packed_sequence(y, True)[0], last.transpose(0, 1)


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.usefixtures("on_numpy")
def test_packed_sequences_end_at_their_lengths(kind, is_sorted, path, rng):
    layer = kind(4, 3, 2, batch_first=True, bidirectional=is_sorted or kind is nn.LSTM)
    network = Formula(functools.partial(packed, is_sorted), layer)
    example = {**floats(rng, 2, 5, 4), "lengths": np.array([5, 2])}
    variable = () if kind is nn.GRU else (0,)
    model = nk.load(export(network, path, example, variable, outputs=("y", "last")))
    x, lengths = floats(rng, 4, 5, 4)["x"], np.array([5, 3, 3, 1] if is_sorted else [3, 1, 5, 3])
    y, last = network(torch.from_numpy(x), torch.from_numpy(lengths))
    x[np.arange(5) >= lengths[:, None]] = np.nan
    found = model.predict({"x": x, "lengths": lengths})
    assert_close(found["y"], y.detach(), "float32")
    assert_close(found["last"], last.detach(), "float32")

    @nk.compile(x="N T C", lengths="N")
    def gradients(x, lengths):
        outputs = model(x, lengths)
        return nk.grad(outputs["y"].sum() + outputs["last"].sum(), list(model.variables.values()))

    (y.sum() + last.sum()).backward()
    expected = sum(weight.grad.square().sum().item() for weight in network.parameters())
    assert sum((g**2).sum() for g in gradients(x, lengths)) == pytest.approx(expected, rel=1e-3)
    with pytest.raises(nk.DataError, match=r"sequence_lens must be in 0\.\.5, but is 6"):
        model.predict({"x": x, "lengths": lengths + 1})


@pytest.mark.usefixtures("on_numpy")
def test_the_lengths_that_unpacking_returns_can_be_used(path, rng):
    def masked_mean(layer, x, lengths):
        steps = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        y, counts = nn.utils.rnn.pad_packed_sequence(layer(steps)[0], True)
        return y.sum(1) / counts[:, None]

    network = Formula(masked_mean, nn.GRU(4, 3, batch_first=True))
    export(network, path, {**floats(rng, 2, 5, 4), "lengths": np.array([2, 5])})
    x = {**floats(rng, 4, 5, 4), "lengths": np.array([3, 1, 5, 3])}
    assert_matches_runtime(nk.load(path), path, x)


def test_a_sorting_that_shows_in_the_result_is_not_dropped(path, rng):
    def sorted_by_hand(layer, x, lengths):
        lengths, order = lengths.sort(descending=True)
        return packed(True, layer, x[order], lengths)

    example = {**floats(rng, 2, 5, 4), "lengths": np.array([2, 5])}
    network = Formula(sorted_by_hand, nn.GRU(4, 3, batch_first=True))
    model = nk.load(export(network, path, example, outputs=("y", "last")))
    x = {**floats(rng, 4, 5, 4), "lengths": np.array([3, 1, 5, 4])}
    assert_matches_runtime(model, path, x)


@pytest.mark.usefixtures("on_numpy")
def test_a_time_major_model_is_never_cut_along_time(path, rng):
    network = Formula(lambda layer, x: layer(x)[0], nn.GRU(4, 3))
    export(network, path, floats(rng, 5, 2, 4), variable=(0, 1))
    x = floats(rng, 300, 2, 4)
    assert_matches_runtime(nk.load(path), path, x)
    named = nk.load(path, inputs={"x": "T N C"})
    assert named.inputs[0].type.axes == ("N", "T", "C")
    found = named.predict(x["x"].swapaxes(0, 1))
    assert_close(found, run_onnx(path, x)[0].swapaxes(0, 1), "float32")


@pytest.mark.usefixtures("on_numpy")
def test_named_axes_reach_the_layers_that_follow(path, rng):
    x = floats(rng, 2, 5, 6, 3)
    network = Formula(lambda f, x: f(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1), nn.Conv2d(3, 4, 2))
    model = nk.load(export(network, path, x), inputs={"x": "N H W C"})
    assert model.outputs.type.sizes == {"N": None, "H": 4, "W": 5, "C": 4}
    pooled = nk.Sequential(model, nk.GlobalMeanPool()).predict(x)
    assert_close(pooled, run_onnx(path, x)[0].mean((1, 2)), "float32")
    for inputs, message in [
        ({"image": "N H W C"}, "Unknown input 'image'"),
        ({"x": "N C"}, "Name each axis"),
        (["N H W C"] * 2, "describes 2 inputs, but the model has 'x'"),
        ("N H=4 W C", r"has the shape .*, which the axes \(N, H=4, W, C\) do not fit"),
        ("N=2 H W C", "any sizes but that of N"),
    ]:
        with pytest.raises(nk.UsageError, match=message):
            nk.load(path, inputs=inputs)


@pytest.mark.usefixtures("on_numpy")
def test_a_classifier_is_cut_at_its_logits(path, rng):
    network, x = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1)), floats(rng, 5, 4)
    model = nk.load(export(network, path, x))
    logits = model.cut("logits")
    assert_close(logits.predict(x), network[0](torch.from_numpy(x["x"])).detach(), "float32")
    nk.Trainer(logits, loss="cross_entropy", optimizer=nk.optim.sgd(1)).step(x, [0] * 5)
    assert model.predict(x)[:, 0].mean() > run_onnx(path, x)[0][:, 0].mean()


@pytest.mark.usefixtures("on_numpy")
def test_a_weight_that_two_nodes_read_stays_one(path, rng):
    network = Formula(lambda table, ids: table(ids) @ table.weight.T, nn.Embedding(7, 3))
    ids = {"ids": rng.integers(0, 7, (2, 4))}
    model = nk.load(export(network, path, ids, do_constant_folding=False))
    assert [x.shape for x in model.weights.values()] == [(7, 3)]
    assert_matches_runtime(model, path, ids)


@pytest.mark.usefixtures("on_numpy")
def test_sequences_of_several_lengths_are_refused(path, rng):
    export(NETWORKS["mean"][0](), path, floats(rng, 2, 5, 4), variable=(0, 1))
    model, x = nk.load(path), floats(rng, 2, 3, 4)
    assert_close(model.predict(x["x"].tolist()), run_onnx(path, x)[0], "float32")
    with pytest.raises(nk.DataError, match="knows no masks"):
        model.predict([np.ones((2, 4)), np.ones((3, 4))])


@pytest.mark.usefixtures("on_numpy")
def test_netkilns_own_recurrent_export_comes_back_and_trains(path, rng):
    layers = nk.Bidirectional(nk.LSTM(3)), nk.GRU(4), nk.LastStep()
    original, x = nk.Sequential(nk.Input(T=None, C=2), *layers, seed=0), rng.normal(size=(4, 5, 2))
    nk.save(original, path)
    nk.save(nk.load(path), path.with_suffix(".nk"))
    model = nk.load(path.with_suffix(".nk"))
    assert_close(model.predict(x), original.predict(x), "float32")
    assert sum(w.size for w in model.weights.values()) == sum(
        w.size for w in original.weights.values()
    )
    trainers = [nk.Trainer(m, loss="mse", optimizer=nk.optim.sgd(0.5)) for m in (model, original)]
    losses = [[trainer.step(x, np.ones((4, 4))) for _ in range(3)] for trainer in trainers]
    assert_close(*losses, "float32")


def test_statistics_that_are_spelled_out_as_arithmetic_stay_constant(path, rng):
    original = nk.Sequential(nk.Input(C=3), nk.Dense(4), nk.BatchNorm(), seed=0)
    original.weights["batch_norm.variance"] = np.full(4, 4.0)
    nk.save(original, path)
    model, x = nk.load(path), rng.random((5, 3), "float32")
    assert_close(model.predict(x), original.predict(x))
    trained = nk.Trainer(model, "mse").gradients(x, np.zeros((5, 4)))
    assert sorted(g.size for g in trained.values()) == [4, 4, 4, 12]


@pytest.mark.usefixtures("on_numpy")
def test_an_added_table_trains_unless_it_is_a_mask_or_sines(path, rng):
    angles = torch.arange(5.0)[:, None] / torch.tensor([1, 100])
    tables = {
        "learned": torch.randn(1, 5, 4),
        "sines": torch.cat([angles.sin(), angles.cos()], 1),
        "mask": torch.full((5, 4), -torch.inf).triu(1),
    }
    network = Formula(
        lambda f, x: (f(x) + network.learned + network.sines + network.mask).exp(), nn.Linear(4, 4)
    )
    for name, table in tables.items():
        network.register_buffer(name, table)
    model = nk.load(export(network, path, x := floats(rng, 2, 5, 4)))
    assert_matches_runtime(model, path, x)
    (name,) = (name for name in trainable(model) if name.endswith("table"))
    np.testing.assert_array_equal(model.weights[name], tables["learned"])


def test_a_model_goes_on_to_other_files(path, rng):
    x = tokens(rng, 3, 6)
    export(Bert(20, 8, 2, 1, 12), path, tokens(rng, 2, 5), (0, 1), ("states", "pooled"))
    model, again, kept = nk.load(path), path.with_name("again.onnx"), path.with_suffix(".nk")
    nk.save(model, again)
    for actual, expected in zip(run_onnx(again, x), run_onnx(path, x), strict=True):
        assert_close(actual, expected, "float32")
    nk.save(model, kept)
    script = f"""
import sys; sys.modules["onnx"] = sys.modules["google"] = None
import netkiln as nk
with nk.settings(engine="numpy"):
    print(nk.load({str(kept)!r}).predict({ {k: v.tolist() for k, v in x.items()} })["pooled"][0, 0])
nk.load({str(path)!r})
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout, done.stderr
    assert float(done.stdout) == pytest.approx(run_onnx(path, x)[1][0, 0], abs=1e-5)
    assert "pip install onnx" in done.stderr
