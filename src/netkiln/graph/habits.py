"""What users of Keras and PyTorch ask of a model, and where netkiln has it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from netkiln.errors import UsageError

_WAYS = {
    "compile fit evaluate train_on_batch": "An nk.Trainer(model, loss) trains and scores it",
    "add append": "Give all layers at once, or go on from it: nk.Sequential(model, layer)",
    "save save_weights": "Write nk.save(model, path)",
    "parameters named_parameters state_dict get_weights": "model.weights has them by name",
    "load_state_dict set_weights": "model.load_weights takes a dict of arrays by name",
    "train eval": "It has no mode: a trainer runs it as in training, and predict does not",
    "predict_proba": "For probabilities, write nk.Sequential(model, nk.Softmax()).predict(x)",
    "get_layer": "model.layers has them by name, and model.cut(name) is the model up to one",
    "trainable requires_grad requires_grad_": "Write model.freeze() or model.unfreeze()",
    "to cuda cpu": "nk.settings chooses the engine and the device",
}
WAYS = {name: way for names, way in _WAYS.items() for name in names.split()}


class NoSuchAttribute(UsageError, AttributeError):
    """It is an AttributeError, as `hasattr` needs one."""


class Signposts:
    """The base of a model that answers those names with the way that works."""

    if not TYPE_CHECKING:  # a type checker would take any name for an attribute

        def __getattr__(self, name):
            if name in WAYS:
                raise NoSuchAttribute(f"A model has no {name!r}. {WAYS[name]}.")
            return object.__getattribute__(self, name)

        def __setattr__(self, name, value):
            if name in ("trainable", "requires_grad"):  # setting it would silently freeze nothing
                getattr(self, name)
            super().__setattr__(name, value)
