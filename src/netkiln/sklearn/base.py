"""What the classifier and the regressor share: their settings, and how they train."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from netkiln import optim
from netkiln.arguments import listing, look_up, real_number, true_or_false, whole_number
from netkiln.errors import DataError, Diverged, ShapeError, UsageError
from netkiln.graph.inputs import Input
from netkiln.graph.model import Model, Sequential
from netkiln.graph.prediction import BATCH_SIZE
from netkiln.ir.graph import Array
from netkiln.layers.activations import LogSoftmax, Softmax
from netkiln.layers.base import Layer, checked_layer
from netkiln.layers.dense import Dense
from netkiln.layers.equality import comparable
from netkiln.layers.standardize import Standardize
from netkiln.optim.recipes import NAMED
from netkiln.sklearn.rows import Rows, Scaling, SparseBatches
from netkiln.training.callbacks import EarlyStopping
from netkiln.training.trainer import Trainer

FLOATS = np.float64, np.float32
"""As everywhere in scikit-learn, float32 stays and all else becomes float64."""
DEFAULT_RATE = 3e-3
BUILT_FROM = "layers", "optimizer", "l2", "loss", "standardize", "dtype"
"""The settings that only a first fit reads."""
STREAM_ROWS = 50_000
"""How many rows the automatic penalty of `partial_fit` expects."""


class Network(BaseEstimator):  # type: ignore[misc]
    """A subclass lists its settings in `__init__`, and says what its targets and its loss are."""

    layers: Sequence[int | Layer]
    optimizer: optim.Optimizer | str | None
    learning_rate: float | None
    l2: float | str
    batch_size: int
    max_iter: int
    tol: float | None
    n_iter_no_change: int
    early_stopping: bool
    validation_fraction: float
    standardize: bool
    dtype: Any
    warm_start: bool
    random_state: Any
    verbose: bool

    def _targets(self, rows: Rows, is_first: bool, classes: Any) -> Rows:
        """The rows with the targets and the weights that the network is trained on."""
        raise NotImplementedError

    def _head(self) -> tuple[int, Any]:
        """The number of outputs, and the loss."""
        raise NotImplementedError

    def _after(self) -> list[Layer]:
        """The layers from the network's outputs to the estimator's."""
        raise NotImplementedError

    def _strata(self, rows: Rows) -> Array | None:
        """The groups that the validation rows should represent evenly."""
        return None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train until the loss stalls, or for `max_iter` epochs."""
        epochs = whole_number("max_iter", self.max_iter)
        with self._restored_on_error():
            is_first = not (self.warm_start and self.__sklearn_is_fitted__())
            rows, validation = self._prepared(X, y, sample_weight, is_first), None
            if self.early_stopping:
                rows, validation = self._split(rows)
            stopping = self._stopping()
            self._train(rows, epochs, validation, stopping)
        if stopping and self.n_iter_ == epochs:
            warnings.warn(
                f"The loss was still falling after max_iter={epochs} epochs. Raise max_iter, or "
                "pass tol=None to train for just that many.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    @property
    def model_(self) -> Model:
        """The whole estimator as an `nk.Model`, from raw features to probabilities or targets."""
        check_is_fitted(self)
        network = self.trainer_.model
        before = [Standardize(*self._scaling)] if self._scaling else []
        features = Input(C=self.n_features_in_, columns=getattr(self, "feature_names_in_", None))
        return Sequential(features, *before, network, *self._after())

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "trainer_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_clone__(self) -> Self:
        twin: Self = super().__sklearn_clone__()
        twin.layers = copy.deepcopy(self.layers)  # as a whole, so that a shared layer stays one
        return twin

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        with self._restored_on_error():
            is_first = not self.__sklearn_is_fitted__()
            self._train(self._prepared(X, y, sample_weight, is_first, classes, is_stream=True), 1)
        return self

    def _outputs(self, X: Any) -> Array:
        check_is_fitted(self)
        model = self.trainer_.model
        x = validate_data(self, X, reset=False, accept_sparse="csr", dtype=FLOATS)
        if isinstance(x, np.ndarray):
            return np.asarray(model.predict(self._scaled(x)))
        pieces = (x[i : i + BATCH_SIZE].toarray() for i in range(0, x.shape[0], BATCH_SIZE))
        return np.concatenate([model.predict(self._scaled(piece)) for piece in pieces])

    def _scaled(self, x: Array) -> Array:
        return self._scaling.applied(x) if self._scaling else x

    def _prepared(
        self,
        X: Any,
        y: Any,
        weights: Any,
        is_first: bool,
        classes: Any = None,
        is_stream: bool = False,
    ) -> Rows:
        self._check_settings(is_first)
        x, y = validate_data(
            self, X, y, reset=is_first, accept_sparse="csr", dtype=FLOATS, multi_output=True
        )
        y = y if isinstance(y, np.ndarray) else y.toarray()
        rows = self._targets(Rows(x, y, _checked_weights(weights, len(y))), is_first, classes)
        if not len(rows := rows.counting()):
            raise DataError("Every row has the weight zero, so there is nothing to learn from.")
        if is_first:
            is_scaled = self.standardize and not rows.is_sparse
            self._scaling = Scaling.of(rows.x, rows.weights) if is_scaled else None
            self.trainer_ = self._trainer(rows, STREAM_ROWS if is_stream else rows.mass)
            self.loss_curve_: list[float] = []
            self.validation_loss_curve_: list[float] = []
        if self.learning_rate is not None:
            self.trainer_.rate = real_number("learning_rate", self.learning_rate, 0)
        return replace(rows, x=self._scaled(rows.dense().x)) if self._scaling else rows

    def _check_settings(self, is_first: bool) -> None:
        for name in ("early_stopping", "standardize", "warm_start"):
            true_or_false(name, getattr(self, name))
        now = {name: getattr(self, name, None) for name in BUILT_FROM}
        if is_first:
            self._built_from = now
        before = self._built_from
        if changed := [x for x in now if comparable(now[x]) != comparable(before[x])]:
            raise UsageError(
                f"{listing(changed)} cannot change while training goes on from an earlier fit. To "
                "start anew, call fit with warm_start=False."
            )

    def _trainer(self, rows: Rows, count: float) -> Trainer:
        outputs, loss = self._head()
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        layers = [*self._hidden(), Dense(outputs, name="output")]
        dtype = self.dtype or rows.x.dtype
        model = Sequential(Input(C=rows.x.shape[1]), *layers, seed=seed, dtype=dtype)
        if (output := model._output_types).axes != ("N", "C"):
            raise ShapeError(
                f"The layers must give one vector for each row, but lead to {output}. End them "
                "with nk.LastStep(), a global pool or nk.Flatten()."
            )
        chain = optim.adam(DEFAULT_RATE) if self.optimizer is None else self.optimizer
        if not isinstance(chain, optim.Optimizer):
            chain = look_up("optimizer", chain, NAMED)()
        if l2 := _penalty(count) if self.l2 == "auto" else real_number("l2", self.l2, 0):
            chain = optim.Optimizer(optim.Only("*kernel", optim.L2(l2)), chain)
        return Trainer(model, loss, chain, seed=seed)

    def _hidden(self) -> list[Layer]:
        given = copy.deepcopy(self.layers)  # a model among them must keep its own weights
        layers = [
            Dense(x, activation="relu") if isinstance(x, Integral) else checked_layer(x)  # type: ignore[arg-type]
            for x in (given if isinstance(given, list | tuple | range | np.ndarray) else [given])
        ]
        for last in layers[-1:]:
            end = getattr(last, "activation", None) or last
            if isinstance(end, Softmax | LogSoftmax) or end in ("softmax", "log_softmax"):
                raise UsageError(
                    f"layers are the hidden ones, but end in {last}. Leave out the output layer "
                    "and its softmax, which are added."
                )
        return layers

    def _split(self, rows: Rows) -> tuple[Rows, Rows]:
        fraction = real_number("validation_fraction", self.validation_fraction, 0, below=1)
        held, strata = max(1, round(fraction * len(rows))), self._strata(rows)
        if not fraction or held >= len(rows):
            raise UsageError(
                f"validation_fraction={fraction} of {len(rows)} sample(s) leaves none for "
                f"{'training' if fraction else 'validation'}."
            )
        if strata is not None:
            counts = np.unique(strata, return_counts=True)[1]
            if counts.min() < 2 or len(counts) > min(held, len(rows) - held):
                strata = None
        training, validation = train_test_split(
            np.arange(len(rows)), test_size=held, stratify=strata, random_state=self.trainer_.seed
        )
        return rows[training], rows[validation]

    def _stopping(self) -> EarlyStopping | None:
        if self.tol is None and not self.early_stopping:
            return None
        return EarlyStopping(
            "val_loss" if self.early_stopping else "loss",
            patience=whole_number("n_iter_no_change", self.n_iter_no_change),
            min_delta=0 if self.tol is None else real_number("tol", self.tol, 0),
            restore_best=bool(self.early_stopping),
        )

    def _train(
        self,
        rows: Rows,
        epochs: int,
        validation: Rows | None = None,
        stopping: EarlyStopping | None = None,
    ) -> None:
        trainer, size = self.trainer_, whole_number("batch_size", self.batch_size)
        data: dict[str, Any]
        if rows.is_sparse:
            rng = np.random.default_rng([trainer.seed, trainer.epochs])
            data = {"x": SparseBatches(rows, size, rng)}
            data["validation"] = validation and SparseBatches(validation, BATCH_SIZE)
        else:
            data = {"x": rows.x, "y": rows.y, "sample_weight": rows.weights, "batch_size": size}
            data["validation"] = validation and validation.arrays()
        callbacks = [stopping] if stopping else []
        try:
            history = trainer.fit(**data, epochs=epochs, callbacks=callbacks, progress=self.verbose)
        except DataError as error:
            if self._scaling and not isinstance(error, Diverged):
                error.args = (f"{error} For ids or 0/1 targets, pass standardize=False.",)
            raise
        self.n_iter_ = len(history["loss"])
        self.loss_curve_ += history["loss"]
        self.validation_loss_curve_ += history.get("val_loss", [])

    @contextmanager
    def _restored_on_error(self) -> Iterator[None]:
        """A fit that fails leaves the one before it in place. Ctrl-C keeps what was learned."""
        before = dict(vars(self))
        try:
            yield
        except Exception:
            self.__dict__ = before
            raise


def _penalty(count: float) -> float:
    """A fixed prior counts for less as rows are added. Powers of two let folds share their code."""
    return 2.0 ** min(round(math.log2(3 / count)), -6)


def _checked_weights(given: Any, count: int) -> Array | None:
    if given is None:
        return None
    if np.isscalar(given):
        given = np.full(count, given)
    weights: Array = check_array(given, ensure_2d=False, dtype="f8", input_name="sample_weight")
    if weights.shape != (count,):
        raise ShapeError(f"sample_weight must have the shape {(count,)}, but has {weights.shape}.")
    if weights.min() < 0 or not weights.any():
        raise DataError(
            "Sample weights must be from 0 up, and not all zero, but they run from "
            f"{weights.min()} to {weights.max()}."
        )
    return weights
