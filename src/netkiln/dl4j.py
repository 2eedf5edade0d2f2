"""Models of Deeplearning4j: loading them, their losses, and Java classes of your own."""

from __future__ import annotations

from netkiln.graph.model import Model
from netkiln.interop.dl4j import load_model
from netkiln.interop.dl4j.loss import Loss
from netkiln.interop.dl4j.source import Source, register
from netkiln.interop.importing import Inputs
from netkiln.support.disk import PathLike, checked_path

__all__ = ["Loss", "Source", "load", "register"]


def load(path: PathLike, *, inputs: Inputs = None, normalize: bool = True) -> Model:
    """`nk.load` for a DL4J zip, with its options.

    `inputs` gives an input's axes, such as "N C H=28 W=28", or an `nk.Input`. Without
    `normalize` the stored normalizer is left out, and the model takes data as the network does.
    """
    return load_model(checked_path(path), inputs, normalize)
