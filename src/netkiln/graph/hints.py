"""What users of Keras and PyTorch ask of a model, and where netkiln has it."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from netkiln.module.layer import Layer
from netkiln.support.attributes import Guarded, NoSuchAttribute

_WAYS = {
    "compile fit evaluate train_on_batch": "An nk.Trainer(model, loss) trains and scores it",
    "loss optimizer metrics": "Give it to a trainer: nk.Trainer(model, loss, optimizer)",
    "rate lr learning_rate": "The learning rate is the trainer's: trainer.rate = 1e-4",
    "stop_training": "Write trainer.stop()",
    "seed": "model.reset(seed) draws its weights anew",
    "add append": "Give all layers at once, or go on from it: nk.Sequential(model, layer)",
    "save save_weights": "Write nk.save(model, path)",
    "parameters named_parameters state_dict get_weights": "model.weights has them by name",
    "load_state_dict set_weights": "model.load_weights takes a dict of arrays by name",
    "train eval training": "It has no mode: a trainer runs it as in training, and predict does not",
    "predict_proba": "For probabilities, write nk.Sequential(model, nk.Softmax()).predict(x)",
    "get_layer": "model.layers has them by name, and model.cut(name) is the model up to one",
    "trainable requires_grad requires_grad_ frozen": "Write model.freeze() or model.unfreeze()",
    "to cuda cpu device engine": "nk.settings chooses the engine and the device",
}
_REBUILD = "A model is fixed once it is built. Build another, which can load_weights from this one"


class MigrationHints(Guarded):
    """The base of a model that answers those names with the way that works."""

    _elsewhere, _takes_notes = _WAYS, True
    _fixed: ClassVar = {
        "name dtype inputs outputs layers": _REBUILD,
        "weights variables": "Write model.weights[name] = array, or model.load_weights(source)",
    }

    if not TYPE_CHECKING:  # a type checker would take any name for an attribute

        def __getattr__(self, name):
            if name in self._elsewhere:
                raise NoSuchAttribute(f"A model has no {name!r}. {self._elsewhere[name]}.")
            return object.__getattribute__(self, name)

        def __setattr__(self, name, value):
            if name in ("trainable", "requires_grad"):  # in a subclass too it would freeze nothing
                getattr(self, name)
            is_plain = type(self).__module__.startswith("netkiln.")
            if is_plain and isinstance(value, Layer) and name[0] != "_" and name not in self._fixed:
                raise NoSuchAttribute(f"The layer {name!r} would never run. {_REBUILD}.")
            super().__setattr__(name, value)
