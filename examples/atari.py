"""Train DQN on an Atari game. It needs: pip install gymnasium ale-py opencv-python-headless."""

from __future__ import annotations

import argparse
import functools
from typing import Any

import gymnasium
from gymnasium import wrappers

import netkiln as nk


def game(name: str, training: bool) -> Any:
    """Stacks of four grey frames of 84 by 84. Only training sees clipped rewards."""
    env: Any = gymnasium.make(name, frameskip=1)  # the wrapper repeats actions itself
    env = wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env), 4)
    return wrappers.ClipReward(env, -1, 1) if training else env


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="ale_py:ALE/Pong-v5", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=10_000_000, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--output", default="atari.nk", help="default: %(default)s")
    options = parser.parse_args(arguments)

    agent = nk.rl.DQN(
        functools.partial(game, options.game, training=True),
        seed=options.seed,
        layout="C H W",
        rate=1e-4,
        anneal=False,
        replay_size=100_000,  # 0.7 GB, as each frame is stored once
        warm_up=options.steps // 100,
        batch_size=32,
        train_every=4,
        updates=1,
        n_steps=3,
        target_every=250,
        epsilon=0.01,
        exploration_steps=max(options.steps // 10, 1),
    )
    print(agent.network.summary())
    agent.learn(options.steps, callbacks=[lambda x: x.save(options.output)], every=10_000)
    returns = agent.evaluate(5, env=functools.partial(game, options.game, training=False))
    print(f"Mean score: {returns.mean():.1f}. The agent is in {options.output}.")


if __name__ == "__main__":
    main()
