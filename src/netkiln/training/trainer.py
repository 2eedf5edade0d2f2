"""`Trainer`: a model, a loss and an optimizer, compiled into one step."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, ClassVar, Self

from netkiln.errors import UsageError
from netkiln.graph.model import Model
from netkiln.graph.network import network_of
from netkiln.ir.graph import Array
from netkiln.jit.step import Explanation, checked_seed
from netkiln.optim import recipes
from netkiln.optim.chain import Optimizer
from netkiln.optim.settings import Settings
from netkiln.optim.updater import binding_of
from netkiln.support.arguments import look_up, true_or_false, whole_number
from netkiln.support.attributes import Guarded
from netkiln.support.disk import PathLike
from netkiln.training.dispatch import dispatcher_for
from netkiln.training.fit import Fit
from netkiln.training.history import History
from netkiln.training.hooks import Callbacks, in_running_order
from netkiln.training.norms import Norms
from netkiln.training.objective import ClassWeight, Losses, Metrics, Objective
from netkiln.training.parallel.settings import DataParallel, chosen, group_for
from netkiln.training.programs import Programs
from netkiln.training.saving import load_trainer, save_trainer
from netkiln.training.sources import FitOptions, data_of, source_of, validation_of
from netkiln.training.state import TrainState

_ANOTHER = "Make another nk.Trainer(model, loss, optimizer). The model keeps what it has learned"


class Trainer(Guarded):
    """Trains a model in place.

    `updater` is the optimizer with its state, and `history` holds the scores of the latest `fit`.

    Args:
        model: An `nk.Model` or `nk.Sequential`.
        loss, metrics: Names, or functions of (output, target). A dict gives each output its own.
            Losses that layers add always count. With None they alone do, and there is no y.
        optimizer: A chain of `nk.optim`, or the name of one.
        loss_weights: A factor for each loss in their sum, by output or added name. None is 1.
        seed: Fixes the shuffling and the random draws of the layers. None takes a fresh one.

    >>> trainer = nk.Trainer(nk.Sequential(nk.Input(C=4), nk.Dense(1)), "mse")
    >>> history = trainer.fit(np.ones((64, 4)), np.ones(64), epochs=3, progress=False)
    >>> len(history["loss"]), trainer.steps
    (3, 6)
    """

    _settable = "history"
    _fixed: ClassVar = {
        "model updater": _ANOTHER,
        "settings": "Write trainer.settings[name] = number",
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
        loss: Losses | None = None,
        optimizer: Optimizer | str = "adam",
        *,
        metrics: Metrics = (),
        loss_weights: Mapping[str, float] | None = None,
        seed: int | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise UsageError(f"A trainer needs an nk.Model or nk.Sequential, but got {model!r}.")
        if type(model).__call__ is not Model.__call__:
            raise UsageError(
                f"{type(model).__name__} has a __call__ of its own, which training and predict "
                "would pass by. Put that code in forward(self, scope, *inputs), or in a layer."
            )
        if not isinstance(optimizer, Optimizer | str):
            raise UsageError(
                f"optimizer is a chain, such as nk.optim.adam(1e-3), but got {optimizer!r}. A "
                "capitalized plugin is only one stage, as in Optimizer(Adam(), LearningRate(1e-3))."
            )
        if isinstance(optimizer, str):
            optimizer = look_up("optimizer", optimizer, recipes.NAMED)()
        seed, network = checked_seed(seed), network_of(model)
        objective = Objective(network, loss, metrics, loss_weights)
        self.model, self.history = model, History()
        own = {name: x.fresh() for name, x in network.store.settings_by_name().items()}
        trainable: dict[str, Any] = {"": network.store, **own, **objective.settings}
        self.updater = optimizer.bind(trainable)
        binding_of(self.updater).expect_means(len(objective.loss_scores))
        self._state = TrainState(model, objective, self.updater, seed)
        self._make_programs()

    def __getstate__(self) -> dict[str, Any]:
        return {key: x for key, x in vars(self).items() if key not in ("_programs", "_norms")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_programs()

    @property
    def steps(self) -> int:
        """The number of steps taken so far, by `step` and `fit`."""
        return int(self._state.steps.cell.item())

    @property
    def epochs(self) -> int:
        """The number of epochs finished so far."""
        return self._state.epoch.finished

    @property
    def seed(self) -> int:
        """It fixes the shuffling and the layers' draws. Another holds from the next call on."""
        return self._state.seed

    @seed.setter
    def seed(self, value: int | None) -> None:
        self._state.seed = checked_seed(value)
        self._seeded_programs()

    @property
    def rate(self) -> float:
        """The learning rate. Setting it never recompiles."""
        return self.updater.rate

    @rate.setter
    def rate(self, value: float) -> None:
        self.updater.rate = value

    @property
    def settings(self) -> Settings:
        """Penalties, clip limits, dropout rates and loss weights. Assigning never recompiles."""
        return self.updater.settings

    def step(self, x: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Make one update on a batch, and give the loss before it.

        Args:
            x, y, sample_weight: The inputs, the targets, and any weight of each row or step.
        """
        feed, update = self._programs.training_feed, self._programs.update
        try:
            batch = feed.batch(x, y, sample_weight)
            if feed.until_sample:  # the first test of `sample`, less a Python call
                feed.until_sample -= 1
            else:
                feed.sample(batch)
            step = update.unweighted if sample_weight is None else update.step_for(batch)
            if not self._norms.all:
                return float(step.run(batch))
            self._norms.refuse_lone_rows(batch)
            loss = float(step.run(batch))
            self._norms.catch_up([batch])
            return loss
        except Exception:
            feed.step_failed()
            raise

    def gradients(self, x: Any, y: Any = None, sample_weight: Any = None) -> dict[str, Array]:
        """The gradient that `step` would use, for each weight not frozen. Changes nothing.

        Args:
            x, y, sample_weight: As for `step`.
        """
        batch = self._programs.feed.batch(x, y, sample_weight)
        return dict(self._programs.compiled(Programs.gradients).step_for(batch).run(batch))

    def explain(self, x: Any, y: Any = None, sample_weight: Any = None) -> Explanation:
        """The kernels that `step` runs on this batch, with the time in each. Changes nothing.

        Args:
            x, y, sample_weight: As for `step`.
        """
        batch = self._programs.feed.batch(x, y, sample_weight)
        return self._programs.update.step_for(batch).explain(batch)

    def evaluate(
        self, x: Any, y: Any = None, *, batch_size: int | None = None, sample_weight: Any = None
    ) -> dict[str, float]:
        """The loss and the metrics over arrays or an iterable of batches. Changes nothing.

        Args:
            x, y, sample_weight: As for `fit`.
            batch_size: The rows to score at a time. None is 256, or all if they affect each other.
        """
        feed = self._programs.feed
        source = source_of(feed, data_of(feed, x, y, sample_weight), batch_size, feed.scoring_size)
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

        An epoch's training scores cover its examples, each as it was seen before its update.

        Args:
            x, y, sample_weight: Arrays. Without y, x is an iterable of (x, y) or (x, y, weights).
            epochs, steps_per_epoch: How long to train. The latter ends an iterable's epochs.
            batch_size, shuffle: How arrays are cut into batches. None is 32 rows.
            validation: (x, y), an iterable, or a share of the rows, of those never trained on.
            class_weight: "balanced", or weights by class number, for the training loss.
            callbacks: Objects of `nk.callbacks`, or functions of (trainer, scores) for each epoch.
            truncate: Update after every so many steps along T, and carry the state on.
            workers: Threads that update the weights at once, in an order that does not repeat.
            parallel: How processes share the work. With None they do under torchrun.
            progress: Whether to show a bar on a terminal or in a notebook.
        """
        settings, state = chosen(parallel), self._state
        with group_for(settings) or nullcontext() as group:
            options = FitOptions(
                data_of(self._programs.feed, x, y, sample_weight),
                whole_number("epochs", epochs, 0),
                batch_size,
                validation_of(self._programs.feed, validation),
                true_or_false("shuffle", shuffle),
                class_weight,
                in_running_order(callbacks),
                steps_per_epoch,
                state.truncate if truncate is None else whole_number("truncate", truncate),
                whole_number("workers", workers),
                progress,
            )
            if settings and group:
                from netkiln.training.parallel.rounds import rounds_for, start_alike

                start_alike(state, options, settings, group)
                dispatcher = rounds_for(self._seeded_programs(), options, settings, group)
            else:
                dispatcher = dispatcher_for(self._seeded_programs(), options)
            with self._programs.training_feed.fitting():
                return Fit(self, dispatcher).run()

    def stop(self) -> None:
        """End the running `fit`: from a callback before its next step, from a thread soon after."""
        self._state.stopping = True

    def save(self, path: PathLike) -> None:
        """Write to `path` all that it takes to go on bit for bit. `nk.load` opens its model."""
        save_trainer(self._state, path)

    @classmethod
    def load(
        cls, path: PathLike, *, loss: Losses | None = None, metrics: Metrics | None = None
    ) -> Self:
        """The trainer that `save` wrote, or that of a DL4J zip.

        Args:
            path: The file.
            loss, metrics: Your own functions again, as a file holds no code. None is as saved.
        """
        return load_trainer(cls, state_of, path, loss, metrics)

    def _make_programs(self) -> None:
        self._programs = Programs(self._state)
        self._norms = Norms(self._programs)

    def _seeded_programs(self) -> Programs:
        """New ones if the seed has changed, as it may when another worker's state is taken over."""
        if self._programs.seed != self._state.seed:
            self._make_programs()
        return self._programs


def state_of(trainer: Trainer) -> TrainState:
    """The library's own view of a trainer."""
    return trainer._state  # noqa: SLF001


def programs_of(trainer: Trainer) -> Programs:
    return trainer._programs  # noqa: SLF001
