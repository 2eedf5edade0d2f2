"""JAX: one jit of the whole step, with donated state and synchronous dispatch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import layers
from benchmarks.libraries import ON_GPU, Call
from benchmarks.workloads import LEARNING_RATE, Problem, pool_before_relu

if not ON_GPU:
    jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_cpu_enable_async_dispatch", False)

Weights = dict[str, jax.Array]
State = tuple[list[Weights], Any]


def version() -> str:
    return jax.__version__


def train(problem: Problem) -> Call:
    network, initial = zip(*pool_before_relu(problem.stages))
    optimizer = optax.adam(LEARNING_RATE)

    def mean_loss(weights: list[Weights], x: jax.Array, labels: jax.Array) -> jax.Array:
        logits = _forward(network, weights, x)
        return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(logits, labels))

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: State, x: jax.Array, labels: jax.Array) -> tuple[State, jax.Array]:
        weights, moments = state
        loss, gradients = jax.value_and_grad(mean_loss)(weights, x, labels)
        deltas, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(weights, deltas), moments), loss

    # Adam starts from zeros. Made by NumPy, they add no compilations to the start-up time.
    zeros = jax.tree.map(
        lambda leaf: np.zeros(leaf.shape, leaf.dtype), jax.eval_shape(optimizer.init, initial)
    )
    state, x, labels = jax.device_put(((initial, zeros), problem.x, problem.labels))
    if ON_GPU:
        x, labels = problem.x, problem.labels

    def step() -> Any:
        nonlocal state
        state, loss = update(state, x, labels)
        return np.asarray(loss) if ON_GPU else loss.block_until_ready()

    return step


def inference(problem: Problem) -> Call:
    network, initial = zip(*pool_before_relu(problem.stages))
    forward = jax.jit(functools.partial(_forward, network, jax.device_put(initial)))
    return lambda: np.asarray(forward(problem.x))


def _forward(network: Sequence[layers.Layer], weights: list[Weights], x: jax.Array) -> jax.Array:
    for layer, own in zip(network, weights):
        x = _apply(layer, own, x)
    return x


def _apply(layer: layers.Layer, weights: Weights, x: jax.Array) -> jax.Array:
    match layer:
        case layers.ReLU():
            return jnp.asarray(jax.nn.relu(x))
        case layers.Rescale(factor):
            return x.astype(jnp.float32) * factor
        case layers.Flatten():
            return x.reshape(len(x), -1)
        case layers.Dense():
            return x @ weights["kernel"] + weights["bias"]
        case layers.Conv(stride=stride):
            layouts = ("NHWC", "HWIO", "NHWC")
            return weights["bias"] + jax.lax.conv_general_dilated(
                x, weights["kernel"], (stride, stride), "VALID", dimension_numbers=layouts
            )
        case layers.MaxPool(window):
            rows, columns, channels = layer.output(x.shape[1:])
            tiles = x[:, : rows * window, : columns * window]
            return tiles.reshape(-1, rows, window, columns, window, channels).max((2, 4))
        case layers.LSTM(units):
            return _lstm(units, weights, x)
        case layers.LastStep():
            return x[:, -1]
        case layers.Euclidean():
            centers = weights["centers"]
            squares = (x * x).sum(-1, keepdims=True) - 2 * (x @ centers) + (centers**2).sum(0)
            return jnp.sqrt(jnp.maximum(squares, 1e-30))
        case layers.Embedding():
            return weights["table"][x]
        case layers.TransformerBlock(heads):
            return _transformer_block(heads, weights, x)
    raise NotImplementedError(layer)


def _lstm(units: int, weights: Weights, x: jax.Array) -> jax.Array:
    Carry = tuple[jax.Array, jax.Array]

    def advance(carry: Carry, projected: jax.Array) -> tuple[Carry, jax.Array]:
        hidden, cell = carry
        i, f, g, o = jnp.split(projected + hidden @ weights["recurrent"], 4, axis=-1)
        cell = jax.nn.sigmoid(f) * cell + jax.nn.sigmoid(i) * jnp.tanh(g)
        hidden = jax.nn.sigmoid(o) * jnp.tanh(cell)
        return (hidden, cell), hidden

    projected = x.swapaxes(0, 1) @ weights["kernel"] + weights["bias"]
    zeros = jnp.zeros((len(x), units))
    _, states = jax.lax.scan(advance, (zeros, zeros), projected)
    return states.swapaxes(0, 1)


def _transformer_block(heads: int, weights: Weights, x: jax.Array) -> jax.Array:
    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ weights[f"{name}.kernel"] + weights[f"{name}.bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        standard = jax.nn.standardize(x, epsilon=layers.NORM_EPSILON)
        return standard * weights[f"{name}.gain"] + weights[f"{name}.bias"]

    projected = dense("qkv", norm("norm1", x)).reshape(*x.shape[:2], 3, heads, -1)
    query, key, value = jnp.unstack(projected, axis=2)
    attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
    x = x + dense("out", attended.reshape(x.shape))
    return x + dense("down", jax.nn.gelu(dense("up", norm("norm2", x)), approximate=False))
