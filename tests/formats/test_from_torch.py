"""`from_torch`, the mask of an imported encoder, and weights in PyTorch's form, against PyTorch."""

import copy

import numpy as np
import onnx
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch_networks import Bert, Formula, ResNet, export, run_onnx

import netkiln as nk


@pytest.fixture(autouse=True)
def seeded_on_numpy():
    torch.manual_seed(0)
    with nk.settings(engine="numpy"):
        yield


def assert_near(actual, expected):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5)


def resnet():
    module = ResNet(width=4, depths=(1, 1), classes=3)
    module(torch.randn(8, 3, 16, 16))  # moves the running statistics
    return module


def assert_trains_alike(module, x, model=None):
    """After two steps in each library, their weights and statistics are equal."""
    model = model or nk.from_torch(module, x[:1])
    y = torch.randn_like(module.eval()(x))
    trainer = nk.Trainer(model, "mse", nk.optim.sgd(0.1))
    optimizer = torch.optim.SGD(module.train().parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        (loss := F.mse_loss(module(x), y)).backward()
        optimizer.step()
        assert_near(trainer.step(x.numpy(), y.numpy()), loss)
    (expected := model.copy()).load_weights(module.state_dict(), strict=True)
    for name, weight in model.weights.items():
        assert_near(weight, expected.weights[name])


def test_a_residual_network_keeps_its_names_and_trains_as_in_pytorch(tmp_path):
    module, x = resnet(), torch.randn(5, 3, 16, 16)
    module.bn1.eval()
    before, draws = copy.deepcopy(module), torch.get_rng_state()
    model = nk.from_torch(module, x[:1])
    assert torch.equal(draws, torch.get_rng_state())
    for a, b in zip(module.modules(), before.modules()):
        assert a.training == b.training and not a._forward_hooks
    assert all(x.equal(before.state_dict()[k]) for k, x in module.state_dict().items())

    assert {name for name, _ in module.named_modules() if name} <= set(model.layers)
    assert isinstance(model.layers["layer2.0.downsample.1"], nk.BatchNorm)
    assert model.weights["layer1.0.conv1.kernel"].shape == (3, 3, 4, 4)
    module.eval()
    front = module.layer1(module.maxpool(module.bn1(module.conv1(x)).relu()))
    assert_near(model.cut("layer1").predict(x.numpy()), front)
    nk.save(model, tmp_path / "model.nk")
    assert_near(nk.load(tmp_path / "model.nk").predict(x.numpy()), module(x))
    model.freeze("layer1")
    module.layer1.requires_grad_(False).eval().train = lambda mode: None
    assert_trains_alike(module, x, model)


def tied():
    table, head = nn.Embedding(6, 4, padding_idx=0), nn.Linear(4, 6, bias=False)
    head.weight = table.weight
    return nn.Sequential(table, nn.LayerNorm(4), nn.Linear(4, 4), head)


def teacher(a, b, x):
    with torch.no_grad():
        y = a(x)
    return y * b(x) + b(x).detach() ** 2


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.linear = nn.Parameter(torch.randn(4)), nn.Linear(4, 2)
        self.register_buffer("shift", torch.randn(4))
        self.linear.bias.requires_grad_(False)

    def forward(self, x):
        return self.linear((x - self.shift) * self.gain)


ROWS, SERIES = (5, 4), (5, 6, 4)
MODULES = {
    "tied": (tied, None),
    "shared norm": (
        lambda: Formula(
            lambda f, norm, x: norm(f(x)) * norm(f(-x)), nn.Linear(4, 3), nn.BatchNorm1d(3)
        ),
        ROWS,
    ),
    "norm over steps": (
        lambda: Formula(
            lambda f, norm, x: norm(f(x)), nn.Linear(4, 3), nn.BatchNorm1d(6, affine=False)
        ),
        SERIES,
    ),
    "no gradient": (lambda: Formula(teacher, nn.Linear(4, 2), nn.Linear(4, 2)), ROWS),
    "buffer": (Shifted, ROWS),
    "len": (
        lambda: Formula(
            lambda f, norm, x: norm(f(x.view(len(x), -1))), nn.Linear(24, 3), nn.BatchNorm1d(3)
        ),
        SERIES,
    ),
    "lstm": (lambda: Formula(lambda f, x: f(x)[0], nn.LSTM(4, 3, 2, batch_first=True)), SERIES),
    "transformer": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True), SERIES),
    "decoder": (
        lambda: nn.Sequential(nn.ConvTranspose1d(6, 6, 3, 2), nn.GroupNorm(2, 6), nn.ReLU(True)),
        SERIES,
    ),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_trains_as_in_pytorch(name):
    build, shape = MODULES[name]
    assert_trains_alike(build(), torch.randn(shape) if shape else torch.randint(6, (5, 3)))


class Dropping(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.25, self.training)


@pytest.mark.parametrize(
    ("module", "by_channel"),
    [(nn.Dropout(0.25), False), (Dropping(), False), (nn.Dropout2d(0.25), True)],
)
def test_dropout_drops_only_in_training(module, by_channel):
    x = np.ones((40, 20, 2, 2), "float32")
    model = nk.from_torch(module.eval(), x)
    assert_near(model.predict(x), x)
    y = nk.compile(x="N C H W", seed=0)(lambda x: model(x, training=True))(x)
    assert_near(np.unique(y), [0, 4 / 3])
    assert abs((y == 0).mean() - 0.25) < 0.05
    assert (y.min((2, 3)) == y.max((2, 3))).all() == by_channel


def test_attention_and_recurrent_layers_keep_their_dropout():
    attention = nn.MultiheadAttention(4, 2, 0.2, batch_first=True)
    gru = nn.GRU(4, 4, 3, dropout=0.4, batch_first=True)
    module = Formula(lambda f, g, x: g(f(x, x, x, need_weights=False)[0])[0], attention, gru)
    model = nk.from_torch(module, torch.randn(SERIES))
    layers = model.layers.values()
    assert model.inputs[0].type.shape == (None, None, 4)
    assert [x.rate for x in layers if isinstance(x, nk.Dropout)] == [0.2, 0.4, 0.4]


def test_stochastic_depth_drops_whole_examples():
    class Skipping(nn.Module):
        def forward(self, x):
            return x * x.new_empty((x.shape[0], 1)).bernoulli_(0.8) / 0.8 if self.training else x

    model, x = nk.from_torch(Skipping(), torch.ones(ROWS)), np.ones((500, 4), "float32")
    y = nk.compile(x="N C", seed=0)(lambda x: model(x, training=True))(x)
    assert_near(np.unique(y, axis=0), [[0] * 4, [1.25] * 4])
    assert_near(model.predict(x), x)
    assert abs((y == 0).mean() - 0.2) < 0.05


def test_a_packed_batch_gives_its_last_states():
    def last(gru, x, lengths):
        return gru(nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))[1][0]

    module = Formula(last, nn.GRU(4, 3, batch_first=True))
    model = nk.from_torch(module, (torch.randn(1, 6, 4), torch.tensor([5])))
    x, lengths = torch.randn(4, 9, 4), torch.tensor([2, 9, 1, 5])
    assert_near(model.predict([x.numpy(), lengths.numpy()]), module(x, lengths))


def test_what_training_leaves_out_is_told():
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x + torch.randn_like(x) if self.training else x)

    module, x = nn.Sequential(Noisy(4, 2), nn.Dropout(0.5)), torch.randn(ROWS)
    with pytest.warns(UserWarning, match="only in training"):
        model = nk.from_torch(module, x)
    assert model.layers["1"] == nk.Dropout(0.5, name="1")
    assert_near(model.predict(x.numpy()), module.eval()(x))


def test_sizes_vary_where_they_can_or_are_told_to():
    module = nn.Sequential(nn.Conv1d(4, 2, 3))
    assert nk.from_torch(module, np.ones((1, 4, 5))).inputs[0].type.sizes["T"] is None
    module, x = nn.Sequential(nn.Conv2d(1, 2, 3)).double(), torch.randn(2, 1, 7, 4).double()
    model = nk.from_torch(module, torch.ones(1, 1, 5, 4), inputs="N C H W=4")
    np.testing.assert_allclose(model.predict(x.numpy()), module(x).detach(), rtol=1e-12)
    module, x = Formula(lambda f, x: f(x)[0], nn.GRU(4, 3)), torch.randn(7, 2, 4)
    model = nk.from_torch(module, torch.randn(SERIES), inputs="T N C")
    assert_near(model.predict(x.transpose(0, 1).numpy()), module(x).transpose(0, 1))
    # A loop in Python is unrolled, so the length must stay the example's.
    module = Formula(lambda x: sum(x[:, t] * t for t in range(x.shape[1])))
    assert nk.from_torch(module, torch.randn(SERIES)).inputs[0].type.shape == (None, 6, 4)


@pytest.mark.parametrize(
    ("module", "example", "message"),
    [
        (Formula(lambda x: x if x.sum() > 0 else -x), torch.ones(ROWS), r"x\.sum\(\) > 0"),
        (Formula(lambda x: x / x.max().item()), torch.ones(ROWS), "value of its data"),
        (Formula(lambda x: F.dropout(x, 0.5, True)), torch.ones(ROWS), "random numbers"),
        (Formula(torch.atan), torch.ones(ROWS), "Atan.*not supported"),
        (nn.Linear(3, 2), torch.ones(ROWS), "fails on the example"),
        (nn.GRU(4, 2), torch.ones(SERIES), 'inputs="T N C"'),
        (nn.Linear(3, 2), "x", "The example is a batch"),
        (torch.ones(ROWS), nn.Linear(4, 2), "got a Tensor first"),
    ],
)
def test_what_cannot_be_converted_is_refused(module, example, message):
    with pytest.raises(nk.Error, match=message):
        nk.from_torch(module, example)


class Encoder(Bert):
    def __init__(self):
        super().__init__(vocabulary=20, width=8, heads=2, depth=1, longest=12)
        self.after = nn.Sequential(nn.BatchNorm1d(8), nn.Conv1d(8, 8, 1))

    def forward(self, input_ids, attention_mask):
        states, _ = super().forward(input_ids, attention_mask)
        return self.after(states.transpose(1, 2)).transpose(1, 2)


@pytest.mark.parametrize("way", ["from_torch", "onnx"])
def test_an_attention_mask_is_a_mask_for_added_layers(way, tmp_path):
    module = Encoder().eval()
    ids, lengths = torch.randint(20, (3, 7)), [7, 2, 4]
    mask = (torch.arange(7) < torch.tensor(lengths)[:, None]).long()
    x = {"input_ids": ids.numpy(), "attention_mask": mask.numpy()}
    if way == "onnx":
        path = export(module, tmp_path / "model.onnx", x, (0, 1), do_constant_folding=False)
        file = onnx.load(path)
        file.graph.input[1].type.tensor_type.shape.dim[1].dim_param = "other"
        onnx.save(file, path)
    encoder = nk.load(path) if way == "onnx" else nk.from_torch(module, x)
    states = module(ids, mask)
    assert_near(encoder.predict(x), states)  # at the padding too
    nk.save(nk.Sequential(encoder, nk.GlobalMeanPool()), tmp_path / "pooled.nk")
    pooled = nk.load(tmp_path / "pooled.nk")
    alone = torch.cat(
        [module(a[None, :n], m[None, :n]).mean(1) for a, m, n in zip(ids, mask, lengths)]
    )
    lists = {name: [row[:n].tolist() for row, n in zip(rows, lengths)] for name, rows in x.items()}
    assert_near(pooled.predict(x), alone)
    assert_near(pooled.predict(lists), alone)
    assert [len(row) for row in encoder.predict(lists)] == lengths
    with pytest.raises(nk.DataError, match="padding in one input"):
        pooled.predict({"input_ids": lists["input_ids"], "attention_mask": np.ones((3, 7), int)})
    if way == "from_torch":
        front = nk.Sequential(encoder.cut("norm"), nk.GlobalMeanPool())
        assert_near(front.predict(x), front.predict(lists))
        nk.save(pooled, tmp_path / "pooled.onnx")
        assert_near(run_onnx(tmp_path / "pooled.onnx", x)[0], alone)
    else:
        plain = nk.Sequential(nk.load(path, mask=False), nk.GlobalMeanPool())
        assert_near(plain.predict(x), states.mean(1))
    trainer, y = nk.Trainer(encoder, "mse"), np.where(mask[..., None], 0, np.nan) + np.zeros(8)
    assert_near(trainer.evaluate(x, y)["loss"], (states[mask > 0] ** 2).mean())


def by_hand(*, classes=4, channels_first=True):
    return nk.Sequential(
        nk.Input(C=3, H=4, W=4) if channels_first else nk.Input(H=4, W=4, C=3),
        nk.Conv(3, 3, padding=1, name="0"),
        nk.BatchNorm(name="1"),
        nk.ConvTranspose(3, 3, padding="valid", name="2"),
        nk.Dense(4, name="4"),
        nk.Dense(classes, name="5"),
    )


@pytest.fixture
def saved(tmp_path):
    """A module whose kernels fit when they are transposed the wrong way, and its file."""
    convolutions = nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ConvTranspose2d(3, 3, 3)
    module = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(108, 4), nn.Linear(4, 4))
    module(torch.randn(8, 3, 4, 4))
    safetensors.torch.save_file(module.bfloat16().state_dict(), tmp_path / "model.safetensors")
    return module.float().eval(), tmp_path / "model.safetensors"


def test_a_safetensors_file_of_pytorch_is_transposed_by_name(saved):
    (module, path), x = saved, torch.randn(2, 3, 4, 4)
    converted = nk.from_torch(module, x)
    converted.reset(0)
    for model in (by_hand(), converted):
        assert model.load_weights(str(path)).skipped == {}
        assert_near(model.predict(x.numpy()), module(x))
    safetensors.numpy.save_file(dict(converted.weights), path)
    converted.reset(1)
    converted.load_weights(path)
    assert_near(converted.predict(x.numpy()), module(x))


def test_a_converted_model_with_tied_weights_is_quantized_and_saved(tmp_path):
    module, ids = tied(), torch.randint(6, (5, 3))
    nk.save(nk.from_torch(module, ids).quantized(), tmp_path / "small.nk")
    small = nk.load(tmp_path / "small.nk")
    assert small.weights["0.weight"].dtype == "int8"
    with nk.settings(engine="native"):
        np.testing.assert_allclose(small.predict(ids.numpy()), module(ids).detach(), atol=0.1)


def test_a_file_that_does_not_fit_loads_nothing(saved):
    (module, path), model = saved, by_hand(classes=2)
    before = dict(model.weights)
    for source in (path, module.state_dict()):
        with pytest.raises(nk.ShapeError, match=r"5\.kernel: .*C_out=2.* here.*strict=False"):
            model.load_weights(source)
    with pytest.raises(nk.UsageError, match=r"'4' gets features that were flattened with C after"):
        by_hand(channels_first=False).load_weights(path)
    with pytest.raises(nk.FileError, match="Cannot read"):
        model.load_weights(path.with_name("other.safetensors"))
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(nk.FormatError, match="cut short"):
        model.load_weights(path)
    assert all(np.array_equal(x, before[name]) for name, x in model.weights.items())
    odd = module.state_dict() | {"4.weight": torch.ones(4, 9)}
    skipped = model.load_weights(odd, strict=False).skipped
    assert sorted(skipped) == ["4.bias", "4.kernel", "5.bias", "5.kernel"]


def test_a_flattening_is_followed_along_its_own_branch():
    image, other = nk.Input(H=2, W=2, C=2), nk.Input(C=2)
    joined = nk.Concat()(nk.Flatten()(image), nk.Dense(2, name="side")(other))
    model = nk.Model([image, other], nk.Dense(3, name="fc")(joined))
    assert model.load_weights(nn.ModuleDict({"side": nn.Linear(2, 2)}).state_dict(), strict=False)
    with pytest.raises(nk.UsageError, match="'fc' gets features that were flattened"):
        model.load_weights(nn.ModuleDict({"fc": nn.Linear(10, 3)}).state_dict(), strict=False)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_recurrent_layers_carry_their_state_from_chunk_to_chunk(kind):
    module, x = kind(2, 3, num_layers=2, batch_first=True), torch.randn(2, 6, 2)
    whole, model = module(x)[0].detach().numpy(), nk.from_torch(module, x)
    model, x = nk.Model(model.inputs, model.outputs[0]), x.numpy()
    model.load_weights(module.state_dict())
    stream = nk.Stream(model)
    assert_near(np.concatenate([stream.feed(x[:, :2]), stream.feed(x[:, 2:])], 1), whole)
    assert nk.Trainer(model, "mse", nk.optim.sgd(0)).fit(x, whole, truncate=4)["loss"][0] < 1e-10
    with pytest.raises(nk.UsageError, match="runs backwards"):
        nk.Stream(nk.from_torch(kind(2, 3, batch_first=True, bidirectional=True), x))


@pytest.mark.parametrize(("marks", "mean"), [([1.0, 0.0], 2), ([0.0, -9.0], -2)])
def test_floats_are_a_mask_unless_they_are_for_adding(marks, mean):
    class Adding(nn.Module):
        def forward(self, x, attention_mask):
            return x + attention_mask[..., None]

    x = {"x": np.array([[[1.0], [4.0]]]), "attention_mask": np.array([marks])}
    assert nk.Sequential(nk.from_torch(Adding(), x), nk.GlobalMeanPool()).predict(x) == mean
