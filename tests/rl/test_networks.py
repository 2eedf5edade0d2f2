"""Embedders, heads and networks, against PyTorch and worked examples."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from gymnasium import spaces
from numpy.testing import assert_allclose, assert_array_equal

import netkiln as nk
from netkiln import rl
from netkiln.rl.distributions import Categorical, Gaussian
from netkiln.rl.layers import Normalize
from netkiln.rl.normalization import absorb

pytestmark = pytest.mark.usefixtures("uncompiled")
BARE = {"embedders": rl.VectorEmbedder("empty"), "middleware": rl.DenseMiddleware("empty")}


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.parametrize("axes", ["CHW", "HWC", "HW"])
def test_the_image_embedder_matches_pytorch(axes, rng):
    sizes = {axis: {"C": 3, "H": 44, "W": 52}[axis] for axis in axes}
    embedder = rl.ImageEmbedder(bias_init=0.1, name="eye")
    model = nk.Sequential(nk.Input(**sizes, dtype="uint8"), embedder, seed=0)
    x = rng.integers(256, size=(2, *sizes.values()), dtype="uint8")
    y = torch.tensor(np.einsum(f"N{axes}->NCHW", x) if "C" in axes else x[:, None]) / 255
    for name, stride in [("conv", 4), ("conv_1", 2), ("conv_2", 1)]:
        kernel = torch.tensor(model.weights[f"eye.{name}.kernel"]).permute(3, 2, 0, 1)
        y = torch.relu(torch.conv2d(y, kernel, stride=stride) + 0.1)
    y = y if axes == "CHW" else y.permute(0, 2, 3, 1)
    assert_allclose(model.predict(x), y.flatten(1), atol=1e-5)


def test_the_atari_network_has_the_published_size():
    model = rl.network(pixels(4, 84, 84), rl.QHead(6))
    assert sum(x.size for x in model.weights.values()) == 1_687_206
    assert model.inputs[0].type.dtype == "uint8"
    unflattened = rl.ImageEmbedder(flatten=False).output_type(nk.Input(C=4, H=84, W=84))
    assert unflattened.shape == (None, 64, 7, 7)


def test_the_input_is_divided_shifted_and_clipped():
    embedder = rl.InputEmbedder(input_rescaler=255, input_offset=0.5, input_clipping=(-0.25, 0.25))
    model = nk.Sequential(nk.Input(C=3, dtype="uint8"), embedder)
    assert_allclose(model.predict([255, 153, 0]), [0.25, 0.1, -0.25], atol=1e-6)


def test_two_embedders_read_one_input_and_a_subclass_embeds_its_own_way():
    @dataclass(frozen=True)
    class Squares(rl.InputEmbedder):
        def embed(self, scope, x):
            return x * x

    x = nk.Input(C=2)
    own = rl.VectorEmbedder([8, nk.Dense(3, bias=False)], batch_norm=True, dropout=0.5, name="b")
    model = nk.Model(x, [rl.VectorEmbedder(name="a")(x), own(x), Squares(input_rescaler=2)(x)])
    assert model.weights["a.dense.kernel"].shape == (2, 256)
    assert {"b.batch_norm.mean", "b.dense_1.kernel"} <= set(model.weights)
    assert_allclose(model.predict([2, 6])[2], [1, 9])


@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("activation", ["tanh", nk.Tanh(), nk.ops.tanh])
def test_the_activation_follows_each_layer_and_its_batch_norm(activation, batch_norm):
    embedder = rl.VectorEmbedder([1, 1], activation=activation, batch_norm=batch_norm, init=1)
    model = nk.Sequential(nk.Input(C=1), embedder)
    model.weights.update({name: [1] for name in model.weights if name.endswith(".mean")})
    shift = int(batch_norm)
    assert_allclose(model.predict([3]), [np.tanh(np.tanh(3 - shift) - shift)], atol=1e-4)


@pytest.mark.parametrize("batch_norm", [False, True])
def test_each_layer_has_its_own_learned_activation(batch_norm):
    embedder = rl.VectorEmbedder([3, 5], activation=nk.PReLU(), batch_norm=batch_norm)
    model = nk.Sequential(nk.Input(C=2), embedder)
    assert [x.shape for name, x in model.weights.items() if "slope" in name] == [(3,), (5,)]


@pytest.mark.parametrize(("scheme", "least"), [("medium", 36), ("deep", 93)])
def test_an_image_that_is_too_small_is_refused(scheme, least):
    assert rl.ImageEmbedder(scheme, flatten=False).output_type(nk.Input(H=least, W=least))
    with pytest.raises(nk.ShapeError, match=f"at least {least} by {least}.*Enlarge"):
        rl.network(pixels(least - 1, 99, 3), rl.QHead(2), embedders=rl.ImageEmbedder(scheme))


def test_the_declared_layout_decides_where_the_channels_are():
    parts = BARE | {"embedders": rl.InputEmbedder([nk.GlobalMeanPool()])}
    image = np.arange(24).reshape(2, 3, 4)
    for layout, means in [("H W C", [10, 11, 12, 13]), ("C H W", [5.5, 17.5])]:
        model = rl.network(pixels(2, 3, 4), nk.Compose(), layout=layout, **parts)
        assert_allclose(model.predict(image), means)
    for shape in [(2, 3, 4), (8, 8, 8), (7, 7, 20), (4, 40, 40, 3)]:
        with pytest.raises(nk.UsageError, match=r"channel order.*layout="):
            rl.network(pixels(*shape), nk.Compose(), **parts)
    stacked = rl.network(pixels(4, 40, 40, 3), rl.QHead(2), layout="S H W C")
    assert stacked.weights["image_embedder.conv.kernel"].shape == (8, 8, 12, 32)


@pytest.mark.parametrize(
    ("space", "value", "features"),
    [
        (spaces.Discrete(3, start=-1), 0, [0, 1, 0]),
        (spaces.MultiDiscrete([2, 3]), [1, 2], [0, 1, 0, 0, 1]),
        (spaces.MultiDiscrete([[2], [2]], start=[[5], [0]]), [[5], [1]], [1, 0, 0, 1]),
        (spaces.MultiBinary([2, 2]), [[1, 0], [0, 1]], [1, 0, 0, 1]),
        (spaces.Box(0, 1, ()), 0.5, [0.5]),
        (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]), [0, 1], [1, 0, 0, 1, 0]),
        (spaces.Dict(b=spaces.Discrete(2), a=spaces.Box(0, 1)), {"a": [0.5], "b": 1}, [0, 1, 0.5]),
    ],
    ids=str,
)
def test_spaces_become_features(space, value, features):
    assert_array_equal(rl.network(space, nk.Compose(), **BARE).predict(value), features)


def test_parts_are_replaced_by_name_and_heads_share_a_trunk_or_not():
    space = spaces.Dict(a=spaces.Box(0, 1, (3,)), b=spaces.Dict(c=spaces.Discrete(4)))
    heads = {"policy": rl.CategoricalHead(2), "value": rl.ValueHead()}
    embedders = {"a": rl.VectorEmbedder([256, 256], name="own")}
    shared, apart = (
        rl.network(space, heads, embedders=embedders, merge=nk.Add(), shared=x) for x in (1, 0)
    )
    assert shared.weights["dense_middleware.dense.kernel"].shape == (256, 512)
    first, second = (apart.weights[f"{name}.own.dense.kernel"] for name in heads)
    assert not np.array_equal(first, second)
    assert apart.predict({"a": np.ones((5, 3)), "b.c": np.arange(5) % 4})["value"].shape == (5,)
    with pytest.raises(nk.UsageError, match=r"Unknown observation 'c'.*'b\.c'"):
        rl.network(space, heads, embedders={"c": rl.VectorEmbedder()})


def test_the_dueling_head_centres_its_advantages():
    model = nk.Sequential(nk.Input(C=2), rl.DuelingQHead(3, name="q"))
    model.weights.update({"q.value.bias": [2], "q.advantage.bias": [1, 2, 6]})
    assert_allclose(model.predict([0, 0]), [0, 1, 5])


def test_distributions_match_pytorch(rng):
    @nk.compile(x="N C", choice="N C", point="N C")
    def scores(x, choice, point):
        pairs = (Categorical(x, [2, 4]), choice), (Gaussian(x), point)
        return [y for d, action in pairs for y in (d.log_probability(action), d.entropy())]

    x, point = rng.normal(size=(5, 6)), rng.normal(size=(5, 3))
    choice, t = rng.integers([2, 4], size=(5, 2)), torch.tensor(x)
    a, b = (torch.distributions.Categorical(logits=part) for part in t.split([2, 4], 1))
    normal = torch.distributions.Normal(t[:, :3], t[:, 3:].exp())
    expected = [
        a.log_prob(torch.tensor(choice[:, 0])) + b.log_prob(torch.tensor(choice[:, 1])),
        a.entropy() + b.entropy(),
        normal.log_prob(torch.tensor(point)).sum(1),
        normal.entropy().sum(1),
    ]
    assert_allclose(scores(x, choice, point), np.stack(expected), rtol=1e-9)


def test_the_squashed_density_is_exact_where_tanh_saturates(monkeypatch):
    monkeypatch.setattr(nk.ops, "normal", lambda like: nk.ops.constant([[0.5], [10.0]], "N C"))
    _, density = nk.compile()(lambda: Gaussian(nk.ops.constant(0.0).expand(N=2, C=2)).squashed())()
    assert_allclose(density, [-0.803710, -32.305233], rtol=1e-6)


def test_running_statistics_are_those_of_all_rows(rng):
    model, rows = nk.Sequential(nk.Input(C=2), Normalize(3)), rng.normal(50, 2, (99, 2))
    step = nk.compile(x="N C")(lambda x: absorb(model, "normalize", x))
    for part in np.split(rows, [1, 30]):
        step(part)
    assert_allclose(
        model.predict(rows), np.clip((rows - rows.mean(0)) / rows.std(0), -3, 3), atol=1e-4
    )


def test_a_policy_is_served_without_gymnasium(tmp_path):
    agent = rl.SAC("Pendulum-v1", seed=0)
    nk.save(agent.policy, tmp_path / "policy.nk")
    script = """
import sys
sys.modules["gymnasium"] = None
import netkiln as nk
with nk.settings(engine="numpy"):
    print(*nk.load("policy.nk").predict([1, 0, 3]))
try:
    nk.rl.PPO("CartPole-v1")
except nk.UsageError as error:
    print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    action, message = output.splitlines()
    assert float(action) == pytest.approx(agent.act([1, 0, 3])[0], abs=1e-6)
    assert "pip install gymnasium" in message
