"""What all agents share: their settings, the learning loop, and the methods that users call."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np

from netkiln import ops
from netkiln.errors import ShapeError, UsageError
from netkiln.files import save
from netkiln.graph.model import Model
from netkiln.ir.graph import Array
from netkiln.jit.step import Step, checked_seed
from netkiln.module.layer import Layer, checked_layer
from netkiln.optim import Optimizer, Updater
from netkiln.rl.actions import Actions
from netkiln.rl.curve import LearningCurve, progress_bar
from netkiln.rl.environments import End
from netkiln.rl.evaluation import play
from netkiln.rl.layers import DenseMiddleware, VectorEmbedder
from netkiln.rl.networks import Embedders, Layouts, Trunk
from netkiln.rl.saving import KnownSpaces, recipe_of
from netkiln.rl.spaces import checked
from netkiln.rl.steps import Runner, compiled
from netkiln.rl.task import EnvPool
from netkiln.support.arguments import look_up, real_number, true_or_false, whole_number
from netkiln.tensor.core import Tensor

EVALUATION_SEED = 2**31  # training draws its seeds below it


@dataclass(eq=False, repr=False)
class Agent:
    """The base of the agents, with the settings that all of them take. They are fixed once made.

    Args:
        env: A Gymnasium id, a function that makes an environment, or one; a vector one will do.
        seed: Fixes the weights, the environments and all draws. None draws one.
        envs: How many copies of the environment run side by side. None is the agent's usual number.
        gamma, rate: The discount, and the learning rate.
        anneal: Whether the rate falls to zero over each `learn`.
        optimizer, heads: Replace the agent's chain with its `rate`, and its heads by name.
        embedders, merge, middleware, layout: As for `network`. None suits the observations.
    """

    _usual_envs: ClassVar[int] = 1
    _usual_middleware: ClassVar[Layer] = DenseMiddleware([64, 64])
    _squashes: ClassVar[bool] = False
    _fixed = frozenset[str]()

    env: Any
    _: KW_ONLY
    seed: int | None = None
    envs: int | None = None
    gamma: float = 0.99
    rate: float = 1e-3
    anneal: bool = True
    optimizer: Optimizer | None = None
    embedders: Embedders = None
    merge: Layer | None = None
    middleware: Layer | None = None
    heads: Mapping[str, Layer] | None = None
    layout: Layouts = None

    def __post_init__(self) -> None:
        self.seed = checked_seed(None) if self.seed is None else whole_number("seed", self.seed, 0)
        self._rng = np.random.default_rng(self.seed)
        self._check(fractions="gamma", positive="rate", counts="" if self.envs is None else "envs")
        for setting in fields(self):
            if setting.type == "bool":
                true_or_false(setting.name, getattr(self, setting.name))
        self.steps, self.curve = 0, LearningCurve()
        spaces, self.env = self.env if isinstance(self.env, KnownSpaces) else (None, self.env)
        self._task = EnvPool(self.env, self.envs, self._usual_envs, spaces)
        self._spaces = self._task.spaces
        self._actions = Actions(replace(self._spaces.action, squashed=self._squashes))
        self._has_images = any(field.is_image for field in self._spaces.fields)
        middleware = DenseMiddleware() if self._has_images else self._usual_middleware
        self._plan = Trunk.of(
            self._spaces.fields,
            self.embedders,
            lambda: VectorEmbedder("empty"),
            self.merge,
            middleware if self.middleware is None else self.middleware,
            self.layout,
        )
        self._updaters: dict[str, Updater] = {}
        self._full_rates: dict[Updater, float] = {}
        self._steps: dict[str, Step] = {}
        self.network: Model
        self._runner: Runner
        self._build()
        self._choose_best = self._chooser("best", explore=False)
        self._choose_any = self._chooser("any", explore=True)
        self._policy: Model | None = None
        self._memory = self._runner.first_states(1)
        built_in = next(x for x in type(self).__mro__ if x.__module__.startswith("netkiln."))
        self._fixed = frozenset(x.name for x in fields(built_in))

    def __setattr__(self, name: str, value: Any) -> None:
        name = "rate" if name in ("lr", "learning_rate") else name
        if name in self._fixed:
            raise UsageError(
                f"{name} is fixed once the agent is made, as its steps are compiled with their "
                f"settings. Pass {name}= to {type(self).__name__}."
            )
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.env!r}, seed={self.seed})"

    def learn(
        self,
        steps: int,
        *,
        callbacks: Iterable[Callable[[Self], object]] = (),
        every: int = 1000,
        progress: bool = True,
    ) -> LearningCurve:
        """Train for `steps` more steps, counted over all environments, and give `agent.curve`.

        Args:
            steps, progress: How many more, and whether to show a progress bar.
            callbacks, every: Each is called with the agent between updates, about every so many
                steps and at the end. It may evaluate, save or `stop` it.
        """
        start, end = self.steps, self.steps + whole_number("steps", steps, 0)
        due = start + whole_number("every", every)
        callbacks = [callbacks] if callable(callbacks) else list(callbacks)
        if not all(map(callable, callbacks)):
            raise UsageError(f"Callbacks are functions of the agent, but got {callbacks!r}.")
        self._is_stopped = False
        try:
            with progress_bar(progress, steps, self.curve) as show:
                while self.steps < end and not self._is_stopped:
                    for updater, rate in self._full_rates.items():
                        updater.rate = rate * ((end - self.steps) / steps)
                    self._advance(end - self.steps)
                    show(self.steps - start)
                    if self.steps >= min(due, end):
                        due = self.steps + every - (self.steps - start) % every
                        for callback in callbacks:
                            callback(self)
        except BaseException:
            self._task.abandon()  # environments may have stopped halfway through a step
            raise
        return self.curve

    def stop(self) -> None:
        """From a callback, end the running `learn`."""
        self._is_stopped = True

    def act(self, observation: Any, *, explore: bool = False) -> Any:
        """The best action for one observation, or with `explore` one drawn as in training.

        A recurrent agent remembers what it has seen: call `reset` before each episode.
        """
        batch = [checked(x, x.pick(observation), ())[None] for x in self._spaces.fields]
        choose = self._choose_any if explore else self._choose_best
        rows, *self._memory = choose(*self._runner.one_step(batch, self._memory))
        return self._actions.in_space(rows)[0]

    def reset(self) -> None:
        """Have `act` forget the episode so far."""
        self._memory = self._runner.first_states(1)

    def evaluate(self, episodes: int = 10, *, env: Any = None, seed: int | None = None) -> Array:
        """The returns of whole episodes of best actions.

        Args:
            episodes, env: How many to play, and where. None is the agent's task. They must end.
            seed: Fixes their first states. With None each call starts from the same ones.
        """
        whole_number("episodes", episodes)
        seed = EVALUATION_SEED if seed is None else whole_number("seed", seed, 0)
        with self._task.testing(env) as environments:
            environments.reset(seed)
            return play(environments, self._choose_best, self._runner, self._actions, episodes)

    @property
    def policy(self) -> Model:
        """A model from observations to best actions, on the agent's own weights."""
        if self._policy is None:
            inputs = self._plan.inputs()
            outputs = self.network(*inputs.values())
            self._policy = Model(inputs, self._actions.best(self._for_acting(outputs)), seed=0)
        return self._policy

    def save(self, path: str | os.PathLike[str], *, replay: bool = False) -> None:
        """Write the agent to a path for `nk.rl.load`, on request with its replay."""
        recipe = {"agent": recipe_of(self, self._spaces)}
        arrays = self._replay_arrays() if replay else {}
        save(recipe | self._objects() | self._progress() | arrays, path, format="nk")

    def close(self) -> None:
        """Close the environments. An id or a function makes new ones when they are next needed."""
        self._task.close()

    # What an algorithm defines.

    def _build(self) -> None:
        """Check the settings, and make the network, the updaters and the compiled steps."""
        raise UsageError("Agent is only a base. Choose DQN, PPO, SAC, A2C or A3C.")

    def _action(self, output: Tensor, explore: bool) -> Tensor:
        distribution = self._actions.distribution(output)
        return distribution.sample() if explore else distribution.mode()

    def _advance(self, most: int) -> None:
        """Act and update for a short while, and for no more than about `most` steps."""
        raise NotImplementedError

    def _objects(self) -> dict[str, Any]:
        """What `nk.restore` sets in place."""
        updaters = {f"optimizer.{name}": x for name, x in self._updaters.items()}
        steps = {f"step.{name}": x for name, x in self._steps.items()}
        return {"network": self.network, "generator": self._rng, **updaters, **steps}

    def _progress(self) -> dict[str, Any]:
        """The values that `_resume` is given."""
        curve = {f"curve.{name}": np.array(x) for name, x in vars(self.curve).items()}
        return {"steps": self.steps, **curve}

    def _replay_arrays(self) -> dict[str, Array]:
        raise UsageError(f"{type(self).__name__} has no replay. Leave out replay=True.")

    def _resume(self, values: Mapping[str, Any]) -> None:
        self.steps = whole_number("The number of steps", values["steps"], 0)
        self.curve = LearningCurve(*(values[f"curve.{x}"].tolist() for x in vars(self.curve)))

    # What an algorithm uses.

    def _check(self, *, counts: str = "", fractions: str = "", positive: str = "") -> None:
        for name in counts.split():
            whole_number(name, getattr(self, name))
        for name in [*fractions.split(), *positive.split()]:
            if real_number(name, value := getattr(self, name), 0) > 1 and name in fractions.split():
                raise UsageError(f"{name} must lie between 0 and 1, but is {value!r}.")

    def _next_seed(self) -> int:
        return int(self._rng.integers(EVALUATION_SEED))

    def _chosen_heads(self, **usual: Layer) -> dict[str, Layer]:
        if not isinstance(self.heads, Mapping | None):
            raise UsageError(f"heads is a dict by the names {list(usual)}, not {self.heads!r}.")
        for name, head in (self.heads or {}).items():
            look_up("head", name, usual)
            usual[name] = checked_layer(head)
        return usual

    def _adopt(self, network: Model) -> None:
        """Act by this network."""
        self.network, self._runner = network, Runner(network, self._plan)
        output = self._for_acting(network.outputs).type
        if output.sizes.get("C") != self._actions.outputs:
            raise ShapeError(f"The head must give C={self._actions.outputs}, but gives {output}.")

    def _bind(self, name: str, weights: Any, usual: Optimizer, concurrent: bool = False) -> Updater:
        if not isinstance(self.optimizer, Optimizer | None):
            raise UsageError(
                f"optimizer is a chain such as nk.optim.adam(1e-3), not {self.optimizer!r}."
            )
        optimizer = usual if self.optimizer is None else self.optimizer
        updater = self._updaters[name] = optimizer.bind(weights, concurrent=concurrent)
        if self.anneal:
            try:
                self._full_rates[updater] = updater.rate
            except UsageError:
                raise UsageError(
                    f"anneal needs one LearningRate in the chain {optimizer}. Pass anneal=False."
                ) from None
        return updater

    def _compile(self, name: str, function: Callable[..., Any], *axes: str) -> Step:
        self._steps[name] = compiled(function, *axes, seed=self._next_seed())
        return self._steps[name]

    def _check_loss(self, loss: Tensor) -> Tensor:
        message = "The loss is {loss}, so the update was dropped. Lower the rate, or scale down "
        ops.check(ops.isfinite(loss), message + "the rewards and observations.", loss=loss)
        return loss

    def _check_value(self, name: str, network: Model, output: str) -> None:
        found = network.outputs[output].type
        if set(found.axes) - {"N", "T"}:
            raise ShapeError(
                f"The head {name!r} must give one value for each example, without the axis C, as "
                f"ValueHead does, but gives {found}."
            )

    def _record(self, ends: Sequence[End], steps: int) -> None:
        for end in ends:
            self.curve.steps.append(steps)
            self.curve.returns.append(end.score)
            self.curve.lengths.append(end.length)

    def _for_acting(self, outputs: Any) -> Any:
        return outputs["policy"] if isinstance(outputs, Mapping) else outputs

    def _chooser(self, name: str, explore: bool) -> Step:
        def choose(*seen: Tensor) -> list[Tensor]:
            outputs, states = self._runner(seen)
            output = self._for_acting(outputs)
            return [self._action(output.merge(N="N T") if states else output, explore), *states]

        return self._compile(name, choose, *self._runner.arguments)
