"""What all agents share: their settings, the methods that users call, and the hooks."""

import functools
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np

from netkiln.checkpoint.variables import arrays_of, prefixed, under
from netkiln.errors import UsageError
from netkiln.files import save
from netkiln.graph.model import Model
from netkiln.ir.graph import Array
from netkiln.jit.step import checked_seed
from netkiln.module.layer import Layer
from netkiln.optim import Optimizer
from netkiln.rl import imitation, recordings, sharing
from netkiln.rl.actions import Actions
from netkiln.rl.actors import Actor
from netkiln.rl.batches import EnvBatch, OnTensors
from netkiln.rl.changes import WeightWatch
from netkiln.rl.curve import LearningCurve
from netkiln.rl.distributions import Categorical, Gaussian
from netkiln.rl.layers import DenseMiddleware, ValueHead, VectorEmbedder
from netkiln.rl.loops import Collector, Loop, NativeLoop, PythonLoop
from netkiln.rl.networks import Embedders, Heads, Layouts, Trunk, is_small_image
from netkiln.rl.noise import Noise
from netkiln.rl.optimizers import Optimizers
from netkiln.rl.players import Player
from netkiln.rl.replay import Replay, ring_of
from netkiln.rl.run import Advance, Run
from netkiln.rl.saving import KnownSpaces, parts_in, recipe_of, restored
from netkiln.rl.settings import Flag, Scheduled, Share
from netkiln.rl.task import EnvPool
from netkiln.rl.transitions import Transition, put_back
from netkiln.support.arguments import Count, NonNegative, check_rules, whole_number
from netkiln.tensor.core import Tensor
from netkiln.tensor.trace import is_tracing
from netkiln.tensor.variables import Variable
from netkiln.training.history import History

EVALUATION_SEED = 2**31  # training draws its seeds below it
LONGEST_EPISODE = 10_000
USUAL_PARTS = {"network", "target", "critics", "targets", "log_temperature"}
"""In a file, what else `build` makes has "own." before its name, so that any name will do."""


@dataclass(eq=False, repr=False)
class Agent:
    """The base of the agents, with the settings that all of them take. They are fixed once made.

    Args:
        env: A Gymnasium id, a function that makes an environment, or one; a vector one will do.
            Or an `Environment` on tensors, or a list of them. Or just (observations, actions),
            two spaces, to learn from recordings.
        env_kwargs: The arguments for the id or the function.
        seed: Fixes the weights, the environments and all draws. None draws one.
        envs: How many copies of the environment run side by side. None is the agent's usual number.
        gamma, rate: The discount, and the learning rate. None is that of the optimizer.
        anneal: Whether the rate falls to zero over the run.
        persistence: The most steps for which a draw of exploration lasts. 1 is white noise.
        masks: Whether to heed masks of allowed actions. With None it does if there are any.
        optimizer, heads: Replace the agent's chain, and its heads by name.
        embedders, merge, middleware, layout: As for `network`. None suits the observations.
    """

    _usual_envs: ClassVar[int] = 1
    _usual_rate: ClassVar[float | None] = None
    _usual_middleware: ClassVar[Layer] = DenseMiddleware([64, 64])
    _squashes: ClassVar[bool] = False
    _is_concurrent: ClassVar[bool] = False
    _fixed = frozenset[str]()

    env: Any
    _: KW_ONLY
    env_kwargs: Mapping[str, Any] | None = None
    seed: int | None = None
    envs: Count | None = None
    gamma: Share = 0.99
    rate: NonNegative | None = None
    anneal: Flag = True
    persistence: Count = 1
    masks: Flag | None = None
    optimizer: Optimizer | None = None
    embedders: Embedders = None
    merge: Layer | None = None
    middleware: Layer | None = None
    heads: Mapping[str, Layer] | None = None
    layout: Layouts = None

    def __post_init__(self) -> None:
        self.seed = checked_seed(None) if self.seed is None else whole_number("seed", self.seed, 0)
        check_rules(self)
        rate = self._usual_rate if self.rate is None and self.optimizer is None else self.rate
        self._optimizers = Optimizers(self.optimizer, rate, self.anneal, self._is_concurrent)
        self._seed, self._rng = self.seed, np.random.default_rng(self.seed)
        self._run, self._heads = Run(self.seed), Heads(self.heads)
        self._clock = self._run.clock
        spaces, self.env = self.env if isinstance(self.env, KnownSpaces) else (None, self.env)
        self._task = EnvPool(self.env, self.env_kwargs, self.envs, self._usual_envs, spaces)
        self._spaces, best = self._task.spaces, self._task.spaces.action
        self._actions = Actions(replace(best, squashed=self._squashes and not best.is_discrete))
        self._has_images = any(field.is_image for field in self._spaces.fields)
        self._plan = self._trunk()
        self._targets: list[tuple[Model, Model]] = []
        self._has_masks = self.masks if best.is_discrete else False
        self._loop: Loop | None = None
        self._kept: dict[str, Array] = {}
        """Saved arrays of the loop, which wait until the environments are open."""
        self._prepare()
        self._build()
        self._actor = Actor(self.network, self._plan, self._actions)
        self._player = Player(self._actor, self.explore, self._next_seed())
        self._watch = WeightWatch(self.network, self._targets)
        built_in = next(x for x in type(self).__mro__ if x.__module__.startswith("netkiln."))
        self._fixed = frozenset(x.name for x in fields(built_in))

    def __setattr__(self, name: str, value: Any) -> None:
        is_rate = name in ("lr", "learning_rate") and name not in self.__dataclass_fields__
        if (setting := "rate" if is_rate else name) in self._fixed:
            raise UsageError(
                f"{setting} is fixed once the agent is made, as its steps are compiled with their "
                f"settings. Pass {setting}= to {type(self).__name__}, or to nk.rl.load."
            )
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.env!r}, seed={self.seed})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the agent's file with its replay, and its environment."""
        with tempfile.TemporaryDirectory() as folder:
            self._write(path := Path(folder) / "agent.nk", self._replay_arrays())
            return _unpickled, (type(self), path.read_bytes(), self.env, self.env_kwargs)

    # What users call.

    @property
    def steps(self) -> int:
        """The steps of training so far, over all environments. In a traced method, a tensor."""
        return cast(int, self._clock.steps.value) if is_tracing() else self._run.steps

    @property
    def curve(self) -> LearningCurve:
        """The episodes and the signals of training so far."""
        return self._run.curve

    def learn(
        self,
        steps: int,
        *,
        total: int | None = None,
        data: Mapping[str, Any] | None = None,
        callbacks: Iterable[Callable[[Self], object]] = (),
        every: int = 1000,
        progress: bool = True,
    ) -> LearningCurve:
        """Train for `steps` more steps, counted over all environments, and give `agent.curve`.

        Args:
            steps, progress: How many more, and whether to show a progress bar. 0 only compiles.
            total: The steps of the whole run, which schedules span. None goes by the calls so far.
            data: Recorded transitions to learn from, with one update a step and no environment.
            callbacks, every: Each is called with the agent between updates, about every so many
                steps and at the end. It may evaluate, save or `stop` it.
        """
        if self._run.is_going:
            raise UsageError("This agent is learning already. Call learn once that has ended.")
        advance = self._advance if data is None else self._offline(data)
        self._notice_new_weights()
        try:
            self._run.go(self, advance, steps, total, callbacks, every, progress)
        except BaseException:
            self._task.abandon()  # environments may have stopped halfway through a step
            raise
        finally:
            self._watch.accept()
        return self.curve

    def imitate(
        self,
        observations: Any,
        actions: Any,
        *,
        epochs: int | None = None,
        rate: float = 3e-3,
        batch_size: int = 64,
        progress: bool = True,
    ) -> History:
        """Behaviour cloning: fit the policy to recorded actions, and give the history of that fit.

        Args:
            observations, actions: A row for each step, as the environment gave and took them. A
                recurrent agent takes lists of episodes.
            epochs: The passes over them. None makes about 5,000 updates, and at least 10 passes.
            rate, batch_size, progress: As for a `Trainer`. The rate falls to zero.
        """
        shown = imitation.Demonstrations(self._actor, observations, actions)
        fit = shown.fitting(epochs, rate, batch_size, self._next_seed())
        self._notice_new_weights()
        self._before_imitating(shown.rows())
        return fit(progress=progress)

    def stop(self) -> None:
        """From a callback, end the running `learn`."""
        self._run.is_stopped = True

    def is_due(self, every: int) -> bool:
        """Whether a callback's call is its last, or the first after a multiple of `every` steps."""
        return self._run.is_due(every)

    def act(self, observation: Any, *, explore: bool = False, mask: Any = None) -> Any:
        """The best action for one observation, or the actions for a batch of them.

        A recurrent agent remembers what it has seen: call `reset` before each episode.

        Args:
            observation, explore: With `explore`, an action is drawn as late in training.
            mask: Which actions are allowed. An agent that was trained with masks needs it.
        """
        if mask is None and self._has_masks:
            raise UsageError(
                "This agent was trained with action masks, so it never learned to avoid forbidden "
                'actions. Pass mask=info["action_mask"], or make the agent with masks=False.'
            )
        return self._player.act(observation, explore, mask)

    def reset(self, where: Any = None) -> None:
        """Have `act` forget the episode so far or, of a batch, those `where` a flag is true."""
        self._player.forget(where)

    def evaluate(
        self,
        episodes: int = 10,
        *,
        env: Any = None,
        seed: int | None = None,
        explore: bool = False,
        max_steps: int | None = None,
    ) -> Array:
        """The returns of whole episodes of best actions, or with `explore` of drawn ones.

        Args:
            episodes, env, explore: How many to play, and where. None is the agent's task.
            seed: Fixes their first states. With None each call starts from the same ones.
            max_steps: Where an episode is cut, with a warning. None leaves that to the time limit;
                without one it is 10,000 steps, or twice the longest episode of training.
        """
        whole_number("episodes", episodes)
        whole_number("max_steps", 1 if max_steps is None else max_steps)
        first = EVALUATION_SEED if seed is None else whole_number("seed", seed, 0)
        with self._task.testing(env) as envs:
            longest = self._longest(envs) if max_steps is None else max_steps
            return self._player.returns(envs, first, self._heeds(), explore, episodes, longest)

    def record(
        self, steps: int, *, env: Any = None, seed: int | None = None, explore: bool = False
    ) -> dict[str, Any]:
        """Play so many `steps` without learning, and give the transitions as `learn` takes them.

        Args:
            steps, env, explore: As for `evaluate`.
            seed: Fixes the episodes. None takes the agent's, so they are not those of `evaluate`.
        """
        whole_number("steps", steps)
        first = whole_number("seed", self.seed if seed is None else seed, 0)
        with self._task.testing(env) as envs:
            envs.reset(first, self._heeds())
            return recordings.recorded(self._player.play(envs, first, explore), envs, steps)

    @property
    def policy(self) -> Model:
        """A model from observations, and any mask, to best actions, on the agent's own weights."""
        return self._actor.policy(bool(self._has_masks))

    def save(self, path: str | os.PathLike[str], *, replay: bool = False) -> None:
        """Write the agent to a path for `nk.rl.load`, on request with its replay."""
        if replay and self._replay is None:
            raise UsageError(f"{type(self).__name__} has no replay. Leave out replay=True.")
        self._write(path, self._replay_arrays() if replay else {})

    def close(self) -> None:
        """Close the environments. An id or a function makes new ones when they are next needed."""
        self._task.close()

    # What an algorithm defines. All but `build` are traced.

    def build(self) -> None:
        """Make `self.network` and any other models, and `bind` them. Such attributes are saved."""
        raise UsageError("Agent is only a base. Choose PPO, DQN, SAC or another, or define build.")

    def explore(self, output: Tensor, noise: Noise, steps: Tensor) -> Tensor:
        """The actions to take in training. By default they are drawn from the policy.

        Args:
            output: The policy's, or the Q values. Those of forbidden actions are very low.
            noise, steps: The source of the draws, and the steps of training so far.
        """
        return self.distribution(output).sample(noise)

    def remember(self, transition: Transition) -> Tensor:
        """Keep a `transition` of each environment, and give whether to `train` now."""
        raise UsageError(f"{type(self).__name__} must define remember(self, transition).")

    def train(self) -> None:
        """Learn from what is remembered."""
        raise UsageError(f"{type(self).__name__} must define train(self).")

    # What an algorithm uses.

    @property
    def action_size(self) -> int:
        """The number of choices, or of the floats in an action."""
        return self._actions.choices or self._actions.size

    def make_network(self, **heads: Layer) -> Model:
        """A model of the observation on the agent's trunk. With several `heads` it gives a dict.

        The setting `heads` replaces them by name.
        """
        return self._heads.model(self._plan, heads, shared=True, seed=self._next_seed())

    def make_critics(self, count: int = 2) -> Model:
        """A model of the observation and an action, which gives a dict of `count` values."""
        plan, head = (
            self._plan.with_action(self._actions.size),
            self._heads.chosen("q", ValueHead()),
        )
        heads = {f"q{number + 1}": head for number in range(count)}
        critics = plan.model(heads, shared=False, seed=self._next_seed())
        self._heads.check("q", ValueHead(), critics.outputs["q1"])
        return critics

    def make_target(self, model: Model) -> Model:
        """A copy of a `model`, which also takes any weights that are loaded into that later."""
        self._targets.append((model, model.copy()))
        return self._targets[-1][1]

    def bind(self, name: str, weights: Any, optimizer: Optimizer | None = None) -> None:
        """Set up the optimizer that `minimize` knows by this name.

        Args:
            name, weights: Any name, and a model or a weight.
            optimizer: The chain, unless the setting `optimizer` replaces it. None is Adam.
        """
        self._optimizers.bind(name, weights, optimizer)

    def minimize(self, name: str, loss: Tensor) -> None:
        """Update the weights that are bound under a `name`, by the gradient of a `loss`."""
        self.report(**self._optimizers.minimize(name, loss, self._clock.remaining))

    def distribution(self, output: Tensor) -> Categorical | Gaussian:
        """That of actions, from the `output` of a policy's head."""
        best = self._actions.best
        return Categorical(output, best.counts) if best.is_discrete else Gaussian(output)

    def scheduled(self, value: Scheduled) -> Tensor | float:
        """A `value` as it is, or of a pair (first, last) the point that the run has reached."""
        if not isinstance(value, tuple | list):
            return value
        return value[1] + (value[0] - value[1]) * self._clock.remaining

    def report(self, **signals: Tensor) -> None:
        """Put the means of these `signals` on the curve."""
        for name, values in signals.items():
            self._run.signals.add(name, values)

    # What the library's bases add to.

    def _prepare(self) -> None:
        """Make what `build` may count on."""

    def _before_imitating(self, inputs: list[Array]) -> None:
        pass

    def _adopt_weights(self) -> None:
        """The network's weights were trained elsewhere."""

    def _offline(self, data: Mapping[str, Any]) -> Advance:
        raise UsageError(
            f"{type(self).__name__} learns only from its own steps. For recordings use "
            "agent.imitate(observations, actions), or DQN, SAC or TD3."
        )

    def _advance(self, most: int) -> None:
        """Act and train for a short while, and for no more than about `most` steps."""
        (envs,) = self._task.training()
        self._running(envs).run(envs, most, self._run.add_episode)

    def _new_loop(self, envs: EnvBatch) -> Loop:
        collector = Collector(self, self._actor, self._clock, envs)
        task = self._spaces, envs.may_idle, isinstance(envs, OnTensors) and envs.environments
        tracer = functools.partial(sharing.trace, self, self._run.signals, task)
        if isinstance(envs, OnTensors) and not self._is_concurrent:
            return NativeLoop(collector, envs, tracer)
        return PythonLoop(collector, tracer)

    def _running_variables(self) -> dict[str, dict[str, Variable]]:
        """Those of unfinished episodes and rollouts. A saved part goes on if it fits."""
        return {"loop": self._loop.variables} if self._loop else {}

    def _replay_arrays(self) -> Mapping[str, Array]:
        return {} if self._replay is None else ring_of(self._replay).arrays()

    def _objects(self) -> dict[str, Any]:
        """What `nk.restore` sets in place."""
        public = {name for name in vars(self) if name[0] != "_"} - self.__dataclass_fields__.keys()
        own = {
            path if path in USUAL_PARTS else f"own.{path}": x
            for name in sorted(public | self._built)
            for path, x in parts_in(getattr(self, name), name)
        }
        updaters = {f"optimizer.{name}": x for name, x in self._optimizers.updaters.items()}
        return own | updaters | {"generator": self._rng, "step.any": self._player.exploring}

    def _progress(self) -> dict[str, Any]:
        """The values that `_resume` is given."""
        running = dict(self._kept)
        for part, variables in self._running_variables().items():
            running |= prefixed(f"{part}.", arrays_of(variables))
        return self._run.values() | {"has_masks": self._has_masks} | prefixed("running.", running)

    def _resume(self, values: Mapping[str, Any]) -> None:
        self._run.resume(values)
        if self._has_masks is None and values["has_masks"]:  # else a new environment may bring some
            self._has_masks = True
        self._kept = under("running.", values)
        self._watch.accept()
        self._optimizers.reset_rates()
        if self._replay is not None:
            ring_of(self._replay).keep(under("replay.", values))

    # The rest.

    def _trunk(self) -> Trunk:
        fields, middleware = self._spaces.fields, self.middleware
        if middleware is None and self._has_images:
            are_small = all(is_small_image(field) for field in fields if field.is_image)
            middleware = DenseMiddleware([128] if are_small and not self.embedders else "medium")
        middleware = self._usual_middleware if middleware is None else middleware
        for_vectors = functools.partial(VectorEmbedder, "empty")
        return Trunk.of(fields, self.embedders, for_vectors, self.merge, middleware, self.layout)

    def _build(self) -> None:
        before = set(vars(self))
        self.build()
        self._built = vars(self).keys() - before
        if not isinstance(network := getattr(self, "network", None), Model):
            raise UsageError(f"{type(self).__name__}.build must set self.network, which acts.")
        self.network: Model = network
        self._heads.check_names()
        self.rate = self._optimizers.rate if self.rate is None else self.rate

    @property
    def _replay(self) -> Replay | None:
        return next((x for x in vars(self).values() if isinstance(x, Replay)), None)

    def _heeds(self) -> bool | None:
        """Whether to use the masks of an environment outside training. None is if there are any."""
        return False if self.masks is False else self._has_masks or None

    def _longest(self, envs: EnvBatch) -> float:
        if envs.has_time_limit:
            return math.inf
        return max(LONGEST_EPISODE, 2 * max(self.curve.lengths, default=0))

    def _next_seed(self) -> int:
        return int(self._rng.integers(EVALUATION_SEED))

    def _running(self, envs: EnvBatch) -> Loop:
        """The loop, with environments that are in the middle of their episodes."""
        if self._loop and envs.is_running:
            return self._loop
        # Environments on tensors draw no seed, as a loaded agent goes on with their saved states.
        is_saved = isinstance(envs, OnTensors) and not self._is_concurrent
        seed = (self._seed + self.steps) % 2**64 if is_saved else self._next_seed()
        envs.reset(seed, self._loop.collector.has_masks if self._loop else self._has_masks)
        self._has_masks = envs.has_masks
        self._loop = self._loop or self._new_loop(envs)
        memory = self._player.catch_up(envs, seed, self._longest(envs))
        self._loop.collector.begin(envs.seen, memory)
        for part, variables in self._running_variables().items():
            put_back(variables, under(f"{part}.", self._kept))
        self._kept = {}
        return self._loop

    def _notice_new_weights(self) -> None:
        if not self._run.is_going and self._watch.follow():
            self._adopt_weights()

    def _write(self, path: str | os.PathLike[str], replay: Mapping[str, Array]) -> None:
        self._notice_new_weights()
        parts = {"agent": recipe_of(self, self._spaces)} | self._objects() | self._progress()
        save(parts | prefixed("replay.", replay), path, format="nk")


def _unpickled(kind: type[Agent], data: bytes, env: Any, env_kwargs: Any) -> Agent:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "agent.nk").write_bytes(data)
        agent: Agent = restored(path, kind, env, {"env_kwargs": env_kwargs})
        return agent
