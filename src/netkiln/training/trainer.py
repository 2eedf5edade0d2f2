"""`Trainer`: a model, a loss and an optimizer, compiled into one step."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, ClassVar, Self

import numpy as np

from netkiln.data.batches import Source
from netkiln.errors import UsageError
from netkiln.graph.model import Model
from netkiln.ir.graph import Array
from netkiln.jit.explanation import Explanation
from netkiln.jit.step import checked_seed
from netkiln.optim import recipes
from netkiln.optim.chain import Optimizer
from netkiln.support.arguments import look_up, true_or_false, whole_number
from netkiln.support.attributes import Guarded
from netkiln.support.disk import PathLike
from netkiln.training.callbacks import Callbacks, in_running_order
from netkiln.training.class_weights import ClassWeight, tables
from netkiln.training.fitting import Fit
from netkiln.training.history import History
from netkiln.training.intake import Intake, Teaching
from netkiln.training.objective import Losses, Metrics, Objective
from netkiln.training.parallel.settings import DataParallel, chosen
from netkiln.training.position import Position
from netkiln.training.programs import Programs
from netkiln.training.request import Request
from netkiln.training.saving import load_trainer, save_trainer
from netkiln.training.sources import source_of

_ANOTHER = "Make another nk.Trainer(model, loss, optimizer). The model keeps what it has learned"


class Trainer(Guarded):
    """Trains a model in place.

    A loss or a metric is a name, or a function of the tensors (output, target). With several
    outputs the losses are summed, each times its entry in `loss_weights`, and a dict by output name
    gives each its own. `seed` fixes the shuffling and the random draws of the layers.

    `updater` is the optimizer with its state, and `history` holds the scores of the latest `fit`.
    """

    _settable = "history"
    _fixed: ClassVar = {
        "model updater": _ANOTHER,
        "epochs steps": "It counts what was done. To train for longer, pass epochs= to fit",
    }
    _elsewhere: ClassVar = {
        "lr learning_rate": "Write trainer.rate = 1e-4",
        "loss loss_weights metrics optimizer": _ANOTHER,
        "batch_size validation shuffle sample_weight class_weight callbacks steps_per_epoch "
        "truncate workers parallel progress": "It is an argument of fit",
        "skipped": "trainer.updater.skipped counts the steps that were skipped",
        "stop_training should_stop": "Write trainer.stop()",
    }

    def __init__(
        self,
        model: Model,
        loss: Losses,
        optimizer: Optimizer | str = "adam",
        *,
        metrics: Metrics = (),
        loss_weights: Mapping[str, float] | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise UsageError(f"A trainer needs an nk.Model or nk.Sequential, but got {model!r}.")
        if not isinstance(optimizer, Optimizer | str):
            raise UsageError(
                f"optimizer is a chain, such as nk.optim.adam(1e-3), but got {optimizer!r}. A "
                "capitalized plugin is only one stage, as in Optimizer(Adam(), LearningRate(1e-3))."
            )
        if isinstance(optimizer, str):
            optimizer = look_up("optimizer", optimizer, recipes.NAMED)()
        self.model, self._seed, self.history = model, checked_seed(seed), History()
        self._objective = Objective(model._output_types, loss, metrics, loss_weights)
        self._objective.check(model._training_outputs)
        self.updater = optimizer.bind(model)
        self._position = Position(self._objective.scores)
        self._notes: dict[str, dict[str, Array]] = {}
        """What the built-in callbacks remember. It is saved with the trainer."""
        self._truncate: int | None = None
        """The default of `fit`, which a trainer from a DL4J file may bring along."""
        self._prepare()

    def _prepare(self) -> None:
        """Make what belongs to this process, and so to no pickle or copy."""
        parts = self.model, self._objective, self.updater, self._position, self.seed
        self._programs, self._stopping = Programs(*parts), False
        self._stride = 1
        """The steps since callbacks were last called. Workers that average take several."""
        self._steps = self._position.steps.cell
        self._feed = Intake(self.model, self._objective.targets, self._objective._positions)
        self._teaching = Teaching(self._feed, self._steps.item)

    def __getstate__(self) -> dict[str, Any]:
        own = "_programs", "_feed", "_teaching", "_steps"
        return {key: x for key, x in vars(self).items() if key not in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._prepare()

    @property
    def steps(self) -> int:
        """The number of steps taken so far, by `step` and `fit`."""
        return int(self._steps.item())

    @property
    def epochs(self) -> int:
        """The number of epochs finished so far."""
        return self._position.epoch.finished

    @property
    def seed(self) -> int:
        """It fixes the shuffling and the layers' draws. Another holds from the next call on."""
        return self._seed

    @seed.setter
    def seed(self, value: int | None) -> None:
        self._seed = checked_seed(value)
        self._prepare()

    @property
    def rate(self) -> float:
        """The learning rate. Setting it never recompiles."""
        return self.updater.rate

    @rate.setter
    def rate(self, value: float) -> None:
        self.updater.rate = value

    def step(self, x: Any, y: Any, sample_weight: Any = None) -> float:
        """Make one update on a batch, and give the loss before it."""
        teaching = self._teaching
        try:
            batch = teaching.batch(x, y, sample_weight)
            step = self._programs.update.step_for(batch)
            step.calls = self._steps.item()
            teaching.look_at(batch)
            return float(step(*batch))
        except Exception:
            teaching.step_failed()
            raise

    def gradients(self, x: Any, y: Any, sample_weight: Any = None) -> dict[str, Array]:
        """The gradient that `step` would use, for each weight not frozen. Changes nothing."""
        batch = self._feed.batch(x, y, sample_weight)
        step = self._programs.gradients.step_for(batch)
        step.calls = self.steps
        return dict(step(*batch))

    def explain(self, x: Any, y: Any, sample_weight: Any = None) -> Explanation:
        """The kernels that `step` runs on this batch, with the time in each. Changes nothing."""
        batch = self._feed.batch(x, y, sample_weight)
        return self._programs.update.step_for(batch).explain(*batch)

    def evaluate(
        self, x: Any, y: Any = None, *, batch_size: int | None = None, sample_weight: Any = None
    ) -> dict[str, float]:
        """The loss and the metrics over arrays or an iterable of batches. Changes nothing."""
        source = source_of(self._feed, (x, y, sample_weight), batch_size, self._feed.scoring_size)
        return self._programs.evaluate(source.batches())

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int = 1,
        batch_size: int | None = None,
        validation: Any = None,
        shuffle: bool = True,
        sample_weight: Any = None,
        class_weight: ClassWeight | None = None,
        callbacks: Callbacks | None = None,
        steps_per_epoch: int | None = None,
        truncate: int | None = None,
        workers: int = 1,
        parallel: DataParallel | bool | None = None,
        progress: bool = True,
    ) -> History:
        """Train for `epochs` more epochs. One that was broken off is finished as the first.

        Arrays are shuffled and cut into batches of 32, or of `batch_size`. Without y, x is an
        iterable of (x, y) or (x, y, sample_weight), and `steps_per_epoch` may end its epochs.
        `validation` is (x, y), such an iterable, or the share of the rows to hold out, which
        never has one that the model was trained on.
        `class_weight` is "balanced", or weights by class number, for the training loss.
        `truncate` makes an update after every so many steps along T, and carries the state on.
        `workers` threads update the weights at once, in an order that does not repeat.
        Under torchrun the processes train together, as `parallel` says, unless it is False.

        An epoch's training scores cover its examples, each as it was seen before its update.
        """
        settings = chosen(parallel)
        with (settings and settings._join()) or nullcontext() as group:
            request = Request(
                (x, y, sample_weight),
                whole_number("epochs", epochs, 0),
                batch_size,
                validation,
                true_or_false("shuffle", shuffle),
                class_weight,
                in_running_order(callbacks),
                steps_per_epoch,
                self._truncate if truncate is None else whole_number("truncate", truncate),
                whole_number("workers", workers),
                progress,
            )
            if settings and group:
                from netkiln.training.parallel.fitting import fit_together

                with self._teaching.fitting():
                    return fit_together(self, request, settings, group)
        with self._teaching.fitting():
            return self._fit_alone(request)

    def _fit_alone(self, request: Request) -> History:
        feed = self._teaching
        training, held_out = request.split(feed, request.whole(feed, self.seed))
        weights, callbacks = self._class_weights(request.class_weight, training), request.callbacks
        fit = Fit(self, training, held_out, weights, callbacks, request.truncate, request.workers)
        return fit.run(request.epochs, request.progress)

    def stop(self) -> None:
        """End the running `fit` before its next step. Call it from a callback or another thread."""
        self._stopping = True

    def save(self, path: PathLike) -> None:
        """Write all that the run needs to go on bit for bit. `nk.load` opens it as a model."""
        save_trainer(self, path)

    @classmethod
    def load(
        cls, path: PathLike, *, loss: Losses | None = None, metrics: Metrics | None = None
    ) -> Self:
        """The trainer that `save` wrote, or that of a DL4J zip.

        A file holds no code, so pass your own functions again.
        """
        return load_trainer(cls, path, loss, metrics)

    def _has_passed(self, interval: int) -> bool:
        """Whether the count of steps has just reached a multiple of the interval."""
        return self.steps % interval < self._stride

    def _class_weights(
        self,
        given: ClassWeight | None,
        source: Source,
        pooled: Callable[[Array], Array] = np.asarray,
    ) -> dict[int, Array]:
        def count(target: int) -> Array:
            if source.keeps_position:
                raise UsageError(
                    'class_weight="balanced" must first count the classes, which would use up an '
                    "iterator. Give the weights as numbers."
                )
            return pooled(self._programs.class_counts(target, filter(None, source.batches())))

        return tables(given, self._objective.targets, self._objective.classes(), count)
