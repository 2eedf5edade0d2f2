"""What a new user does first. `.ci/wheel` runs it where only the core's dependencies exist."""

import importlib.resources
import shutil

import numpy as np

import netkiln as nk

assert "site-packages" in nk.__file__
assert importlib.resources.files(nk).joinpath("py.typed").is_file()
assert not any(map(shutil.which, ["cc", "gcc", "clang", "as", "ld"]))

x = np.random.default_rng(0).standard_normal((2000, 6, 6, 1))
y = (x[:, :3].sum((1, 2, 3)) > 0).astype(int)
model = nk.Sequential(
    nk.Input(H=6, W=6, C=1), nk.Conv(16, 3, activation="tanh"), nk.Dense(2), seed=0
)
trainer = nk.Trainer(model, "cross_entropy", nk.optim.adam(1e-2), metrics=["accuracy"], seed=0)
history = trainer.fit(x, y, epochs=4, batch_size=100, validation=0.2, progress=True)
assert history["val_accuracy"][-1] > 0.9, history

trainer.save("run.nk")
assert nk.Trainer.load("run.nk").step(x[:100], y[:100]) == trainer.step(x[:100], y[:100])
nk.save(model, "model.nk")
with nk.settings(engine="numpy"):
    expected = nk.load("model.nk").predict(x[:100])
np.testing.assert_allclose(model.predict(x[:100]), expected, atol=1e-4)
nk.save(nk.Sequential(nk.Input(C=2), nk.ReLU()), "weightless.nk")
assert nk.load("weightless.nk").predict([-1, 2]).tolist() == [0, 2]

NEEDS_A_PACKAGE = {
    "graphviz": model.draw,
    "onnx": lambda: nk.save(model, "model.onnx"),
    "gymnasium": lambda: nk.rl.PPO("CartPole-v1"),
}
for package, use in NEEDS_A_PACKAGE.items():
    try:
        use()
    except nk.Error as error:
        assert f"pip install {package}" in str(error), error
    else:
        raise AssertionError(f"The package {package} should be missing.")
