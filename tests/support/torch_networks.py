"""Networks in plain torch.nn, and their way into ONNX files."""

import math
import warnings

import numpy as np
import onnxruntime
import torch
from torch import nn


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + self.downsample(x)).relu()


class ResNet(nn.Module):
    """ResNet-18 by default."""

    def __init__(self, width=64, depths=(2, 2, 2, 2), classes=1000):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        self.maxpool, self.avgpool = nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1)
        self.stages = len(depths)
        for stage, depth in enumerate(depths):
            growth = 2 if stage else 1
            blocks = [Residual(width, width * growth, growth)]
            width *= growth
            blocks += [Residual(width, width, 1) for _ in range(depth - 1)]
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))
        self.fc = nn.Linear(width, classes)

    def forward(self, x):
        x = self.maxpool(self.bn1(self.conv1(x)).relu())
        for stage in range(self.stages):
            x = getattr(self, f"layer{stage + 1}")(x)
        return self.fc(self.avgpool(x).flatten(1))


class EncoderBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x, penalty):
        batch, length, width = x.shape
        q, k, v = (
            linear(x).view(batch, length, self.heads, -1).transpose(1, 2)
            for linear in (self.query, self.key, self.value)
        )
        scores = q @ k.transpose(2, 3) / math.sqrt(self.query.in_features / self.heads) + penalty
        mixed = (scores.softmax(-1) @ v).transpose(1, 2).reshape(batch, length, width)
        x = self.norm1(x + self.out(mixed))
        return self.norm2(x + self.mlp(x))


class Bert(nn.Module):
    def __init__(self, vocabulary=1000, width=128, heads=4, depth=4, longest=64):
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(longest, width)
        self.norm, self.pooler = nn.LayerNorm(width), nn.Linear(width, width)
        self.blocks = nn.ModuleList(EncoderBlock(width, heads) for _ in range(depth))
        self.register_buffer("positions", torch.arange(longest)[None])

    def forward(self, ids, mask):
        x = self.norm(self.words(ids) + self.places(self.positions[:, : ids.shape[1]]))
        penalty = (1 - mask[:, None, None, :].float()) * torch.finfo(torch.float32).min
        for block in self.blocks:
            x = block(x, penalty)
        return x, self.pooler(x[:, 0]).tanh()


class Formula(nn.Module):
    """A function of some modules and the inputs."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs):
        return self.function(*self.parts, *inputs)


def export(module, path, inputs, variable=(0,), outputs=("y",), opset=17, **options):
    """`variable` lists the axes of the inputs that may vary, or gives their names."""
    names = variable if isinstance(variable, dict) else {at: f"axis{at}" for at in variable}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            tuple(map(torch.from_numpy, inputs.values())),
            path,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=dict.fromkeys(inputs, names),
            opset_version=opset,
            dynamo=False,
            **options,
        )
    return path


def run_onnx(path, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options).run(None, inputs)


def assert_matches_runtime(model, path, inputs):
    found = model.predict(inputs)
    found = list(found.values()) if isinstance(found, dict) else [found]
    for actual, expected in zip(found, run_onnx(path, inputs), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4, strict=True)
