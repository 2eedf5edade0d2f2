"""`Classifier` and `Regressor`: their targets, losses and predictions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import special
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets, type_of_target, unique_labels
from sklearn.utils.validation import check_array, column_or_1d

from netkiln import losses, ops
from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.graph.model import Model
from netkiln.ir.graph import Array
from netkiln.layers.activations import Sigmoid, Softmax
from netkiln.layers.values import Lambda, Standardize
from netkiln.losses.targets import Score
from netkiln.module.layer import Layer
from netkiln.sklearn.base import BaseNetwork
from netkiln.sklearn.features import plain_labels
from netkiln.sklearn.rows import Dataset, Scaling
from netkiln.sklearn.weights import class_weights
from netkiln.support.arguments import listing
from netkiln.training.trainer import Trainer, state_of


@dataclass(eq=False, repr=False, kw_only=True)
class Classifier(ClassifierMixin, BaseNetwork):  # type: ignore[misc]
    """A network trained on cross-entropy, for labels of any kind or a 0/1 matrix of several.

    Fitted, it has `classes_`, `model_`, `trainer_`, `n_iter_` and `(validation_)loss_curve_`.

    Args:
        class_weight: "balanced", or a dict by label. docs/sklearn.md has the other settings.
    """

    class_weight: Mapping[Any, float] | str | None = None

    @property
    def model_(self) -> Model:
        """The whole estimator as an `nk.Model`, from raw features to the chances of its classes."""
        model = super().model_
        model.classes = plain_labels(self.classes_)
        return model

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Train for one epoch on these rows.

        Args:
            X, y, sample_weight, classes: As for `fit`. The first call needs all classes to come.
        """
        if classes is None and not self.__sklearn_is_fitted__():
            raise UsageError("classes must be passed on the first call to partial_fit.")
        if isinstance(self.class_weight, str):
            raise UsageError(
                "partial_fit never sees all labels, so it cannot balance them. Give class_weight "
                "as a dict."
            )
        return self._partial_fit(X, y, sample_weight, classes)

    def predict(self, X: Any) -> Array:
        """The likeliest label of each row of X, or with several labels a 0 or 1 for each."""
        logits = self._outputs(X)
        if self._is_multilabel:
            return (logits > 0).astype(self._label_dtype)
        return np.asarray(self.classes_[logits.argmax(1)])

    def predict_proba(self, X: Any) -> Array:
        """The probability of each of `classes_`, for each row of X."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba(X)`, which is finite where that rounds to zero."""
        logits = self._outputs(X)
        logs = special.log_expit(logits) if self._is_multilabel else special.log_softmax(logits, 1)
        return np.asarray(logs)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _targets(self, rows: Dataset, is_first: bool, classes: Any) -> Dataset:
        y = rows.y
        check_classification_targets(y)
        is_multilabel = y.ndim == 2 and type_of_target(y) == "multilabel-indicator"
        y = y if is_multilabel else column_or_1d(y, warn=True)
        if is_first:
            self._is_multilabel, self._label_dtype = is_multilabel, y.dtype
            self.classes_: Array = unique_labels(y) if classes is None else np.unique(classes)
            if len(self.classes_) < 2:
                raise DataError(f"y has only one class, {self.classes_[0]}. It needs at least two.")
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise UsageError(f"classes={classes!r} differs from the first call's, {self.classes_}.")
        wanted = (len(self.classes_),) if self._is_multilabel else ()
        if y.shape[1:] != wanted:
            raise ShapeError(f"y must have the shape {(len(y), *wanted)}, but has {y.shape}.")
        targets = (y > 0).astype("float32") if is_multilabel else self._numbers(y)
        return Dataset(rows.x, targets, self._weights(targets, rows.weights))

    def _numbers(self, labels: Array) -> Array:
        found, places = np.unique(labels, return_inverse=True)
        numbers = {label: number for number, label in enumerate(self.classes_.tolist())}
        if new := [label for label in found.tolist() if label not in numbers]:
            raise DataError(
                f"y has the labels {listing(new)}, which are not among the classes "
                f"{listing(self.classes_.tolist())}."
            )
        return np.array([numbers[label] for label in found.tolist()], "int32")[places]

    def _weights(self, targets: Array, weights: Array | None) -> Array | None:
        if self.class_weight is None:
            return weights
        if self._is_multilabel:
            raise UsageError("class_weight needs one label for each row. Pass sample_weight.")
        table = class_weights(self.class_weight, self.classes_.tolist(), targets, weights)
        return table[targets] if weights is None else table[targets] * weights

    def _head(self) -> tuple[int, Any]:
        loss = "binary_cross_entropy" if self._is_multilabel else "cross_entropy"
        return len(self.classes_), loss

    def _after(self) -> list[Layer]:
        return [Sigmoid() if self._is_multilabel else Softmax()]

    def _strata(self, rows: Dataset) -> Array | None:
        return None if self._is_multilabel else rows.y


@dataclass(eq=False, repr=False, kw_only=True)
class Regressor(RegressorMixin, BaseNetwork):  # type: ignore[misc]
    """A network that predicts one number, or several, for each row.

    `standardize` also scales each target, so that the loss and `tol` do not depend on its unit.

    Args:
        loss: A name such as "mae", or a function on tensors. The rest are as for `Classifier`.
    """

    loss: str | Score = "mse"

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch on these rows.

        Args:
            X, y, sample_weight: As for `fit`.
        """
        return self._partial_fit(X, y, sample_weight)

    def predict(self, X: Any) -> Array:
        """The targets of each row of X, with as many axes as y had."""
        y = self._outputs(X)
        y = np.exp(y) if self._gives_logarithms else y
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
            is_scaled = self.standardize and self.loss not in ("poisson", losses.poisson)
            self._target_shape, self.n_outputs_ = rows.y.shape[1:], y.shape[1]
            self._target_scaling = Scaling.of(y, rows.weights) if is_scaled else None
        if y.shape[1] != self.n_outputs_:
            raise ShapeError(f"y has {y.shape[1]} columns, but had {self.n_outputs_} before.")
        if self._target_scaling and not is_first:
            self._target_scaling = self._target_scaling.grown(y, rows.weights)
        y = self._target_scaling.applied(y) if self._target_scaling else y
        return Dataset(rows.x, y, rows.weights)

    def _head(self) -> tuple[int, Any]:
        return self.n_outputs_, self.loss

    def _trainer(self, rows: Dataset, count: float) -> Trainer:
        trainer = super()._trainer(rows, count)
        (meaning,) = state_of(trainer).objective.meanings.values()
        if meaning.blocks > 1:
            raise UsageError(
                "Regressor gives one value for each target, but this loss needs several. Use a "
                "Regressor for each quantile, or train a model of your own with nk.Trainer."
            )
        self._gives_logarithms = meaning.kind == "log estimate"
        if self._gives_logarithms:  # counts cannot be scaled, so it starts at their mean
            mean, weights = np.average(rows.y, 0, rows.weights), trainer.model.weights
            weights["output.kernel"] = np.zeros_like(weights["output.kernel"])
            weights["output.bias"] = np.log(np.maximum(mean, 1e-6))
        return trainer

    def _after(self) -> list[Layer]:
        if self._gives_logarithms:
            return [Lambda(ops.exp)]
        scaling = self._target_scaling
        return [Standardize(-scaling.mean / scaling.std, 1 / scaling.std)] if scaling else []
