"""One timed run of one library, in a process of its own: `runs LIBRARY CASE STEPS`."""

from __future__ import annotations

import importlib
import json
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import gymnasium

LIBRARIES = ("netkiln", "stable_baselines3", "sbx")


class Case(NamedTuple):
    agent: str
    env: str
    steps: int
    width: int


# The settings are those of RL Baselines3 Zoo, at constant rates. "-64" has netkiln's usual width.
CASES = {
    "ppo": Case("PPO", "CartPole-v1", 102_400, 64),
    "dqn": Case("DQN", "CartPole-v1", 51_200, 256),
    "dqn-64": Case("DQN", "CartPole-v1", 51_200, 64),
    "sac": Case("SAC", "Pendulum-v1", 20_000, 256),
    "sac-64": Case("SAC", "Pendulum-v1", 20_000, 64),
}


class Clock:
    """The time spent inside environments, and the moment at which half of the steps were done."""

    def __init__(self, steps: int) -> None:
        self.inside, self.halfway, self.left = 0.0, 0.0, steps // 2

    def environment(self, name: str) -> Any:
        env: Any = gymnasium.make(name)
        step = env.step

        def timed(action: Any) -> Any:
            start = perf_counter()
            result = step(action)
            self.inside += perf_counter() - start
            self.left -= 1
            if not self.left:
                self.halfway = start
            return result

        env.step = timed
        return env


def own(nk: Any, case: Case, make: Callable[[], Any], steps: int) -> None:
    hidden = nk.rl.DenseMiddleware([case.width] * 2)
    settings: dict[str, dict[str, Any]] = {
        "PPO": {
            **{"envs": 8, "rollout": 32, "batch_size": 256, "epochs": 20, "rate": 1e-3},
            **{"gamma": 0.98, "gae_lambda": 0.8, "normalize": False},
        },
        "DQN": {
            **{"rate": 2.3e-3, "batch_size": 64, "replay_size": 100_000, "warm_up": 1000},
            **{"train_every": 256, "updates": 128, "target_every": 128, "middleware": hidden},
            **{"exploration_steps": steps * 16 // 100, "epsilon": 0.04},
            **{"double": False, "n_steps": 1},
        },
        "SAC": {"rate": 1e-3, "batch_size": 256, "warm_up": 100, "middleware": hidden},
    }
    agent = getattr(nk.rl, case.agent)(make, seed=0, anneal=False, **settings[case.agent])
    agent.learn(steps, progress=False)


def peer(library: Any, case: Case, make: Callable[[], Any], steps: int) -> None:
    """Stable-Baselines3 and SBX take the same arguments."""
    hidden = {"net_arch": [case.width] * 2}
    settings: dict[str, dict[str, Any]] = {
        "PPO": {
            **{"n_steps": 32, "batch_size": 256, "n_epochs": 20, "learning_rate": 1e-3},
            **{"gamma": 0.98, "gae_lambda": 0.8},
        },
        "DQN": {
            **{"learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000},
            **{"learning_starts": 1000, "train_freq": 256, "gradient_steps": 128},
            **{"target_update_interval": 10, "policy_kwargs": hidden},
            **{"exploration_fraction": 0.16, "exploration_final_eps": 0.04},
        },
        "SAC": {
            **{"learning_rate": 1e-3, "batch_size": 256, "buffer_size": 100_000},
            **{"learning_starts": 100, "policy_kwargs": hidden},
        },
    }
    vectors = importlib.import_module("stable_baselines3.common.vec_env")
    env = vectors.DummyVecEnv([make] * (8 if case.agent == "PPO" else 1))
    kind = getattr(library, case.agent)
    kind("MlpPolicy", env, seed=0, device="cpu", **settings[case.agent]).learn(steps)


def timed_run(name: str, case: Case, steps: int) -> dict[str, float]:
    """From making the agent to its last update: compilation counts, and imports do not."""
    library, clock, start = importlib.import_module(name), Clock(steps), perf_counter()
    (own if name == "netkiln" else peer)(library, case, lambda: clock.environment(case.env), steps)
    end = perf_counter()
    return {"whole": end - start, "late": end - clock.halfway, "environment": clock.inside}


if __name__ == "__main__":
    print(json.dumps(timed_run(sys.argv[1], CASES[sys.argv[2]], int(sys.argv[3]))))
