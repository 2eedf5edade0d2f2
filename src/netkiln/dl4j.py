"""Models of Deeplearning4j: loading them, their losses, and Java classes of your own."""

from __future__ import annotations

from netkiln.graph.model import Model
from netkiln.interop.dl4j.configs import Source, register
from netkiln.interop.dl4j.models import load_dl4j
from netkiln.interop.dl4j.saved import Loss
from netkiln.interop.importing import Inputs
from netkiln.support.disk import PathLike, checked_path

__all__ = ["Loss", "Source", "load", "register"]


def load(path: PathLike, *, inputs: Inputs = None, normalize: bool = True) -> Model:
    """`nk.load` for a DL4J zip, with its options.

    Args:
        path, inputs: As for `nk.load`.
        normalize: If false, the stored normalizer is left out, and data goes in as the network's.
    """
    return load_dl4j(checked_path(path), inputs, normalize)
