"""The agents of a population share their traces, and end as each would alone."""

import pytest
from rl_agents import Drift, assert_same_state, quick, taught
from rl_tasks import Count

import netkiln as nk
from netkiln import rl
from netkiln.jit import traced

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.mark.parametrize(
    ("kind", "env", "others"),
    [
        (rl.A2C, Drift(), [{"gamma": 0.5}, {"env": Drift(2.0)}]),
        (rl.DQN, Count, [{"env_kwargs": {"length": 3}, "prioritized": True}]),
    ],
    ids=["A2C", "DQN"],
)
def test_each_member_ends_as_it_would_alone(kind, env, others, monkeypatch):
    builds = [{"seed": 1, "rate": 0.05}, *others]
    members, alone = (
        [quick(kind, **{"env": env, "envs": 2} | x) for x in builds] for _ in range(2)
    )
    traces, trace = [], traced.Traced.__init__
    monkeypatch.setattr(traced.Traced, "__init__", lambda *x, **y: traces.append(trace(*x, **y)))
    with nk.settings(threads=1):  # so the first makes the traces that the second borrows
        nk.Population([quick(kind, env, envs=2), *members]).learn(10, progress=False)
    together = len(traces)
    for member, agent in zip(members, alone):
        assert_same_state(member, taught(agent, 10))
        assert member.curve == agent.curve
    assert together <= len(traces) - together + 1  # each resets its own
