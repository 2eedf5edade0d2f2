"""What `fit` does between its steps and epochs."""

from netkiln.training.callbacks import Checkpoint, EarlyStopping, TensorBoard
from netkiln.training.hooks import Callback

__all__ = ["Callback", "Checkpoint", "EarlyStopping", "TensorBoard"]
