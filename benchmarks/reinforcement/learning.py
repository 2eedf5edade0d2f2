"""Train each agent with its default settings, and check that most seeds reach the target."""

from __future__ import annotations

import argparse
import sys
import time
from typing import NamedTuple

import netkiln as nk

EPISODES = 20
NEEDED_SHARE = 0.8


class Task(NamedTuple):
    agent: type[nk.rl.Agent]
    env: str
    steps: int
    target: float


TASKS = {
    "ppo-cartpole": Task(nk.rl.PPO, "CartPole-v1", 100_000, 475),
    "ppo-acrobot": Task(nk.rl.PPO, "Acrobot-v1", 300_000, -100),
    "dqn-cartpole": Task(nk.rl.DQN, "CartPole-v1", 100_000, 475),
    "sac-pendulum": Task(nk.rl.SAC, "Pendulum-v1", 20_000, -200),
    "a2c-cartpole": Task(nk.rl.A2C, "CartPole-v1", 500_000, 400),
    "a3c-cartpole": Task(nk.rl.A3C, "CartPole-v1", 500_000, 400),
}


def reaches_target(name: str, seed: int) -> bool:
    """The last policy is judged, not the best one on the way."""
    task, start = TASKS[name], time.process_time()
    agent = task.agent(task.env, seed=seed)
    agent.learn(task.steps, progress=False)
    seconds, score = time.process_time() - start, float(agent.evaluate(EPISODES).mean())
    agent.close()
    print(f"{name}, seed {seed}: {score:.1f} after {seconds:.1f} s of CPU time", flush=True)
    return score >= task.target


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5), help="default: 0 to 4")
    options, failed = parser.parse_args(arguments), False
    for name in options.tasks:
        reached = sum(reaches_target(name, seed) for seed in options.seeds)
        print(f"{name}: {reached} of {len(options.seeds)} seeds reach {TASKS[name].target}")
        failed |= reached < NEEDED_SHARE * len(options.seeds)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
