"""Train each agent with its default settings, and check that most seeds reach the target."""

from __future__ import annotations

import argparse
import functools
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from netkiln import rl

EPISODES = 100
NEEDED_SHARE = 0.8


class Task(NamedTuple):
    """A policy is scored on the task that it learned, unless it is `judged_on` another."""

    agent: Callable[..., rl.Agent]
    env: Any
    steps: int
    target: float | None
    judged_on: str | None = None
    score: Callable[[Any], Any] = lambda returns: returns


TASKS = {
    "ppo-cartpole": Task(rl.PPO, "CartPole-v1", 100_000, 475),
    "ppo-acrobot": Task(rl.PPO, "Acrobot-v1", 300_000, -100),
    "ppo-frozenlake": Task(rl.PPO, "FrozenLake-v1", 100_000, 0.6),
    "a2c-cartpole": Task(rl.A2C, "CartPole-v1", 500_000, 400),
    "a3c-cartpole": Task(rl.A3C, "CartPole-v1", 500_000, 400),
    "dqn-cartpole": Task(rl.DQN, "CartPole-v1", 100_000, 475),
    "dqn-mountaincar": Task(rl.DQN, "MountainCar-v0", 150_000, -130),
    "qrdqn-cartpole": Task(rl.QRDQN, "CartPole-v1", 100_000, 475),
    "hindsight-bits": Task(
        functools.partial(rl.DQN, hindsight=True),
        rl.envs.BitFlipping(12),
        50_000,
        0.9,
        score=lambda returns: returns > -12,  # the share of episodes that reach their goal
    ),
    "sac-pendulum": Task(rl.SAC, "Pendulum-v1", 20_000, -200),
    "sac-mountaincar": Task(rl.SAC, "MountainCarContinuous-v0", 30_000, 90),
    "td3-pendulum": Task(rl.TD3, "Pendulum-v1", 20_000, -200),
    "ppo-compiled-pendulum": Task(rl.PPO, rl.envs.Pendulum(), 200_000, -200, "Pendulum-v1"),
    "dqn-compiled-mountaincar": Task(
        rl.DQN, rl.envs.MountainCar(), 150_000, -130, "MountainCar-v0"
    ),
}
LONG_TASKS = {  # they need Box2D and MuJoCo, and minutes each
    "ppo-lunarlander": Task(rl.PPO, "LunarLanderContinuous-v3", 1_000_000, None),
    "ppo-hopper": Task(rl.PPO, "Hopper-v5", 1_000_000, None),
    "ppo-halfcheetah": Task(rl.PPO, "HalfCheetah-v5", 1_000_000, None),
}


def score_of(name: str, task: Task, seed: int) -> float:
    """The last policy is judged, not the best one on the way."""
    start, agent = time.process_time(), task.agent(task.env, seed=seed)
    agent.learn(task.steps, progress=False)
    seconds, episodes = time.process_time() - start, 20 if name in LONG_TASKS else EPISODES
    score = float(task.score(agent.evaluate(episodes, env=task.judged_on)).mean())
    own = f" ({agent.evaluate(episodes).mean():.4g} on its own task)" if task.judged_on else ""
    agent.close()
    print(f"{name}, seed {seed}: {score:.4g}{own} after {seconds:.1f} s of CPU time", flush=True)
    return score


def main(arguments: list[str] | None = None) -> int:
    parser, tasks = argparse.ArgumentParser(description=__doc__), TASKS | LONG_TASKS
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5), help="default: 0 to 4")
    options, failed = parser.parse_args(arguments), False
    for name in options.tasks:
        scores = [score_of(name, tasks[name], seed) for seed in options.seeds]
        if (target := tasks[name].target) is not None:
            reached = sum(score >= target for score in scores)
            print(f"{name}: {reached} of {len(scores)} seeds reach {target}")
            failed |= reached < NEEDED_SHARE * len(scores)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
