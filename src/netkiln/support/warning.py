"""Warnings that point to the user's code."""

import inspect
import itertools
import traceback
import warnings


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in the library this is called."""
    stack = traceback.walk_stack(inspect.currentframe())
    frames = (frame.f_globals.get("__name__", "") for frame, _ in stack)
    own = itertools.takewhile(lambda name: name.startswith("netkiln."), frames)
    warnings.warn(message, stacklevel=len(list(own)) + 1)
