"""`TabularClassifier` and `TabularRegressor`: from a raw table and its targets to one model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import sparse, special
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import _safe_indexing, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
)

from netkiln.errors import DataError, UsageError
from netkiln.graph.model import Model, Sequential
from netkiln.ir.graph import Array
from netkiln.layers.activations import Softmax
from netkiln.layers.shaping import Slice
from netkiln.layers.values import Rescale, Sort, Standardize
from netkiln.module.layer import Layer
from netkiln.sklearn.features import as_table, encoded, fit_encoder, plain_labels
from netkiln.sklearn.rows import Scaling
from netkiln.sklearn.tabular.blending import sharpness_of, shifts_of
from netkiln.sklearn.tabular.member import in_batches
from netkiln.sklearn.tabular.numbers import ranking, straightened
from netkiln.sklearn.tabular.plan import plan_for
from netkiln.sklearn.tabular.search import Outcome, search
from netkiln.sklearn.tabular.tasks import Classification, Regression, Task, WeightedRows
from netkiln.sklearn.targets import checked_targets
from netkiln.sklearn.weights import checked_weights, class_weights
from netkiln.support.arguments import real_number, true_or_false

FEW_ROWS = 256
"""Whole weights that add up to no more are exactly so many copies of their rows."""
ROWS_AT_ONCE = 64


@dataclass(eq=False, repr=False, kw_only=True)
class BaseTabular(BaseEstimator):  # type: ignore[misc]
    """A subclass says what its targets are, and what follows the ensemble.

    Args:
        effort: Trades time for quality. The time of training is about in proportion to it.
        kinds: For some columns, what they are; see `nk.TableEncoder`.
        random_state, verbose: As everywhere in scikit-learn.
    """

    effort: float = 1.0
    kinds: Mapping[Any, str] | None = None
    random_state: Any = None
    verbose: bool = False

    def _targets(self, y: Array, weights: Array) -> tuple[Array, Array, Task]:
        """The targets and the weights that the networks are trained on, and their task."""
        raise NotImplementedError

    def _finish(self, outcome: Outcome) -> None:
        """Calibrate the ensemble, and make `model_`."""
        raise NotImplementedError

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train many small networks, and keep an ensemble of them. An error changes nothing.

        Args:
            X, y, sample_weight: A frame or a matrix, a target for each row, and any weight of each.
        """
        before = dict(vars(self))
        try:
            self._fit(X, y, sample_weight)
        except BaseException:
            self.__dict__ = before
            raise
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        if not 0 < real_number("effort", self.effort) < np.inf:
            raise UsageError(f"effort must be a number above 0, such as 1, but is {self.effort}.")
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        if sparse.issparse(X):
            raise UsageError(
                f"{type(self).__name__} takes no sparse matrix. Pass X.toarray(), or use "
                "Classifier or Regressor."
            )
        X, y = as_table(X), column_or_1d(checked_targets(self, y), warn=True)
        check_consistent_length(X, y)
        weights = checked_weights(sample_weight, len(y))
        if weights is not None and weights.sum() <= FEW_ROWS and not (weights % 1).any():
            copies = np.repeat(np.arange(len(y)), weights.astype("int64"))
            X, y, weights = _safe_indexing(X, copies), y[copies], None
        y, weights, task = self._targets(y, np.ones(len(y)) if weights is None else weights)
        if not weights.all():
            counting = np.flatnonzero(weights)
            X, y, weights = _safe_indexing(X, counting), y[counting], weights[counting]
        encoder = fit_encoder(self, X, kinds=self.kinds)
        self.left_out_, compact = encoder.left_out, encoder.compact
        self._compact = straightened(compact, encoded(self, compact, X))
        rows = WeightedRows(
            encoded(self, self._compact, X), y, (weights / weights.mean()).astype("f4")
        )
        rows = rows[np.argsort(rows.keys())]  # so that the order in which they came changes nothing
        ranks = ranking(rows.x, len(encoder.counts))
        rows = replace(rows, x=ranks.predict(rows.x))
        plan, verbose = plan_for(len(rows), self.effort), true_or_false("verbose", self.verbose)
        outcome = search(rows, encoder.counts, task, plan, seed, verbose)
        self._ensemble = Sequential(ranks, outcome.model)
        self._finish(outcome)

    def _outputs(self, X: Any) -> Array:
        check_is_fitted(self)
        x = encoded(self, self._compact, X)
        return in_batches(self._ensemble, x, ROWS_AT_ONCE).astype("float64")

    def _model(self, *after: Layer) -> Model:
        return Sequential(self._compact, self._ensemble, *after)


@dataclass(eq=False, repr=False, kw_only=True)
class TabularClassifier(ClassifierMixin, BaseTabular):  # type: ignore[misc]
    """An ensemble of networks that predicts classes from a raw table, with no settings needed.

    Fitted, it has `classes_`, `left_out_` and `model_`, which gives `predict_proba` of a raw frame.

    Args:
        effort: Trades time for quality. The time of training is about in proportion to it.
        class_weight: "balanced", or a dict by label.
        kinds: For some columns, what they are; see `nk.TableEncoder`.
        random_state, verbose: As everywhere in scikit-learn.

    >>> from netkiln.sklearn import TabularClassifier
    >>> days = np.array([["sun", 25], ["rain", None], ["sun", 31], ["rain", 12]] * 8, object)
    >>> fitted = TabularClassifier(effort=0.02).fit(days, ["beach", "museum"] * 16)
    >>> print(fitted.predict([["sun", 28]]))
    ['beach']
    """

    class_weight: Mapping[Any, float] | str | None = None

    def predict(self, X: Any) -> Array:
        """The likeliest label of each row of X."""
        likeliest = self._outputs(X).argmax(1)
        return np.asarray(self.classes_[likeliest])

    def predict_proba(self, X: Any) -> Array:
        """The probability of each of `classes_`, for each row of X."""
        return np.exp(self.predict_log_proba(X))

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba(X)`, which is finite where that rounds to zero."""
        return np.asarray(special.log_softmax(self._outputs(X) * self._sharpness, 1))

    def _targets(self, y: Array, weights: Array) -> tuple[Array, Array, Task]:
        check_classification_targets(y)
        self.classes_, numbers = np.unique(y, return_inverse=True)
        if self.class_weight is not None:
            table = class_weights(self.class_weight, self.classes_.tolist(), numbers, weights)
            weights = weights * table[numbers]
        if len(present := self.classes_[np.unique(numbers[weights > 0])]) < 2:
            raise DataError(f"y has only one class with a weight, {present}. It needs two.")
        return numbers.astype("int32"), weights, Classification(len(self.classes_))

    def _finish(self, outcome: Outcome) -> None:
        self._sharpness = sharpness_of(outcome.outputs, outcome.held_out)
        self.model_ = self._model(Rescale(self._sharpness), Softmax())
        self.model_.classes = plain_labels(self.classes_)


@dataclass(eq=False, repr=False, kw_only=True)
class TabularRegressor(RegressorMixin, BaseTabular):  # type: ignore[misc]
    """An ensemble of networks that predicts a number from a raw table, with no settings needed.

    Fitted, it has `left_out_` and `model_`, which gives `predict` of a raw frame, as (N, 1).

    Args:
        quantiles: Rising levels such as [0.1, 0.9], for `predict_quantiles` and `quantile_model_`.
        effort, kinds, random_state, verbose: As for `TabularClassifier`.
    """

    quantiles: Sequence[float] | None = None

    def predict(self, X: Any) -> Array:
        """The expected target of each row of X."""
        return np.asarray(self._outputs(X)[:, 0] * self._std + self._mean)

    def predict_quantiles(self, X: Any) -> Array:
        """For each row of X, the value of its target's distribution at each of the `quantiles`."""
        outputs = self._outputs(X)
        if not self._levels:
            raise UsageError("It was fitted without quantiles. Fit with quantiles=[0.1, 0.9].")
        return np.asarray(np.sort(outputs[:, 1:] + self._shifts, 1) * self._std + self._mean)

    def _targets(self, y: Array, weights: Array) -> tuple[Array, Array, Task]:
        given = () if self.quantiles is None else np.ravel(np.array(self.quantiles, object))
        self._levels = tuple(real_number("A quantile", level) for level in given)
        if (np.diff([0, *self._levels, 1]) <= 0).any():
            raise UsageError(
                "quantiles must rise, and lie between 0 and 1, as [0.1, 0.5, 0.9] do, but are "
                f"{self.quantiles!r}."
            )
        y = check_array(y[:, None], dtype="float64", input_name="y", ensure_min_samples=2)
        scaling = Scaling.of(y, weights)
        self._mean, self._std = float(scaling.mean[0]), float(scaling.std[0])
        return scaling.applied(y)[:, 0].astype("float32"), weights, Regression(self._levels)

    def _finish(self, outcome: Outcome) -> None:
        unscale = Rescale(self._std, self._mean)
        self.model_ = self._model(Slice("C", 0, 1), unscale)
        self.__dict__.pop("quantile_model_", None)
        if self._levels:
            self._shifts = shifts_of(outcome.outputs[:, 1:], outcome.held_out, self._levels)
            shift = Standardize(-self._shifts, 1)
            self.quantile_model_ = self._model(Slice("C", 1, None), shift, Sort(), unscale)
