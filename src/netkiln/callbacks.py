"""What `fit` does between its steps and epochs."""

from netkiln.training.callbacks import Checkpoint, EarlyStopping, TensorBoard
from netkiln.training.hooks import Callback
from netkiln.training.statistics import LayerStatistics

__all__ = ["Callback", "Checkpoint", "EarlyStopping", "LayerStatistics", "TensorBoard"]
