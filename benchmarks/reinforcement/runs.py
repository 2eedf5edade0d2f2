"""The two cases in each library's own terms, and one timed run of them.

Every network has two hidden layers of 64 units: tanh for PPO, whose policy and value share none,
and ReLU for SAC. Rates are constant, and neither observations nor rewards are normalised.
"""

from __future__ import annotations

import functools
import math
import operator
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from benchmarks import BenchmarkError

ENVS = {"PPO": "CartPole-v1", "SAC": "Pendulum-v1"}
RATE, GAMMA, EPISODES = 1e-3, 0.99, 10
# PPO
ACTORS, ROLLOUT, EPOCHS, BATCHES = 8, 128, 4, 4
LAMBDA, CLIP, VALUE_WEIGHT, GRADIENT_LIMIT = 0.95, 0.2, 0.5, 0.5
# SAC makes one update of critics, actor, temperature and targets after each step.
BATCH, WARM_UP, TAU, TEMPERATURE = 100, 100, 0.005, 0.5


class Job(NamedTuple):
    """What a library is to do. `compiled` asks for its own environment, not Gymnasium's."""

    library: str
    agent: str
    compiled: bool = False
    seeds: int = 1

    def steps(self, fraction: float) -> int:
        """Those of each seed: whole rollouts for PPO, and whole episodes for SAC."""
        unit, count = (ACTORS * ROLLOUT, 200) if self.agent == "PPO" else (200, 50)
        return unit * math.ceil(count * fraction)


class Learner(NamedTuple):
    """Fresh agents with their code compiled, and each one's best action for an observation."""

    learn: Callable[[], object]
    policies: list[Callable[[Any], Any]]


class Result(NamedTuple):
    """Seconds to make and compile the agents, seconds to learn, and their mean return."""

    compilation: float
    learning: float
    score: float


def netkiln(job: Job, steps: int, seeds: range, threads: int) -> Learner:
    nk, name = import_module("netkiln"), ENVS[job.agent]
    settings: dict[str, Any] = {"rate": RATE, "gamma": GAMMA, "anneal": False}
    if job.agent == "PPO":
        settings |= {"envs": ACTORS, "rollout": ROLLOUT, "epochs": EPOCHS, "normalize": False}
        settings |= {"batch_size": ACTORS * ROLLOUT // BATCHES, "gae_lambda": LAMBDA, "clip": CLIP}
        settings |= {"entropy_weight": 0.0, "value_weight": VALUE_WEIGHT}
    else:
        settings |= {"batch_size": BATCH, "warm_up": WARM_UP, "temperature": TEMPERATURE}
        settings |= {"tau": TAU, "n_steps": 1, "persistence": 1}
    env = getattr(nk.rl.envs, name.removesuffix("-v1"))() if job.compiled else name
    agents = [getattr(nk.rl, job.agent)(env, seed=seed, **settings) for seed in seeds]
    learner = nk.Population(agents) if job.seeds > 1 else agents[0]
    learner.learn(0, progress=False)

    def learn() -> None:
        learner.learn(steps, progress=False)
        if any(agent.steps != steps for agent in agents):
            raise BenchmarkError(f"netkiln took {[x.steps for x in agents]} steps, not {steps}.")

    return Learner(learn, [agent.act for agent in agents])


def stable_baselines3(job: Job, steps: int, seeds: range, threads: int) -> Learner:
    vector = import_module("stable_baselines3.common.vec_env").DummyVecEnv
    agent = import_module("stable_baselines3").PPO(
        "MlpPolicy",
        vector([lambda: gymnasium.make(ENVS["PPO"])] * ACTORS),
        learning_rate=RATE,
        gamma=GAMMA,
        n_steps=ROLLOUT,
        n_epochs=EPOCHS,
        batch_size=ACTORS * ROLLOUT // BATCHES,
        gae_lambda=LAMBDA,
        clip_range=CLIP,
        ent_coef=0.0,
        vf_coef=VALUE_WEIGHT,
        max_grad_norm=GRADIENT_LIMIT,
        seed=seeds[0],
        device="cpu",
    )
    return Learner(lambda: agent.learn(steps), [lambda x: agent.predict(x, deterministic=True)[0]])


def rejax(job: Job, steps: int, seeds: range, threads: int) -> Learner:
    """One `vmap` over all seeds leaves the other cores idle, so each thread maps its share."""
    shares = np.split(np.array(seeds), math.gcd(threads, job.seeds))
    train, best = rejax_functions(steps, len(shares[0]))
    trained: list[Any] = []

    def learn() -> None:
        with ThreadPoolExecutor(len(shares)) as pool:
            for weights in pool.map(lambda x: import_module("jax").device_get(train(x)), shares):
                trained.extend(weights)

    def act(member: int, observation: Any) -> int:
        return int(best(trained[member], observation))

    return Learner(learn, [functools.partial(act, member) for member in range(job.seeds)])


@functools.cache
def rejax_functions(steps: int, count: int) -> tuple[Any, Any]:
    """From `count` seeds to a list of actors' weights, and from such weights to the best action.

    Rejax always clips the value's change too, and it limits each gradient instead of their norm.
    """
    jax = import_module("jax")
    ppo = import_module("rejax").PPO.create(
        env=ENVS["PPO"],
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        learning_rate=RATE,
        gamma=GAMMA,
        num_envs=ACTORS,
        num_steps=ROLLOUT,
        num_epochs=EPOCHS,
        num_minibatches=BATCHES,
        gae_lambda=LAMBDA,
        clip_eps=CLIP,
        ent_coef=0.0,
        vf_coef=2 * VALUE_WEIGHT,  # it halves the squared error
        max_grad_norm=GRADIENT_LIMIT,
        total_timesteps=steps,
        eval_freq=steps,
    )
    ppo = ppo.replace(eval_callback=lambda *_: None)

    def train_one(seed: Any) -> Any:
        return ppo.train(jax.random.PRNGKey(seed))[0].actor_ts.params

    def train(seeds: Any) -> list[Any]:
        if count == 1:
            return [train_one(seeds[0])]
        stacked = jax.vmap(train_one)(seeds)
        return [jax.tree.map(operator.itemgetter(i), stacked) for i in range(count)]

    def best(weights: Any, observation: Any) -> Any:
        actions = np.arange(ppo.action_dim)
        log_probabilities, _ = ppo.actor.apply(
            weights, observation[None], actions, method="log_prob_entropy"
        )
        return log_probabilities.argmax()

    return jax.jit(train).lower(np.arange(count)).compile(), jax.jit(best)


class UnitTorque(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Pendulum with the actions in [-1, 1] that RLtools needs, at less cost than RescaleAction."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__(gymnasium.make(ENVS["SAC"]))
        self.action_space = gymnasium.spaces.Box(-1, 1, (1,))
        self.reset(seed=seed)

    def step(self, action: Any) -> Any:
        return self.env.step(2 * action)


def rltools(job: Job, steps: int, seeds: range, threads: int) -> Learner:
    module = rltools_module(steps)
    module.set_environment_factory(lambda: UnitTorque(seeds[0]))
    state = module.State(seeds[0])

    def learn() -> None:
        while not state.step():
            pass

    return Learner(learn, [lambda x: 2 * state.action(x)])


@functools.cache
def rltools_module(steps: int) -> Any:
    return import_module("rltools").SAC(
        UnitTorque,
        enable_evaluation=False,
        force_blas=True,
        STEP_LIMIT=steps,
        OPTIMIZER_ALPHA=RATE,
        GAMMA=GAMMA,
        ACTOR_BATCH_SIZE=BATCH,
        CRITIC_BATCH_SIZE=BATCH,
        N_WARMUP_STEPS=WARM_UP,
        CRITIC_POLYAK=1 - TAU,
        ALPHA=TEMPERATURE,
    )


LIBRARIES = {x.__name__: x for x in (netkiln, rejax, rltools, stable_baselines3)}


def set_up(job: Job, threads: int, cache: str) -> None:
    """Give a new process its threads and an empty cache, and then import its library."""
    os.dup2(2, 1)  # what a library prints stays out of the table
    tempfile.tempdir = os.environ["NETKILN_CACHE"] = cache  # RLtools builds in the former
    os.environ |= {f"{x}_THREADS": str(threads) for x in ("NETKILN", "OMP_NUM", "MKL_NUM")}
    os.environ["XLA_FLAGS"] = f"--xla_cpu_multi_thread_eigen={str(threads > job.seeds).lower()}"
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["RL_TOOLS_FORCE_MKL"] = "1"  # an error, in place of a run ten times as slow
    import_module(job.library)


def mean_return(name: str, policy: Callable[[Any], Any]) -> float:
    """Every library's policies play the same episodes, in Gymnasium's environment."""
    total = 0.0
    with gymnasium.make(name) as env:
        for episode in range(EPISODES):
            observation, _ = env.reset(seed=10_000 + episode)
            terminated = truncated = False
            while not (terminated or truncated):
                observation, reward, terminated, truncated, _ = env.step(policy(observation))
                total += float(reward)
    return total / EPISODES


def timed_run(job: Job, steps: int, threads: int, turn: int) -> Result:
    """A whole run of fresh agents, whose seeds depend on `turn`."""
    seeds, start = range(turn * job.seeds, (turn + 1) * job.seeds), time.perf_counter()
    learner = LIBRARIES[job.library](job, steps, seeds, threads)
    compiled = time.perf_counter()
    learner.learn()
    learned = time.perf_counter()
    score = statistics.mean(mean_return(ENVS[job.agent], x) for x in learner.policies)
    time.sleep(0.25)  # idle threads spin for a while, at the next library's cost
    return Result(compiled - start, learned - compiled, score)
