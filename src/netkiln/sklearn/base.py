"""What the classifier and the regressor share: their settings, and how they train."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from netkiln import optim
from netkiln.data.cells import NUMBER
from netkiln.data.frames import are_places, column_names, displaced, labels
from netkiln.data.profiles import CONSTANT
from netkiln.errors import DataError, Diverged, ShapeError, UsageError
from netkiln.graph.inputs import Input
from netkiln.graph.model import Model, Sequential
from netkiln.graph.network import network_of
from netkiln.ir.graph import Array
from netkiln.layers.activations import LogSoftmax, Softmax
from netkiln.layers.dense import Dense
from netkiln.layers.tables import EmbedCategories
from netkiln.layers.values import Standardize
from netkiln.module.layer import Layer, checked_layer
from netkiln.optim.recipes import NAMED
from netkiln.serialization.equality import comparable
from netkiln.sklearn.features import are_plain_numbers, as_numbers, encoded, fit_encoder
from netkiln.sklearn.rows import (
    FINAL_AFTER,
    Dataset,
    Scaling,
    SparseBatches,
    dense,
    pieces,
    rows_at_once,
)
from netkiln.sklearn.stopping import AveragedStopping
from netkiln.sklearn.targets import checked_targets
from netkiln.sklearn.weights import checked_weights
from netkiln.support.arguments import listing, look_up, real_number, true_or_false, whole_number
from netkiln.support.warning import warn
from netkiln.training.callbacks import EarlyStopping
from netkiln.training.holdout import ENOUGH_ROWS
from netkiln.training.trainer import Trainer

DEFAULT_RATE, AVERAGE_DECAY = 3e-3, 0.99
BUILT_FROM = "layers", "optimizer", "l2", "loss", "standardize", "kinds", "dtype"
"""The settings that only a first fit reads."""
STOP_EARLY_FROM = 200
"""Of fewer rows, those held out would be missed, and too few to judge by."""
STREAM_ROWS = 50_000
"""How many rows the automatic penalty of `partial_fit` expects."""


@dataclass(eq=False, repr=False)
class BaseNetwork(BaseEstimator):  # type: ignore[misc]
    """A subclass adds its own settings, and says what its targets and its loss are.

    Args:
        layers: The hidden ones: a number is that many ReLU units. The output layer is added.
        optimizer, learning_rate: A name or a chain of `nk.optim` (None: `adam(3e-3)`); its rate.
        l2: Adds l2 / 2 * sum(w^2) of the kernels to the loss. "auto" is 3 / rows, up to 0.016.
        batch_size, max_iter: The rows of a step, and the most epochs.
        tol, n_iter_no_change: End after so many epochs that gain no more than `tol` (None: never).
        early_stopping, validation_fraction: Judge by held-out rows, and keep the best weights.
            "auto" does so from 200 rows on, unless `tol` is None or under `warm_start`.
        standardize: Scale each feature by the data of the first fit, or 100 rows of a stream.
        kinds: What some columns are, as for `nk.TableEncoder`. The others are told by their values.
        dtype: That of the network. None is float64 for plain numbers other than float32.
        warm_start, random_state, verbose: As everywhere in scikit-learn.
    """

    layers: Sequence[int | Layer] = (128,)
    _: KW_ONLY
    optimizer: optim.Optimizer | str | None = None
    learning_rate: float | None = None
    l2: float | str = "auto"
    batch_size: int = 64
    max_iter: int = 500
    tol: float | None = 1e-3
    n_iter_no_change: int = 10
    early_stopping: bool | str = "auto"
    validation_fraction: float = 0.1
    standardize: bool = True
    kinds: Mapping[Any, str] | None = None
    dtype: Any = None
    warm_start: bool = False
    random_state: Any = None
    verbose: bool = False

    def _targets(self, rows: Dataset, is_first: bool, classes: Any) -> Dataset:
        """The rows with the targets and the weights that the network is trained on."""
        raise NotImplementedError

    def _head(self) -> tuple[int, Any]:
        """The number of outputs, and the loss."""
        raise NotImplementedError

    def _after(self) -> list[Layer]:
        """The layers from the network's outputs to the estimator's."""
        raise NotImplementedError

    def _strata(self, rows: Dataset) -> Array | None:
        """The groups that the validation rows should represent evenly."""
        return None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train until the loss stalls, or for `max_iter` epochs.

        Args:
            X, y, sample_weight: The features, the targets, and any weight of each row.
        """
        epochs = whole_number("max_iter", self.max_iter)
        with self._restored_on_error():
            is_first = not (self.warm_start and self.__sklearn_is_fitted__())
            rows, validation = self._prepared(X, y, sample_weight, is_first), None
            keys = rows.keys()
            if self._stops_early(rows):
                is_held = self._held_out(rows, keys)
                rows, validation, keys = rows[~is_held], rows[is_held], keys[~is_held]
            self._note(keys)
            self._train(rows, epochs, validation, may_stop=True)
        if (validation or self.tol is not None) and self.n_iter_ == epochs:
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
        return Sequential(*self._before(), self.trainer_.model, *self._after())

    def _before(self) -> list[Input | Layer]:
        """From the estimator's inputs to the network's."""
        if self._encoder:
            return [self._encoder]
        names = None if are_places(self._columns) else self._columns
        if not self._scaling:
            return [Input(C=self.n_features_in_, columns=names)]
        columns = None if names is None else dict.fromkeys(names, NUMBER)
        scale = Standardize(self._scaling.mean, self._scaling.std, fill=True)
        return [Input(C=self.n_features_in_, columns=columns), scale]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "trainer_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = tags.input_tags.string = bool(self.standardize)
        return tags

    def __sklearn_clone__(self) -> Self:
        twin: Self = super().__sklearn_clone__()
        twin.layers = copy.deepcopy(self.layers)  # as a whole, so that a shared layer stays one
        return twin

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        with self._restored_on_error():
            is_first = not self.__sklearn_is_fitted__()
            rows = self._prepared(X, y, sample_weight, is_first, classes, is_stream=True)
            self._note(rows.keys())
            self._train(rows, 1)
        return self

    def _note(self, keys: Array) -> None:
        """Remember rows that are trained on. Sorted runs are merged as they come to a like size."""
        runs = [*self._trained_on, np.unique(keys)]
        while runs[1:] and len(runs[-2]) <= 2 * len(runs[-1]):
            runs[-2:] = [np.union1d(*runs[-2:])]
        self._trained_on: list[Array] = runs

    def _outputs(self, X: Any) -> Array:
        check_is_fitted(self)
        model = self.trainer_.model
        x = self._features(X)
        if isinstance(x, np.ndarray) or self._needs_all_rows(x):
            return np.asarray(model.predict(dense(x, self._scaling)))
        return np.concatenate([model.predict(dense(x[rows], self._scaling)) for rows in pieces(x)])

    def _features(self, X: Any, is_first: bool = False) -> Any:
        """An array or a sparse matrix of floats: encoded, or still to be scaled."""
        if self._encoder:
            return encoded(self, self._encoder, X)
        if not hasattr(self, "feature_names_in_") and displaced(self._columns, labels(X)):
            raise UsageError(  # scikit-learn checks only names that are strings
                f"X must have its columns in the same order as in fit: {listing(self._columns)}."
            )
        return as_numbers(self, X, is_first, self._scaling.mean if self._scaling else None)

    def _start(self, X: Any, weights: Array | None, is_stream: bool) -> None:
        """Settle how X is read. Layers of the user's own may count on its columns as they are."""
        self._encoder: Model | None = None
        self._scaling: Scaling | None = None
        self._counts: tuple[int, ...] = ()
        self._columns = () if column_names(X) is None else labels(X)
        self.left_out_: dict[Any, str] = {}
        is_strict = not (self._has_layers or is_stream)
        if not self.kinds and (not self.standardize or are_plain_numbers(X, is_strict)):
            return
        if is_stream and len(X) < FINAL_AFTER:
            raise DataError(
                f"The first partial_fit settles how a table with text, dates or gaps is read, and "
                f"needs {FINAL_AFTER} rows for that, but got {len(X)}. Start with a larger sample."
            )
        encoder = fit_encoder(self, X, weights, kinds=self.kinds, dtype=self.dtype)
        self._encoder, self._counts = encoder.compact, encoder.counts
        self.left_out_ = encoder.left_out
        if is_stream and (constant := [k for k, x in self.left_out_.items() if x == CONSTANT]):
            warn(
                f"The columns {listing(constant)} have one value in these rows, and will never be "
                "read. If they vary later, start with a sample of the whole stream."
            )

    def _needs_all_rows(self, x: Any) -> bool:
        """Whether a sparse matrix must be made dense whole, as its rows affect each other."""
        predictor = network_of(self.trainer_.model).predictor
        return x.shape[0] > rows_at_once(x) and predictor.mixes_examples

    def _prepared(
        self,
        X: Any,
        y: Any,
        weights: Any,
        is_first: bool,
        classes: Any = None,
        is_stream: bool = False,
    ) -> Dataset:
        self._check_settings(is_first)
        y = checked_targets(self, y)
        check_consistent_length(X, y)
        weights = checked_weights(weights, len(y))
        if is_first:
            self._start(X, weights, is_stream)
        rows = self._targets(Dataset(self._features(X, is_first), y, weights), is_first, classes)
        if not len(rows := rows.counting()):
            raise DataError("Every row has the weight zero, so there is nothing to learn from.")
        if is_first:
            if self.standardize and not self._encoder:
                self._scaling = Scaling.of(rows.x, rows.weights)
            self._trained_on = []
            is_default = self.optimizer is None and not (self._has_layers or is_stream)
            self._averages = is_default and self._stops_early(rows)
            self.trainer_ = self._trainer(rows, STREAM_ROWS if is_stream else rows.mass)
            self.loss_curve_: list[float] = []
            self.validation_loss_curve_: list[float] = []
        elif self._scaling:
            self._scaling = self._scaling.grown(rows.x, rows.weights)
        if self.learning_rate is not None:
            self.trainer_.rate = real_number("learning_rate", self.learning_rate, 0)
        if is_first or not is_stream:  # a stream keeps its unit, or weights would cancel in a call
            self._unit = rows.mass / len(rows)
        if rows.weights is None and self._unit == 1:
            return rows
        weights = np.ones(len(rows)) if rows.weights is None else rows.weights
        return replace(rows, weights=weights / self._unit)

    def _check_settings(self, is_first: bool) -> None:
        for name in ("standardize", "warm_start"):
            true_or_false(name, getattr(self, name))
        if self.early_stopping != "auto":
            true_or_false('early_stopping, unless it is "auto",', self.early_stopping)
        now = {name: getattr(self, name, None) for name in BUILT_FROM}
        if is_first:
            self._built_from = now
        before = self._built_from
        if changed := [x for x in now if comparable(now[x]) != comparable(before[x])]:
            raise UsageError(
                f"{listing(changed)} cannot change while training goes on from an earlier fit. To "
                "start anew, call fit with warm_start=False."
            )

    def _trainer(self, rows: Dataset, count: float) -> Trainer:
        outputs, loss = self._head()
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        embedding = [EmbedCategories(self._counts)] if self._counts else []
        layers = [*embedding, *self._hidden(), Dense(outputs, name="output")]
        dtype = self.dtype or rows.x.dtype
        model = Sequential(Input(C=rows.x.shape[1]), *layers, seed=seed, dtype=dtype)
        if (output := network_of(model).output_types).axes != ("N", "C"):
            raise ShapeError(
                f"The layers must give one vector for each row, but lead to {output}. End them "
                "with nk.LastStep(), a global pool or nk.Flatten()."
            )
        chain = optim.adam(DEFAULT_RATE) if self.optimizer is None else self.optimizer
        if not isinstance(chain, optim.Optimizer):
            chain = look_up("optimizer", chain, NAMED)()
        if l2 := _penalty(count) if self.l2 == "auto" else real_number("l2", self.l2, 0):
            chain = optim.Optimizer(optim.Only("*kernel", optim.L2(l2)), chain)
        if self._averages:
            chain = optim.Optimizer(chain, optim.Average(AVERAGE_DECAY))
        return Trainer(model, loss, chain, seed=seed)

    @property
    def _has_layers(self) -> bool:
        """Whether any hidden layer is the user's own, and not just a number of units."""
        return not all(isinstance(x, Integral) for x in _listed(self.layers))

    def _hidden(self) -> list[Layer]:
        given = copy.deepcopy(self.layers)  # a model among them must keep its own weights
        layers = [
            Dense(x, activation="relu") if isinstance(x, Integral) else checked_layer(x)  # type: ignore[arg-type]
            for x in _listed(given)
        ]
        for last in layers[-1:]:
            end = getattr(last, "activation", None) or last
            if isinstance(end, Softmax | LogSoftmax) or end in ("softmax", "log_softmax"):
                raise UsageError(
                    f"layers are the hidden ones, but end in {last}. Leave out the output layer "
                    "and its softmax, which are added."
                )
        return layers

    def _stops_early(self, rows: Dataset) -> bool:
        if self.early_stopping != "auto":
            return bool(self.early_stopping)
        return len(rows) >= STOP_EARLY_FROM and self.tol is not None and not self.warm_start

    def _held_out(self, rows: Dataset, keys: Array) -> Array:
        """Whether each row is for validation, which none is that an earlier fit has trained on."""
        fraction = real_number("validation_fraction", self.validation_fraction, 0, below=1)
        held, strata = max(1, round(fraction * len(rows))), self._strata(rows)
        if not fraction or held >= len(rows):
            raise UsageError(
                f"validation_fraction={fraction} of {len(rows)} sample(s) leaves none for "
                f"{'training' if fraction else 'validation'}."
            )
        is_new = ~np.isin(keys, np.concatenate([keys[:0], *self._trained_on]))
        if (new := int(is_new.sum())) < min(held / 4, ENOUGH_ROWS):
            raise UsageError(
                f"early_stopping needs {held} rows that the network was never trained on, but only "
                f"{new} of these {len(rows)} are such. Use it from the first fit on."
            )
        originals = rows.originals()  # copies of a row go where it goes
        chosen = np.unique(originals[is_new])
        held = max(1, round(held * len(chosen) / new))
        if strata is not None:  # the only row of a class must be trained on
            others = chosen[np.bincount(strata[np.unique(originals)])[strata[chosen]] > 1]
            chosen = others if len(others) else chosen
        if len(chosen) > held:
            if strata is not None:
                counts = np.unique(strata := strata[chosen], return_counts=True)[1]
                if counts.min() < 2 or len(counts) > min(held, len(chosen) - held):
                    strata = None
            seed = self.trainer_.seed
            _, chosen = train_test_split(chosen, test_size=held, stratify=strata, random_state=seed)
        return np.asarray(np.isin(originals, chosen) & is_new)

    def _stopping(self, validation: Any) -> EarlyStopping | None:
        if self.tol is None and not validation:
            return None
        limits: dict[str, Any] = {
            "patience": whole_number("n_iter_no_change", self.n_iter_no_change),
            "min_delta": 0 if self.tol is None else real_number("tol", self.tol, 0),
        }
        if validation and self._averages:
            return AveragedStopping("loss", validation=validation, **limits)
        monitor = "val_loss" if validation else "loss"
        return EarlyStopping(monitor, restore_best=bool(validation), **limits)

    def _train(
        self,
        rows: Dataset,
        epochs: int,
        validation: Dataset | None = None,
        may_stop: bool = False,
    ) -> None:
        trainer, size = self.trainer_, whole_number("batch_size", self.batch_size)
        data: dict[str, Any]
        scaling = self._scaling
        if rows.is_sparse:
            data = {"x": SparseBatches(rows, scaling, size, trainer)}
            is_whole = validation and self._needs_all_rows(validation.x)
            at_once = len(validation or ()) if is_whole else rows_at_once(rows.x)
            data["validation"] = validation and SparseBatches(validation, scaling, at_once)
        else:
            data = dict(zip(("x", "y", "sample_weight"), rows.dense(scaling)), batch_size=size)
            data["validation"] = validation and validation.dense(scaling)
        stopping = self._stopping(data["validation"]) if may_stop else None
        if isinstance(stopping, AveragedStopping):
            del data["validation"]
        callbacks = [stopping] if stopping else []
        try:
            history = trainer.fit(**data, epochs=epochs, callbacks=callbacks, progress=self.verbose)
        except DataError as error:
            if self._scaling and not isinstance(error, Diverged):
                error.args = (f"{error} For ids or 0/1 targets, pass standardize=False.",)
            raise
        self.n_iter_ = len(history["loss"])
        self.loss_curve_ += history["loss"]
        self.validation_loss_curve_ += getattr(stopping, "losses", history.get("val_loss", []))

    @contextmanager
    def _restored_on_error(self) -> Iterator[None]:
        """A fit that fails leaves the one before it in place. Ctrl-C keeps what was learned."""
        before = dict(vars(self))
        try:
            yield
        except Exception:
            self.__dict__ = before
            raise


def _listed(layers: Any) -> Any:
    return layers if isinstance(layers, list | tuple | range | np.ndarray) else [layers]


def _penalty(count: float) -> float:
    """A fixed prior counts for less as rows are added."""
    return 2.0 ** min(round(math.log2(3 / count)), -6)
