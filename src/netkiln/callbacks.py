"""What `fit` does between its steps and epochs."""

from netkiln.training.callbacks import Callback, Checkpoint, EarlyStopping, TensorBoard

__all__ = ["Callback", "Checkpoint", "EarlyStopping", "TensorBoard"]
