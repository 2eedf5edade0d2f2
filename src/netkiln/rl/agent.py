"""What all agents share: their task, the learning loop, acting and evaluation."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from netkiln import ops
from netkiln.arguments import look_up, real_number, whole_number
from netkiln.errors import ShapeError, UsageError
from netkiln.formats.disk import PathLike
from netkiln.graph.model import Model
from netkiln.ir.graph import Array
from netkiln.layers.base import Layer, checked_layer
from netkiln.optim import Optimizer, Updater
from netkiln.rl import saving
from netkiln.rl.actions import Actions
from netkiln.rl.curve import LearningCurve
from netkiln.rl.embedders import VectorEmbedder
from netkiln.rl.environments import End, Environments, opened
from netkiln.rl.middleware import DenseMiddleware
from netkiln.rl.networks import Embedders, Layouts, Plan
from netkiln.rl.spaces import Spaces, checked
from netkiln.rl.steps import Reader, compiled
from netkiln.tensor.core import Tensor
from netkiln.tensor.step import Step, checked_seed
from netkiln.tensor.variables import Variable

EVALUATION_SEED = 2**31  # training draws its seeds below it
RECENT_EPISODES = 20


@dataclass(eq=False, repr=False)
class Agent:
    """The base of the agents, with the settings that all of them take. They are fixed once made.

    `env` is a Gymnasium id, a function that makes an environment, or an environment; a vector
    environment will do. `envs` copies of it run side by side. `embedders`, `merge`, `middleware`
    and `layout` are those of `network`, and `heads` replaces heads by name. `optimizer` replaces
    the agent's chain, with its `rate`. With `anneal`, the rate falls to zero over each `learn`.
    """

    _usual_envs: ClassVar[int] = 1
    _usual_middleware: ClassVar[Layer] = DenseMiddleware([64, 64])
    _squashes: ClassVar[bool] = False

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
        self.seed = checked_seed(self.seed)
        self._rng = np.random.default_rng(self.seed)
        self._check(fractions="gamma", positive="rate", counts="envs" * (self.envs is not None))
        self.steps, self.curve = 0, LearningCurve()
        self._training: list[Environments] = []
        self._testing: Environments | None = None
        if isinstance(self.env, Spaces):  # a loaded agent acts without an environment
            self._spaces, self.env = self.env, None
        else:
            self._training = [opened(self.env, self.envs, self._usual_envs)]
            self._spaces = self._training[0].spaces
        self._actions = Actions(replace(self._spaces.action, squashed=self._squashes))
        self._has_images = any(field.is_image for field in self._spaces.fields)
        middleware = DenseMiddleware() if self._has_images else self._usual_middleware
        self._plan = Plan.of(
            self._spaces.fields,
            self.embedders,
            lambda: VectorEmbedder("empty"),
            self.merge,
            middleware if self.middleware is None else self.middleware,
            self.layout,
        )
        self._updaters: dict[str, Updater] = {}
        self._steps: list[Step] = []
        self.network: Model
        self._reader: Reader
        self._build()
        self._full_rates = [x.rate for x in self._updaters.values()] if self.anneal else []
        self._choose_best = self._chooser(lambda x: self._action(x, explore=False))
        self._choose_any = self._chooser(lambda x: self._action(x, explore=True))
        self._policy: Model | None = None
        self._memory = self._reader.first_states(1)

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

        Each callback is called with the agent between updates, about `every` steps and at the end.
        It may evaluate, save or `stop` it.
        """
        start, end = self.steps, self.steps + whole_number("steps", steps, 0)
        due = start + whole_number("every", every)
        callbacks = [callbacks] if callable(callbacks) else list(callbacks)
        if not all(map(callable, callbacks)):
            raise UsageError(f"Callbacks are functions of the agent, but got {callbacks!r}.")
        self._training = self._training or [self._open(self.env, self.envs)]
        self._is_stopped = False
        try:
            with _progress_bar(progress, steps) as show:
                while self.steps < end and not self._is_stopped:
                    self._scale_rates((end - self.steps) / steps)
                    self._advance(end - self.steps)
                    if self.steps >= min(due, end):
                        due = self.steps + every - (self.steps - start) % every
                        show(self.steps - start, self.curve.returns[-RECENT_EPISODES:])
                        for callback in callbacks:
                            callback(self)
        except BaseException:
            for environments in self._training:  # they may have stopped halfway through a step
                environments.is_running = False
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
        rows, *self._memory = choose(*self._reader.one_step(batch, self._memory))
        return self._actions.in_space(rows)[0]

    def reset(self) -> None:
        """Have `act` forget the episode so far."""
        self._memory = self._reader.first_states(1)

    def evaluate(self, episodes: int = 10, *, env: Any = None, seed: int | None = None) -> Array:
        """The returns of whole episodes of best actions, in the agent's task or in `env`.

        Each call starts from the same states, unless `seed` differs. The episodes must end.
        """
        whole_number("episodes", episodes)
        seed = EVALUATION_SEED if seed is None else checked_seed(seed)
        with contextlib.ExitStack() as stack:
            if env is None:
                environments = self._testing = self._testing or self._open(self.env, None)
            else:
                environments = self._open(env, None)
                if env is not environments.envs[0]:
                    stack.callback(environments.close)
            for training in self._training:
                training.is_running &= training.envs[0] is not environments.envs[0]
            return self._play(environments, episodes, seed)

    @property
    def policy(self) -> Model:
        """A model from observations to best actions, on the agent's own weights."""
        if self._policy is None:
            inputs = self._plan.inputs()
            outputs = self.network(*inputs.values())
            self._policy = Model(inputs, self._actions.best(self._for_acting(outputs)), seed=0)
        return self._policy

    def save(self, path: PathLike, *, replay: bool = False) -> None:
        """Write the agent, on request with its replay. `nk.load` opens just the policy."""
        saving.save(self, path, replay)

    def close(self) -> None:
        """Close the environments. An id or a function makes new ones when they are next needed."""
        for environments in filter(None, [*self._training, self._testing]):
            environments.close()
        self._training, self._testing = [], None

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

    def _variables(self) -> dict[str, Mapping[str, Variable]]:
        """All that training changes, in groups."""
        states = {f"{name}_optimizer": x.state for name, x in self._updaters.items()}
        return {"network": self.network.variables, **states}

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
        self.network, self._reader = network, Reader(network, self._plan)
        output = self._for_acting(network.outputs).type
        if output.sizes.get("C") != self._actions.outputs:
            raise ShapeError(f"The head must give C={self._actions.outputs}, but gives {output}.")

    def _bind(self, name: str, weights: Any, usual: Optimizer, concurrent: bool = False) -> Updater:
        if not isinstance(self.optimizer, Optimizer | None):
            raise UsageError(
                f"optimizer is a chain such as nk.optim.adam(1e-3), not {self.optimizer!r}."
            )
        optimizer = usual if self.optimizer is None else self.optimizer
        self._updaters[name] = optimizer.bind(weights, concurrent=concurrent)
        return self._updaters[name]

    def _compile(self, function: Callable[..., Any], *axes: str) -> Step:
        self._steps.append(compiled(function, *axes, seed=self._next_seed()))
        return self._steps[-1]

    def _minimize(self, updater: Updater, loss: Tensor) -> None:
        message = "The loss is {loss}, so the update was dropped. Lower the rate, or scale down "
        ops.check(ops.isfinite(loss), message + "the rewards and observations.", loss=loss)
        updater.minimize(loss)

    def _record(self, ends: Sequence[End], steps: int) -> None:
        for end in ends:
            self.curve.steps.append(steps)
            self.curve.returns.append(end.score)
            self.curve.lengths.append(end.length)

    def _open(self, source: Any, count: int | None) -> Environments:
        if source is None:
            raise UsageError(
                "A file holds no code, so this agent has no environment. Pass one: "
                "nk.rl.load(path, env=...)."
            )
        environments = opened(source, count, self._usual_envs)
        if environments.spaces[:2] != self._spaces[:2]:
            raise ShapeError(
                f"The agent was built for {self._spaces[:2]}, but the environment has "
                f"{environments.spaces[:2]}. Give it the same spaces and wrappers."
            )
        return environments

    def _for_acting(self, outputs: Any) -> Any:
        return outputs["policy"] if isinstance(outputs, Mapping) else outputs

    def _chooser(self, action: Callable[[Tensor], Tensor]) -> Step:
        def choose(*seen: Tensor) -> list[Tensor]:
            outputs, states = self._reader(seen)
            output = self._for_acting(outputs)
            return [action(output.merge(N="N T") if states else output), *states]

        return self._compile(choose, *self._reader.arguments)

    def _scale_rates(self, factor: float) -> None:
        for updater, rate in zip(self._updaters.values(), self._full_rates):
            updater.rate = rate * factor

    def _play(self, environments: Environments, episodes: int, seed: int) -> Array:
        """Each environment has its quota, since the first episodes to end are the short ones."""
        environments.reset(seed)
        quota = math.ceil(episodes / environments.count)
        returns = np.empty((quota, environments.count))
        done, missing = [0] * environments.count, episodes
        states = self._reader.first_states(environments.count)
        while missing:
            seen = self._reader.one_step(environments.observations, states)
            rows, *states = self._choose_best(*seen)
            _, ends = environments.step(self._actions, rows)
            for state in states:
                state[[*environments.idle, *(end.place for end in ends)]] = 0
            for end in ends:
                if done[end.place] * environments.count + end.place < episodes:
                    returns[done[end.place], end.place] = end.score
                    done[end.place] += 1
                    missing -= 1
        return returns.ravel()[:episodes]


@contextlib.contextmanager
def _progress_bar(wanted: bool, total: int) -> Iterator[Callable[[int, Sequence[float]], None]]:
    if not wanted:
        yield lambda done, returns: None
        return
    from rich.console import Console  # rich is slow to import
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("return", total=total)
        yield lambda done, returns: bar.update(
            task, completed=done, description=f"return {np.mean(returns or math.nan):.4g}"
        )
