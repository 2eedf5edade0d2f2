"""Train a character-level transformer on the language reference that ships with Python."""

from __future__ import annotations

import math
import re
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

import netkiln as nk
from examples.options import length_and_seed

CONTEXT, WIDTH, BATCH = 48, 64, 16
WINDOW = 24
"""No character looks further back than in training, however long the text becomes."""
CHARACTERS = 128
PROMPT = "The value of "

Codes = NDArray[np.int32]


def encode(text: str) -> Codes:
    return np.frombuffer(text.encode("ascii", "ignore"), np.uint8).astype(np.int32)


def reference_text() -> str:
    """Each paragraph once: topics overlap, and the test text must not be in the training text."""
    paragraphs = (x for topic in topics.values() for x in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(re.sub(r"\s+", " ", x).strip() for x in paragraphs))


def windows(codes: Codes, starts: NDArray[np.int64]) -> tuple[Codes, Codes]:
    """Pieces of the text, and the character that follows each of theirs."""
    pieces = codes[starts[:, None] + np.arange(CONTEXT + 1)]
    return pieces[:, :-1], pieces[:, 1:]


def transformer(seed: int) -> nk.Model:
    return nk.Sequential(
        nk.Input(T=None, dtype="int32"),
        nk.Embedding(CHARACTERS, WIDTH),
        nk.TransformerBlock(4, causal=True, rotary=True, window=WINDOW),
        nk.TransformerBlock(4, causal=True, rotary=True, window=WINDOW),
        nk.LayerNorm(),
        nk.Dense(CHARACTERS),
        seed=seed,
    )


def decode(codes: NDArray[np.int64]) -> str:
    return "".join(map(chr, codes))


def write(model: nk.Model, seed: int) -> None:
    """Each call is one compiled loop, in which a character attends to a cache of those before."""
    prompt = encode(PROMPT)
    likeliest = model.generate(prompt, 80, end=ord("."), beams=4)
    print(f"By a beam search: {PROMPT}{decode(likeliest)}")
    print(PROMPT + decode(model.generate(prompt, 300, temperature=0.7, top_p=0.95, seed=seed)))


def train(steps: int, seed: int) -> None:
    codes = encode(reference_text())
    test, training = np.split(codes, [len(codes) // 20])
    starts = np.random.default_rng(seed).integers(len(training) - CONTEXT, size=steps * BATCH)

    model = transformer(seed)
    print(model.summary())
    trainer = nk.Trainer(model, loss="cross_entropy", optimizer=nk.optim.adam(3e-3), seed=seed)
    trainer.fit(*windows(training, starts), epochs=1, batch_size=BATCH)

    scores = trainer.evaluate(*windows(test, np.arange(0, len(test) - CONTEXT, CONTEXT)))
    shares = (np.bincount(training, minlength=CHARACTERS) + 1) / (len(training) + CHARACTERS)
    print(f"Test loss: {scores['loss'] / math.log(2):.2f} bits a character")
    print(f"By the frequency of characters alone: {-np.log2(shares[test]).mean():.2f} bits")
    write(model, seed)


def main(arguments: list[str] | None = None) -> None:
    steps, seed = length_and_seed(__doc__, arguments, "steps", default=3000)
    train(steps, seed)


if __name__ == "__main__":
    main()
