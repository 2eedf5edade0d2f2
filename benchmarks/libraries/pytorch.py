"""Eager PyTorch: fused Adam, channels-last images, pooling before ReLU, no denormals."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import layers
from benchmarks.libraries import ON_GPU, Call
from benchmarks.workloads import LEARNING_RATE, Array, Problem, Stage, Weights, pool_before_relu

Function = Callable[[Tensor], Tensor]
Prepare = Callable[[Function], Function]

DEVICE = "cuda" if ON_GPU else "cpu"
HAS_BFLOAT16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
"""Without it, PyTorch's LSTM fails under autocast."""
if ON_GPU:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True


def version() -> str:
    return f"{torch.__version__} ({torch.backends.cpu.get_cpu_capability()})"


def use_threads(count: int) -> None:
    # First, so that the pool's threads inherit the floating-point mode.
    torch.set_flush_denormal(True)
    torch.set_num_threads(count)


def train(problem: Problem, prepare: Prepare = lambda function: function) -> Call:
    model = _model(problem).to(DEVICE)
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(trainable, LEARNING_RATE, fused=True)
    batch, labels = torch.tensor(problem.x), torch.tensor(problem.labels).flatten()
    if problem.valid is not None:  # causal layers need no mask, and the loss skips this label
        labels[~torch.tensor(problem.valid).flatten()] = -100
    on_host = [x.pin_memory() for x in (batch, labels) if ON_GPU]
    batch, labels = batch.to(DEVICE), labels.to(DEVICE)
    forward = prepare(lambda x: functional.cross_entropy(model(x).flatten(0, -2), labels))

    def step() -> Tensor:
        for source, target in zip(on_host, (batch, labels)):
            target.copy_(source, non_blocking=True)
        optimizer.zero_grad()
        loss = forward(batch)
        torch.autograd.backward(loss)
        optimizer.step()
        return loss.detach().cpu() if ON_GPU else loss.detach()  # the copy queues behind the update

    return step


def bfloat16(problem: Problem, prepare: Prepare = lambda function: function) -> Call:
    return train(problem, lambda forward: torch.autocast(DEVICE, torch.bfloat16)(prepare(forward)))


def inference(problem: Problem, prepare: Prepare = lambda function: function) -> Call:
    forward = prepare(_model(problem).eval())

    def predict() -> Array:
        with torch.inference_mode():
            return forward(torch.from_numpy(problem.x)).numpy()

    return predict


def _model(problem: Problem) -> nn.Module:
    modules = [_module(stage) for stage in pool_before_relu(problem.stages)]
    if "H" in problem.axes:
        # Channels come first by name only: the memory stays channels-last.
        modules.insert(0, _Apply(lambda x: x.permute(0, 3, 1, 2)))
    return nn.Sequential(*modules)


def _module(stage: Stage) -> nn.Module:
    weights = stage.weights
    match stage.layer:
        case layers.ReLU():
            return nn.ReLU()
        case layers.Rescale(factor):
            return _Apply(lambda x: x * float(factor))
        case layers.Flatten():
            return _Apply(lambda x: x.permute(0, 2, 3, 1).flatten(1))
        case layers.Dense():
            return _linear(weights["kernel"], weights["bias"])
        case layers.Conv(filters, window, stride, padding):
            groups = filters if isinstance(stage.layer, layers.DepthwiseConv) else 1
            channels = groups * weights["kernel"].shape[2]
            conv = nn.Conv2d(channels, filters, window, stride, padding, groups=groups)
            kernel = torch.tensor(weights["kernel"]).permute(3, 2, 0, 1)
            conv.weight = nn.Parameter(kernel.clone(memory_format=torch.channels_last))
            conv.bias = _parameter(weights["bias"])
            return conv
        case layers.BatchNorm():
            norm = nn.BatchNorm2d(len(weights["gain"]), layers.NORM_EPSILON)
            norm.weight, norm.bias = _parameter(weights["gain"]), _parameter(weights["bias"])
            return norm
        case layers.GlobalMeanPool():
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        case layers.MaxPool(window):
            return nn.MaxPool2d(window)
        case layers.LSTM(units):
            return _LSTM(units, weights)
        case layers.LastStep():
            return _Apply(lambda x: x[:, -1])
        case layers.Euclidean():
            return _Euclidean(weights)
        case layers.Embedding(kinds, units):
            return nn.Embedding(kinds, units, _weight=torch.tensor(weights["table"]))
        case layers.TransformerBlock(heads):
            return _TransformerBlock(heads, weights)
    raise NotImplementedError(stage.layer)


def _parameter(values: Array) -> nn.Parameter:
    return nn.Parameter(torch.from_numpy(values).clone(memory_format=torch.contiguous_format))


def _linear(kernel: Array, bias: Array) -> nn.Linear:
    linear = nn.Linear(kernel.shape[0], kernel.shape[1])
    linear.weight, linear.bias = _parameter(kernel.T), _parameter(bias)
    return linear


def _layer_norm(gain: Array, bias: Array) -> nn.LayerNorm:
    norm = nn.LayerNorm(len(gain), layers.NORM_EPSILON)
    norm.weight, norm.bias = _parameter(gain), _parameter(bias)
    return norm


class _Apply(nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class _LSTM(nn.Module):
    def __init__(self, units: int, weights: Weights) -> None:
        super().__init__()
        self.lstm = nn.LSTM(len(weights["kernel"]), units, batch_first=True)
        self.lstm.weight_ih_l0 = _parameter(weights["kernel"].T)
        self.lstm.weight_hh_l0 = _parameter(weights["recurrent"].T)
        self.lstm.bias_ih_l0 = _parameter(weights["bias"])
        # Training PyTorch's second bias too would move their sum twice as fast as the others' one.
        self.lstm.bias_hh_l0 = nn.Parameter(torch.zeros(4 * units), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu") and not HAS_BFLOAT16:
            with torch.autocast("cpu", enabled=False):
                return self.forward(x.float())
        states: Tensor = self.lstm(x)[0]
        return states


class _Euclidean(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.centers = _parameter(weights["centers"].T)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cdist(x, self.centers, compute_mode="use_mm_for_euclid_dist")


class _TransformerBlock(nn.Module):
    def __init__(self, heads: int, weights: Weights) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = (
            _layer_norm(weights[f"{name}.gain"], weights[f"{name}.bias"])
            for name in ("norm1", "norm2")
        )
        self.qkv, self.out, self.up, self.down = (
            _linear(weights[f"{name}.kernel"], weights[f"{name}.bias"])
            for name in ("qkv", "out", "up", "down")
        )

    def forward(self, x: Tensor) -> Tensor:
        projected = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = projected.permute(2, 0, 3, 1, 4).unbind()
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        result: Tensor = x + self.down(functional.gelu(self.up(self.norm2(x))))
        return result
