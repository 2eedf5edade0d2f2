"""What PPO, A2C and A3C share: a policy and a value function that learn from fresh rollouts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from netkiln import init, ops
from netkiln.errors import UsageError
from netkiln.graph.model import Model
from netkiln.ir.graph import Array
from netkiln.jit.step import Step
from netkiln.module.layer import Layer
from netkiln.optim import Optimizer
from netkiln.rl.actors import arguments_for
from netkiln.rl.agent import Agent
from netkiln.rl.batches import EnvBatch
from netkiln.rl.distributions import Categorical, Gaussian
from netkiln.rl.layers import CategoricalHead, DenseMiddleware, GaussianHead, ValueHead
from netkiln.rl.loops import Loop
from netkiln.rl.normalization import RewardScale, absorb
from netkiln.rl.rollouts import Rollout, advantages, in_sequences
from netkiln.rl.settings import Flag, Scheduled, Share
from netkiln.rl.transitions import Observation, Records, Transition, mapped, masked, zeros
from netkiln.support.arguments import Count, NonNegative
from netkiln.tensor.core import Tensor
from netkiln.tensor.rows import gather
from netkiln.tensor.variables import Variable

LOG_STD = math.log(0.5)  # wider draws mostly meet the bounds, which biases the mean


@dataclass(eq=False, repr=False, kw_only=True)
class OnPolicy(Agent):
    """The base of PPO and A2C: an actor and a critic. A subclass defines `update`.

    Args:
        rollout: The steps of each environment before an update. None is the agent's usual number,
            or for fewer environments than usual, as many more as make up for them.
        gae_lambda: The decay of generalised advantages. None is 0.95, but 0.8 where all
            observations are categories and there is no memory: a table of values has little bias.
        value_weight, entropy_weight: Those of the value's loss and of the entropy bonus. The
            latter may be a pair (first, last), which spans the run.
        normalize: Scale rewards, and standardise observations but images, categories and flags.
        shared: Whether policy and value have one trunk. With None they have for images.
        sequence_length: The most steps that gradients reach back, with recurrent middleware.
    """

    _usual_envs: ClassVar[int] = 8
    _usual_rollout: ClassVar[int] = 125  # so that a round number of steps ends with an update
    _usual_middleware: ClassVar[Layer] = DenseMiddleware(
        [64, 64], activation="tanh", init=init.orthogonal(math.sqrt(2))
    )

    rollout: Count | None = None
    gae_lambda: Share | None = None
    value_weight: NonNegative = 0.5
    entropy_weight: Scheduled | None = 0.0
    normalize: Flag = False
    shared: Flag | None = None
    sequence_length: Count = 32

    def update(self, rollout: Rollout) -> None:
        """Learn from a `rollout`, with its advantages."""
        raise UsageError(f"{type(self).__name__} must define update(self, rollout).")

    def assess(self, batch: Rollout) -> tuple[Categorical | Gaussian, Tensor]:
        """The policy and the value at each step of a `batch`, by the weights as they are now."""
        outputs = self._actor.along(batch.observation, batch.first, batch.length)
        policy, value = (masked(outputs[name], batch.valid) for name in ("policy", "value"))
        return self.distribution(batch.observation.allowed(policy)), value

    def build(self) -> None:
        size = self.action_size
        policy = CategoricalHead(size) if self._actions.is_discrete else GaussianHead(size, LOG_STD)
        shared = self._has_images if self.shared is None else self.shared
        heads = {"policy": policy, "value": ValueHead()}
        self.network = self._heads.model(
            self._plan, heads, shared=shared, seed=self._next_seed(), normalize=self.normalize
        )
        self.bind("network", self.network, self._usual_optimizer())

    def remember(self, transition: Transition) -> Tensor:
        rows = ops.arange("N", transition.reward.size("N")) * self._length + self._taken
        self._records.write(rows, transition)
        return self._taken.set((self._taken + 1) % self._length) == 0

    def train(self) -> None:
        steps: Transition = self._records.read()
        assert steps.first is not None and steps.output is not None and self.gae_lambda is not None
        old_value = self._value(steps.observation)
        reward, discount, value, first, valid = mapped(
            lambda x: x.split("N", N=None, T=self._length),
            (steps.reward, steps.discount, old_value, steps.first, steps.valid),
        )
        if self.normalize:
            reward = self._reward_scale(reward, first, valid, self._reward_sums)
        next_value = self._next_values(value, discount, first)
        advantage = advantages(reward, discount, value, next_value, first, self.gae_lambda)
        advantage = advantage.merge(N="N T")
        target = advantage + old_value
        spread = masked(target, steps.valid).var()
        explained = 1 - masked(advantage, steps.valid).var() / spread
        self.report(explained_variance=ops.mask(explained, spread > 0))
        rollout = Rollout(
            observation=steps.observation,
            action=steps.action,
            old_log_probability=self.distribution(steps.output).log_probability(steps.action),
            advantage=advantage,
            value_target=target,
            first=steps.first,
            valid=steps.valid,
            length=self._length if self._plan.is_recurrent else 1,
        )
        self.update(in_sequences(rollout, self.sequence_length))
        self._absorb(*(masked(x, steps.valid) for x in steps.observation.inputs))

    def _value(self, observation: Observation) -> Tensor:
        return ops.stop_gradient(self._actor(observation)[0]["value"])

    def _next_values(self, value: Tensor, discount: Tensor, first: Tensor) -> Tensor:
        """Those of the steps that follow. The network is asked only where an episode is cut."""
        time, last = ops.arange("T", self._length), self._length - 1
        following, starts_anew = (gather(x, time + 1, "T") for x in (value, first))
        is_cut = (starts_anew & (discount > 0)) | (time == last)
        has_cut, rows = is_cut.any("N"), ops.arange("N", value.size("N")) * self._length

        def mend(t: Tensor, values: Tensor) -> Tensor:
            def asked() -> Tensor:
                own = self._value(self._records.read(rows + t).next_observation)
                return ops.put(values, t, ops.mask(own, gather(is_cut, t, "T")), "T")

            mended: Tensor = ops.cond(gather(has_cut, t, "T"), asked, lambda: values)
            return mended

        return ops.stop_gradient(ops.fori_loop(0, self._length, mend, following))

    def _usual_optimizer(self) -> Optimizer | None:
        return None

    def _absorb(self, *inputs: Tensor) -> None:
        """The statistics change only after an update, so that it sees the policy that acted."""
        with ops.only_if(~self._is_pretrained):
            for place, layer in self._plan.normalizers().items() if self.normalize else ():
                absorb(self.network, layer, inputs[place])

    def _prepare(self) -> None:
        if self.gae_lambda is None:
            is_table = all(x.counts for x in self._plan.fields) and not self._plan.is_recurrent
            self.gae_lambda = 0.8 if is_table else 0.95
        self._reward_scale = RewardScale(self.gamma)
        self._is_pretrained = Variable(any(isinstance(x, Model) for x in self._plan.layers()))
        """Weights from elsewhere were trained under the statistics as they are, which so stay."""

    def _adopt_weights(self) -> None:
        super()._adopt_weights()
        self._is_pretrained.assign(True)

    def _before_imitating(self, inputs: list[Array]) -> None:
        Step(self._absorb, arguments_for(self._actor.axes(False, has_memory=False)))(*inputs)

    def _new_loop(self, envs: EnvBatch) -> Loop:
        loop, count = super()._new_loop(envs), envs.count
        usual = math.ceil(self._usual_rollout * max(self._usual_envs / count, 1))
        self._length, self._taken = self.rollout or usual, zeros("int64")
        self._records = Records(loop.collector.transition_like(), count * self._length)
        self._reward_sums, self._clock.lag = zeros("float64", N=count), count * self._length
        return loop

    def _running_variables(self) -> dict[str, dict[str, Variable]]:
        if not self._loop:
            return {}
        parts = super()._running_variables() | {"rewards": {"sums": self._reward_sums}}
        if self._kept or self._taken.cell.item():
            parts["rollout"] = self._records.variables | {"taken": self._taken}
        return parts

    def _progress(self) -> dict[str, Any]:
        rewards = np.array([x.numpy() for x in self._reward_scale.moments])
        is_pretrained = bool(self._is_pretrained.numpy())
        return super()._progress() | {"rewards": rewards, "is_pretrained": is_pretrained}

    def _resume(self, values: Mapping[str, Any]) -> None:
        super()._resume(values)
        for variable, value in zip(self._reward_scale.moments, values["rewards"], strict=True):
            variable.assign(value)
        self._is_pretrained.assign(values["is_pretrained"])
