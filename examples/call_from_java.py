"""Train a classifier of digits, export it as an object file, and call that from Java.

It needs a JDK and a C compiler, on Linux or macOS. The Java and its glue are in examples/java.
"""

from __future__ import annotations

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import netkiln as nk
from examples.options import length_and_seed

SOURCES = Path(__file__).parent / "java"
NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def main(arguments: list[str] | None = None) -> None:
    epochs, seed = length_and_seed(__doc__, arguments, "epochs", 30)
    if not all(map(shutil.which, ["javac", "cc"])):
        sys.exit("This example needs javac and cc on the PATH.")
    x, y = load_digits(return_X_y=True)
    is_test = np.arange(len(x)) % 5 == 0
    layers = nk.Rescale(1 / 16), nk.Dense(64, activation="relu"), nk.Dense(10)
    model = nk.Sequential(nk.Input(C=64), *layers, seed=seed)
    trainer = nk.Trainer(model, "cross_entropy", nk.optim.adam(3e-3), seed=seed)
    trainer.fit(x[~is_test], y[~is_test], epochs=epochs, progress=False)
    model.classes = NAMES

    with tempfile.TemporaryDirectory() as folder:
        nk.save(model, Path(folder, "digits.o"))
        build(folder)
        rows = "\n".join(" ".join(map(str, row)) for row in x[is_test])
        found = run(
            folder, "java", "-Djava.library.path=.", "-cp", ".", "Digits", given=rows
        ).split()
    same = np.equal(found, np.take(NAMES, model.predict(x[is_test]).argmax(1))).sum()
    right = np.equal(found, np.take(NAMES, y[is_test])).mean()
    print(f"Java agrees with Python on {same} of {len(found)} images, and is right on {right:.1%}.")


def build(folder: str) -> None:
    """Link digits.o and the glue into a shared library, and compile the class."""
    settings = run(folder, "java", "-XshowSettings:properties", "-version")
    headers = Path(re.findall(r"java\.home = (.*)", settings)[0], "include")
    library = "libdigits.dylib" if sys.platform == "darwin" else "libdigits.so"
    includes = "-I.", f"-I{headers}", f"-I{headers / sys.platform}"
    inputs = str(SOURCES / "digits_jni.c"), "digits.o", "-lm"
    run(folder, "cc", "-O2", "-shared", "-fPIC", *includes, *inputs, "-o", library)
    run(folder, "javac", "-d", ".", str(SOURCES / "Digits.java"))


def run(folder: str, *command: str, given: str = "") -> str:
    done = subprocess.run(command, cwd=folder, input=given, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout or done.stderr


if __name__ == "__main__":
    main()
