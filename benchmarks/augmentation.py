"""What each augmenting layer adds to a training step of the demo's network on Fashion-MNIST.

Run it as `python -m benchmarks.augmentation`. It gives the best of several rounds, taken in turns.
"""

import time

import netkiln as nk
from examples.datasets import fashion_mnist

BATCH, STEPS, ROUNDS = 64, 40, 6
LAYERS = [nk.RandomFlip(), nk.RandomShift(2), nk.Cutout(8), nk.GaussianNoise(0.05), nk.Mixup()]


def trainer_with(*augmentation: nk.Layer) -> nk.Trainer:
    model = nk.Sequential(
        nk.Input(H=28, W=28, C=1, dtype="uint8"),
        nk.Rescale(1 / 255),
        *augmentation,
        nk.Conv(32, 3, padding="valid", activation="relu"),
        nk.MaxPool(2),
        nk.Conv(64, 3, padding="valid", activation="relu"),
        nk.MaxPool(2),
        nk.Dense(128, activation="relu"),
        nk.Dense(10),
        seed=0,
    )
    return nk.Trainer(model, "cross_entropy", seed=0)


def main() -> None:
    x, y = (part[: BATCH * STEPS] for part in fashion_mnist().train)
    trainers = {"none": trainer_with()}
    trainers |= {repr(layer): trainer_with(layer) for layer in LAYERS}
    trainers["all five"] = trainer_with(*LAYERS)
    seconds: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(ROUNDS + 1):  # the first compiles
        for name, trainer in trainers.items():
            start = time.perf_counter()
            trainer.fit(x, y, batch_size=BATCH, progress=False)
            seconds[name].append((time.perf_counter() - start) / STEPS)
    for name, found in seconds.items():
        print(f"{name:22}{min(found) * 1e3:6.2f} ms{min(found) / min(seconds['none']) - 1:+7.1%}")


if __name__ == "__main__":
    main()
