"""Tokens a second of greedy decoding on a small transformer, beside PyTorch with a KV cache.

Run it as `python -m benchmarks.generation`. All run the same weights, and must give the likeliest
tokens. PyTorch writes a preallocated cache in place, and takes queries, keys and values in one
product. It runs eagerly on the filled part of the cache, and compiled on all of it.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import netkiln as nk
from benchmarks import BenchmarkError
from benchmarks.workloads import Array

TOKENS, WIDTH, HEADS, BLOCKS = 256, 128, 4, 4
PROMPT, STEPS = 32, 224
LENGTH = PROMPT + STEPS
PAUSE = 0.25

Decoder = Callable[[Array], Array]


def transformer() -> nk.Model:
    return nk.Sequential(
        nk.Input(T=None, dtype="int64"),
        nk.Embedding(TOKENS, WIDTH),
        nk.LearnedPositions(LENGTH),
        *(nk.TransformerBlock(HEADS, causal=True, name=f"block{i}") for i in range(BLOCKS)),
        nk.LayerNorm(),
        nk.Dense(TOKENS),
        seed=0,
    )


def in_one_loop(model: nk.Model) -> Decoder:
    return lambda prompts: np.array(model.generate(prompts, STEPS))


def with_a_stream(model: nk.Model) -> Decoder:
    stream = nk.Stream(model, max_length=LENGTH)

    def decode(prompts: Array) -> Array:
        stream.reset()
        tokens = [stream.feed(prompts)[:, -1].argmax(-1)]
        for _ in range(STEPS - 1):
            tokens.append(stream.step(tokens[-1]).argmax(-1))
        return np.stack(tokens, 1)

    return decode


class Torch:
    """The same network as functions of the same weights."""

    def __init__(self, model: nk.Model, compiles: bool) -> None:
        w = {name: torch.tensor(x) for name, x in model.weights.items()}
        for stem in (f"block{i}.attention" for i in range(BLOCKS)):
            w[f"{stem}.key.bias"] = torch.zeros(WIDTH)
            for part in ("kernel", "bias"):
                three = [w.pop(f"{stem}.{name}.{part}") for name in ("query", "key", "value")]
                w[f"{stem}.all.{part}"] = torch.cat(three, -1)
        self.w = {k: x.T.contiguous() if k.endswith("kernel") else x for k, x in w.items()}
        fast = torch.compile(self.chunk, dynamic=False, options={"cpp_wrapper": True})
        self.compiled = fast if compiles else None

    def dense(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.w[f"{name}.kernel"], self.w[f"{name}.bias"])

    def norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return F.layer_norm(x, (WIDTH,), self.w[f"{name}.scale"], self.w[f"{name}.bias"])

    def chunk(self, ids: torch.Tensor, at: torch.Tensor, caches: Any, filled: int | None) -> Any:
        """The token after these, which stand at the positions `at`."""
        x = self.w["embedding.table"][ids] + self.w["learned_positions.table"][at]
        mask = None if filled else torch.arange(LENGTH) <= at[:, None]
        for i, (keys, values) in enumerate(caches):
            three = self.dense(f"block{i}.attention.all", self.norm(f"block{i}.attention_norm", x))
            q, k, v = three.view(*ids.shape, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
            keys[:, :, at], values[:, :, at] = k, v
            past = keys[:, :, :filled], values[:, :, :filled]
            y = F.scaled_dot_product_attention(q, *past, mask, is_causal=len(at) > 1)
            x = x + self.dense(f"block{i}.attention.output", y.transpose(1, 2).flatten(2))
            y = F.gelu(self.dense(f"block{i}.up", self.norm(f"block{i}.mlp_norm", x)))
            x = x + self.dense(f"block{i}.down", y)
        return self.dense("dense", self.norm("layer_norm", x[:, -1:])).argmax(-1)

    def __call__(self, prompts: Array) -> Array:
        shape = len(prompts), HEADS, LENGTH, WIDTH // HEADS
        caches = [(torch.zeros(shape), torch.zeros(shape)) for _ in range(BLOCKS)]
        with torch.inference_mode(not self.compiled), torch.no_grad():
            tokens = [self.chunk(torch.tensor(prompts), torch.arange(PROMPT), caches, PROMPT)]
            for t in range(PROMPT, LENGTH - 1):
                step, filled = (self.compiled, None) if self.compiled else (self.chunk, t + 1)
                tokens.append(step(tokens[-1], torch.tensor([t]), caches, filled))
        return torch.cat(tokens, 1).numpy()


DECODERS: dict[str, Callable[[nk.Model], Decoder]] = {
    "generate": in_one_loop,
    "Stream": with_a_stream,
    "PyTorch": functools.partial(Torch, compiles=False),
    "torch.compile": functools.partial(Torch, compiles=True),
}


def seconds_of(decode: Decoder, prompts: Array, threads: int) -> tuple[float, Array]:
    torch.set_num_threads(threads)
    time.sleep(PAUSE)  # for the last library's threads to stop spinning
    with nk.settings(threads=threads):
        start = time.perf_counter()
        tokens = decode(prompts)
        return time.perf_counter() - start, tokens


def shortfall(model: nk.Model, prompts: Array, tokens: Array) -> float:
    """How far a token's logit lies below the best at most. Rounding may decide a tie either way."""
    logits = model.predict(np.concatenate([prompts, tokens], 1))[:, PROMPT - 1 : -1]
    return float((logits.max(-1) - np.take_along_axis(logits, tokens[..., None], -1)[..., 0]).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, torch.get_num_threads()])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=DECODERS, default=list(DECODERS))
    options, model = parser.parse_args(), transformer()
    decoders = {name: DECODERS[name](model) for name in options.only}
    for rows, threads in itertools.product(options.rows, options.threads):
        prompts = np.random.default_rng(0).integers(TOKENS, size=(rows, PROMPT))
        first = {name: seconds_of(x, prompts, threads) for name, x in decoders.items()}
        for name, (_, tokens) in first.items():
            if shortfall(model, prompts, tokens) > 1e-4:
                raise BenchmarkError(f"{name} does not give the likeliest tokens.")
        rounds = [
            [seconds_of(x, prompts, threads)[0] for x in decoders.values()]
            for _ in range(options.rounds)
        ]
        for name, times in zip(decoders, zip(*rounds)):
            rate, start = rows * STEPS / statistics.median(times), first[name][0]
            case = f"rows={rows:<3} threads={threads:<3}{name:14}"
            print(f"{case}{rate:9,.0f} tokens/s  first call {start:5.1f} s")


if __name__ == "__main__":
    main()
