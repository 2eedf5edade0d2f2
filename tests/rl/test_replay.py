"""The replay against plain models of it: its ring, its frames, its returns and its priorities."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from rl_agents import ENGINE, LINEAR, Hoarder, drawn, state, stored, taught, vector
from rl_tasks import Anything, Film

import netkiln as nk
from netkiln import rl
from netkiln.jit.step import Step
from netkiln.rl.actors import arguments_for
from netkiln.rl.replay import ring_of
from netkiln.support import limits

pytestmark = pytest.mark.usefixtures("uncompiled")


def adding(replay, seen="N C"):
    def add(now, action, reward, discount, later, first, valid, output):
        before, after = rl.Observation((now,)), rl.Observation((later,))
        replay.add(rl.Transition(before, action, reward, discount, after, first, valid, output))

    return Step(add, arguments_for([seen, "N C", "N", "N", seen, "N", "N", "N C"]))


def test_a_ring_of_frames_gives_the_returns_of_a_plain_list(rng):
    """Three environments end and idle at random, and their frames often repeat by chance."""
    replay, steps, latest = rl.Replay(11, n_steps=3, alpha=1), [], {}
    add, sample = adding(replay, "N C H W"), nk.compile(seed=0)(lambda: replay.sample(150))

    def frames(count):
        return rng.integers(2, size=(3, count, 2, 1), dtype="uint8")

    def expected(step, more=2):
        follows = step.get("next")
        if not (more and follows and follows["is_best"]):
            return step["reward"], step["discount"], step["later"]
        reward, discount, later = expected(follows, more - 1)
        return step["reward"] + step["discount"] * reward, step["discount"] * discount, later

    now, first = frames(3), np.ones(3, bool)
    for tick in range(60):
        later, reward = np.concatenate([now[:, 1:], frames(1)], 1), rng.random(3, "float32")
        valid, ends = ~first | (rng.random(3) < 0.5) | (tick == 0), rng.random(3) < 0.2
        discount = np.where(ends & (rng.random(3) < 0.5), 0, 0.5).astype("float32")
        action = (rng.random((3, 1)) < 0.2).astype("int64")
        with nk.settings(engine=ENGINE):
            add(now, action, reward, discount, later, first, valid, np.float32([[1, 0]] * 3))
            batch = sample()
        for env in np.flatnonzero(valid):
            step = {"now": now[env], "reward": reward[env], "discount": discount[env]}
            steps.append(step := step | {"later": later[env], "is_best": not action[env]})
            if not first[env]:
                latest[env]["next"] = step
            latest[env] = step
        rows = {number % 11: x for number, x in enumerate(steps)}
        assert set(batch.rows) == rows.keys() and len(replay) == len(rows)
        rewards, discounts, reached = zip(*(expected(rows[x]) for x in batch.rows))
        assert_array_equal(batch.observation.inputs[0], [rows[x]["now"] for x in batch.rows])
        assert_array_equal(batch.next_observation.inputs[0], reached)
        assert_allclose([batch.reward, batch.discount], [rewards, discounts], rtol=1e-6)
        first = ends | ~valid
        now = np.where(first[:, None, None, None], frames(3), later)
    assert len(ring_of(replay).arrays()["0.frames"]) <= 4 * (11 + 3)


def test_rows_are_drawn_and_weighted_by_their_priorities():
    replay = rl.Replay(2000, alpha=0.5, beta=0.25)

    @nk.compile(x="N C")
    def add(x):
        seen = rl.Observation((x,))
        replay.add(rl.Transition(seen, x, x.sum("C"), x.sum("C"), seen))

    @nk.compile(rows="N", errors="N")
    def prioritize(rows, errors):
        replay.prioritize(rl.Sample(*[None] * 6, rows), errors)

    add(np.ones((1500, 1), "float32"))
    errors = np.zeros(1500, "float32")
    errors[[0, 40, 1499]] = [1e6, -4e6, 9e6]
    prioritize(np.arange(1500), errors)
    add(np.ones((1, 1), "float32"))  # it gets the highest priority so far
    batch = drawn(replay, 20_000)
    shares = np.bincount(batch.rows)[[0, 40, 1499, 1500]] / 20_000
    assert_allclose(shares, np.array([1, 2, 3, 3]) / 9, atol=0.01)
    priorities = np.append(abs(errors) + 1e-6, 9e6)[batch.rows] ** 0.5
    assert_allclose(batch.weight, (priorities.min() / priorities) ** 0.25, rtol=1e-5)


def test_an_empty_replay_says_so():
    with pytest.raises(nk.UsageError, match="no transitions yet"):
        drawn(rl.Replay(4), 1)


def replaying(env, **settings):
    return Hoarder(env, embedders=rl.InputEmbedder(), **settings, **LINEAR)


@pytest.mark.parametrize(
    ("mode", "axis", "layout"),
    [(None, 0, "C H W"), ("NextStep", -1, "H W C"), ("SameStep", 0, "C H W")],
)
def test_replay_stores_each_frame_once_whoever_stacked_it(mode, axis, layout, tmp_path):
    shown = {}
    make = functools.partial(Film, axis, shown)
    env = vector(make, mode, 3) if mode else make
    agent = replaying(env, layout=layout, replay_size=25, prioritized=True)
    for turn in range(4):
        agent.learn(15, progress=False)
        if turn == 1:
            agent.save(tmp_path / "agent.nk", replay=True)
            agent = rl.load(tmp_path / "agent.nk", env)
            continue
        steps = stored(agent.replay)
        now, later = steps.observation.inputs[0], steps.next_observation.inputs[0]
        assert [shown[x.tobytes()] for x in now] == [x.tobytes() for x in later]
        assert len(now) == min(agent.steps, 25) and now.dtype == np.uint8
    arrays = state(agent)
    kept = arrays["replay.0.frames/value"]
    assert len(np.unique(kept, axis=0)) == len(kept) <= 2 * 25  # of 8 in each step
    assert (arrays["replay.priorities/value"] > 0).all()


def test_frames_that_never_repeat_get_room_or_an_error_before_any_update(monkeypatch, tmp_path):
    def make():
        return Anything(gym.spaces.Box(0, 255, (8, 8, 3), np.uint8))

    agent = taught(replaying(make, layout="H W C", replay_size=20), 40)
    steps = stored(agent.replay)
    now, later = steps.observation.inputs[0], steps.next_observation.inputs[0]
    assert_array_equal(now.reshape(4, 5, -1)[:, 1:], later.reshape(4, 5, -1)[:, :-1])
    assert len(np.unique([*now, *later], axis=0)) == 24
    assert len(state(agent)["replay.0.frames/value"]) <= 3 * (24 + 2)

    large = replaying(make, layout="H W C", replay_size=5000, envs=64)
    large.save(tmp_path / "large.nk")
    monkeypatch.setattr(limits, "free_memory", lambda: 5000 * 150)  # for two frames a step
    with pytest.raises(nk.UsageError, match=r"too few of its frames repeat.*Lower replay_size"):
        large.learn(400, progress=False)

    monkeypatch.setattr(limits, "free_memory", lambda: 10**4)
    loaded, seen = rl.load(tmp_path / "large.nk", make), make().reset()[0]
    assert loaded.act(seen) == large.act(seen)  # only learning needs the room
    with pytest.raises(nk.UsageError, match="Lower replay_size"):
        loaded.learn(1, progress=False)
