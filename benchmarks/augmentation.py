"""What each augmenting layer adds to a training step of the demo's network on Fashion-MNIST.

Run it as `python -m benchmarks.augmentation`. It gives the best of several rounds, taken in turns.
"""

import time

import netkiln as nk
from examples.classify_images import lenet
from examples.datasets import fashion_mnist

BATCH, STEPS, ROUNDS = 64, 40, 6
LAYERS = [nk.RandomFlip(), nk.RandomShift(2), nk.Cutout(8), nk.GaussianNoise(0.05), nk.Mixup()]


def main() -> None:
    data = fashion_mnist()
    x, y = (part[: BATCH * STEPS] for part in data.train)

    def trainer_with(*augmentation: nk.Layer) -> nk.Trainer:
        return nk.Trainer(lenet(data, 0, *augmentation), "cross_entropy", seed=0)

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
