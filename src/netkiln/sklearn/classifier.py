"""`Classifier`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from scipy import special
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets, type_of_target, unique_labels
from sklearn.utils.validation import column_or_1d

from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.ir.graph import Array
from netkiln.layers.activations import Sigmoid, Softmax
from netkiln.module.layer import Layer
from netkiln.optim.chain import Optimizer
from netkiln.sklearn.base import BaseNetwork
from netkiln.sklearn.rows import Dataset
from netkiln.support.arguments import listing, real_number


class Classifier(ClassifierMixin, BaseNetwork):  # type: ignore[misc]
    """A network trained on cross-entropy, for labels of any kind or a 0/1 matrix of several.

    `layers` are the hidden ones: a number is that many ReLU units, and the output layer is added.
    `optimizer` is a name or a chain of `nk.optim`, by default `adam(3e-3)`, and `learning_rate`
    replaces its rate. `l2` adds l2 / 2 * sum(w^2) over the kernels to the mean loss; "auto" is
    about 3 / rows, and at most 0.016. `class_weight` is "balanced" or a dict by label.
    `standardize` scales each feature by the data of the first fit, or 100 rows of a stream.
    `dtype` is that of the network: by default float32 for an X of float32, and else float64.

    Training ends after `max_iter` epochs, or after `n_iter_no_change` that gain no more than `tol`
    (None: never). With `early_stopping` that is the loss on `validation_fraction` of the rows, and
    the best epoch's weights are kept. With `warm_start`, `fit` goes on from the last one.

    Fitted, it has `classes_`, `model_`, `trainer_`, `n_iter_`, `loss_curve_` and
    `validation_loss_curve_`.
    """

    def __init__(
        self,
        layers: Sequence[int | Layer] = (128,),
        *,
        class_weight: Mapping[Any, float] | str | None = None,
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
        self.layers, self.class_weight = layers, class_weight
        self.optimizer, self.learning_rate, self.l2 = optimizer, learning_rate, l2
        self.batch_size, self.max_iter = batch_size, max_iter
        self.tol, self.n_iter_no_change = tol, n_iter_no_change
        self.early_stopping, self.validation_fraction = early_stopping, validation_fraction
        self.standardize, self.dtype, self.warm_start = standardize, dtype, warm_start
        self.random_state, self.verbose = random_state, verbose

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Train for one epoch on these rows. The first call needs all `classes` that will come."""
        if classes is None and not self.__sklearn_is_fitted__():
            raise UsageError("classes must be passed on the first call to partial_fit.")
        if isinstance(self.class_weight, str):
            raise UsageError(
                "partial_fit never sees all labels, so it cannot balance them. Give class_weight "
                "as a dict."
            )
        return self._partial_fit(X, y, sample_weight, classes)

    def predict(self, X: Any) -> Array:
        """The likeliest label of each row, or with several labels a 0 or 1 for each."""
        logits = self._outputs(X)
        if self._is_multilabel:
            return (logits > 0).astype(self._label_dtype)
        return np.asarray(self.classes_[logits.argmax(1)])

    def predict_proba(self, X: Any) -> Array:
        """The probability of each of `classes_`."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`, which is finite where that rounds to zero."""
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
        given, labels = self.class_weight, self.classes_.tolist()
        if given is None:
            return weights
        if self._is_multilabel:
            raise UsageError("class_weight needs one label for each row. Pass sample_weight.")
        if hasattr(given, "items"):  # also a Series
            given = dict(given.items())
            # A fold may lack a class, so a strange key is a slip only if some class has no weight.
            if (strange := given.keys() - labels) and labels - given.keys():
                raise UsageError(
                    f"class_weight has the keys {listing(strange)}, but the classes are "
                    f"{listing(labels)}."
                )
            table = np.array([real_number("A class weight", given.get(x, 1), 0) for x in labels])
        elif isinstance(given, str) and given == "balanced":
            totals = np.bincount(targets, weights, len(labels))
            table = totals.mean() / np.where(totals > 0, totals, np.inf)
        else:
            raise UsageError(f'class_weight is "balanced" or a dict by label, not {given!r}.')
        return table[targets] if weights is None else table[targets] * weights

    def _head(self) -> tuple[int, Any]:
        loss = "binary_cross_entropy" if self._is_multilabel else "cross_entropy"
        return len(self.classes_), loss

    def _after(self) -> list[Layer]:
        return [Sigmoid() if self._is_multilabel else Softmax()]

    def _strata(self, rows: Dataset) -> Array | None:
        return None if self._is_multilabel else rows.y
