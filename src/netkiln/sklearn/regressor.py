"""`Regressor`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_array

from netkiln.errors import ShapeError
from netkiln.ir.graph import Array
from netkiln.layers.standardize import Standardize
from netkiln.losses.targets import Score
from netkiln.module.layer import Layer
from netkiln.optim.chain import Optimizer
from netkiln.sklearn.base import BaseNetwork
from netkiln.sklearn.rows import Dataset, Scaling


class Regressor(RegressorMixin, BaseNetwork):  # type: ignore[misc]
    """A network that predicts one number, or several, for each row.

    `loss` is a name such as "mse", "mae" or "huber", or a function on tensors. `standardize` also
    scales each target, so that the loss and `tol` do not depend on its unit. The other settings
    and the fitted attributes are those of `Classifier`.
    """

    def __init__(
        self,
        layers: Sequence[int | Layer] = (128,),
        *,
        loss: str | Score = "mse",
        optimizer: Optimizer | str | None = None,
        learning_rate: float | None = None,
        l2: float | str = "auto",
        batch_size: int = 64,
        max_iter: int = 500,
        tol: float | None = 1e-3,
        n_iter_no_change: int = 10,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        standardize: bool = True,
        dtype: Any = None,
        warm_start: bool = False,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.layers, self.loss = layers, loss
        self.optimizer, self.learning_rate, self.l2 = optimizer, learning_rate, l2
        self.batch_size, self.max_iter = batch_size, max_iter
        self.tol, self.n_iter_no_change = tol, n_iter_no_change
        self.early_stopping, self.validation_fraction = early_stopping, validation_fraction
        self.standardize, self.dtype, self.warm_start = standardize, dtype, warm_start
        self.random_state, self.verbose = random_state, verbose

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch on these rows."""
        return self._partial_fit(X, y, sample_weight)

    def predict(self, X: Any) -> Array:
        """The targets of each row, with as many axes as y had."""
        y = self._outputs(X)
        if scaling := self._target_scaling:
            is_far = (abs(scaling.mean) > 1000 * scaling.std).any()  # float32 would blur it
            y = (y * scaling.std + scaling.mean).astype("float64" if is_far else y.dtype)
        return y.reshape(len(y), *self._target_shape)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _targets(self, rows: Dataset, is_first: bool, classes: Any) -> Dataset:
        y = check_array(rows.y.reshape(len(rows), -1), dtype="float64", input_name="y")
        if is_first:
            self._target_shape, self.n_outputs_ = rows.y.shape[1:], y.shape[1]
            self._target_scaling = Scaling.of(y, rows.weights) if self.standardize else None
        if y.shape[1] != self.n_outputs_:
            raise ShapeError(f"y has {y.shape[1]} columns, but had {self.n_outputs_} before.")
        if self._target_scaling and not is_first:
            self._target_scaling = self._target_scaling.grown(y, rows.weights)
        y = self._target_scaling.applied(y) if self._target_scaling else y
        return Dataset(rows.x, y, rows.weights)

    def _head(self) -> tuple[int, Any]:
        return self.n_outputs_, self.loss

    def _after(self) -> list[Layer]:
        scaling = self._target_scaling
        return [Standardize(-scaling.mean / scaling.std, 1 / scaling.std)] if scaling else []
