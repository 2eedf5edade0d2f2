"""What was once saved must open for good.

`tags.json` and the files in `kept` are promises: add to them, and never change what they hold.
"""

import json
from dataclasses import MISSING
from pathlib import Path

import numpy as np
import pytest
from comparisons import assert_close
from saved_models import TANGLED_INPUT

import netkiln as nk
from netkiln.checkpoint import container
from netkiln.serialization import tags
from netkiln.serialization.codec import saved_fields

HERE = Path(__file__).parent
PINNED = json.loads((HERE / "tags.json").read_text())
OUTPUTS = json.loads((HERE / "kept" / "outputs-0.1.json").read_text())
"""What release 0.1.0 gave when it opened its own files, and after it had gone on from them."""


def test_tags_and_fields_are_the_pinned_ones():
    """A field that has a default ends in "?". A field that a class gains must have one."""
    found = {
        tag: " ".join(
            sorted(
                x.name + "?" * (x.default is not MISSING or x.default_factory is not MISSING)
                for x in saved_fields(cls)
            )
        )
        for tag, cls in tags.built_in_classes("rl.envs.").items()
    }
    assert found == PINNED, "Add a new class or field to tags.json; never rename or remove one."


def test_each_version_has_a_kept_file():
    assert (HERE / "kept" / f"model-{container.VERSION}.nk").exists()


@pytest.mark.parametrize("path", sorted(HERE.glob("kept/model-*.nk")), ids=lambda path: path.name)
def test_a_kept_model_gives_its_kept_outputs(path):
    model, kept = nk.load(path), json.loads(path.with_suffix(".json").read_text())
    assert list(model.weights) == kept["weights"]
    assert [k for k, x in model.variables.items() if getattr(x, "frozen", False)] == kept["frozen"]
    outputs = model.predict(TANGLED_INPUT)
    assert outputs.keys() == kept["outputs"].keys()
    for name, expected in kept["outputs"].items():
        assert_close(outputs[name], expected, "float32")


def test_a_kept_loop_is_restored():
    weight, rng = nk.Weight([0.0, 0.0], "C"), np.random.default_rng(1)
    updater = nk.optim.adam(1.0).bind({"w": weight})
    step = nk.compile()(lambda: updater.minimize(weight.sum()))
    objects = {"weight": weight, "updater": updater, "step": step, "rng": rng}
    assert nk.restore(objects, HERE / "kept" / "loop-1.nk") == {"epoch": 4}
    assert step.seed == 7 and rng.random() == np.random.default_rng(0).random()
    step()  # the second step of Adam at the rate 0.1 from [1, 2], under a constant gradient
    assert_close(weight.numpy(), [0.8, 1.8], "float32")


def test_a_kept_run_of_adam_goes_on_from_the_middle_of_its_epoch():
    """It has dropout and batch norm, so the draws, the order of rows and all state must fit."""
    trainer, kept = nk.Trainer.load(HERE / "kept" / "adam-within-epoch-0.1.nk"), OUTPUTS["trainer"]
    x = np.sin(np.arange(72.0) * 1.7).reshape(24, 3)
    assert (trainer.steps, trainer.epochs) == (8, 1)
    assert_close(trainer.model.predict(x[:3]), kept["saved"], "float32")
    history = trainer.fit(x, (x[:, 0] > 0).astype(int), batch_size=4, progress=False)
    assert trainer.steps == kept["steps"]
    assert history == {name: pytest.approx(x, rel=1e-5) for name, x in kept["history"].items()}
    assert_close(trainer.model.predict(x[:3]), kept["later"], "float32")
