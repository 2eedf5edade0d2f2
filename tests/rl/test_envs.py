"""Environments on tensors: the shipped tasks, their instances, and their Gymnasium form."""

import copy
import functools
import math
import pickle
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest

import netkiln as nk
from netkiln import ops
from netkiln.errors import DataError, ShapeError, UsageError
from netkiln.rl import envs
from netkiln.rl.envs.instances import Instances

gym = pytest.importorskip("gymnasium")
spaces = gym.spaces

SHIPPED = [getattr(envs, name) for name in envs.__all__ if name != "Environment"]
TWINS = {
    "CartPole-v1": (envs.CartPole, [-2.5, -3, -0.25, -3], [2.5, 3, 0.25, 3]),
    "Pendulum-v1": (envs.Pendulum, [-math.pi, -8], [math.pi, 8]),
    "Acrobot-v1": (envs.Acrobot, [-math.pi, -math.pi, -6, -9], [math.pi, math.pi, 6, 9]),
    "MountainCar-v0": (envs.MountainCar, [-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": (envs.MountainCarContinuous, [-1.2, -0.07], [0.6, 0.07]),
}


class Running:
    """Instances with their compiled reset and step."""

    def __init__(self, environments):
        self.instances = Instances(environments)
        self.reset = nk.compile(seed=1)(self.instances.reset)
        self._step = nk.compile(action="Row C", seed=2)(
            lambda action: self.instances.step(action.rename(Row="N"))
        )
        self.first = self.reset()

    def step(self, action):
        return self._step(np.reshape(action, (self.instances.count, -1)))


@dataclass(frozen=True)
class Counter(envs.Environment):
    """Counts up by `stride` times the action, from a random start below 1, until `end`."""

    stride: float = 1.0
    end: float = 100.0

    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(3)

    def reset(self):
        return ops.uniform()

    def step(self, state, action):
        state += self.stride * action
        return state, action, state >= self.end

    def observe(self, state):
        return state.expand(C=1)


def variant(**members):
    return dataclass(frozen=True)(type("Mine", (Counter,), members))


def compare_step(ours, theirs, state, action, tolerance):
    ours.state, theirs.state = state, np.array(state, "float64")
    theirs.steps_beyond_terminated = None
    found, expected = ours.step(action), theirs.step(action)
    np.testing.assert_allclose(found[0], expected[0], rtol=tolerance, atol=tolerance)
    assert found[1] == pytest.approx(expected[1], rel=1e-5, abs=1e-6)
    assert found[2] == expected[2]
    return found


@pytest.mark.parametrize("name", TWINS)
def test_each_step_is_that_of_gymnasium(name, rng):
    kind, low, high = TWINS[name]
    ours, theirs = kind().to_gymnasium(), gym.make(name).unwrapped
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space,
        theirs.action_space,
    )
    assert kind().time_limit == gym.spec(name).max_episode_steps
    theirs.reset(seed=0)
    ours.action_space.seed(0)
    tolerance = 2e-5 if kind is envs.Acrobot else 2e-6  # four evaluations, of speeds up to 20
    endings = 0
    for _ in range(1000):  # all over the states, and a quarter of each number at a bound
        state = np.clip(rng.uniform(-1 / 6, 7 / 6, len(low)), 0, 1) * np.subtract(high, low) + low
        action = ours.action_space.sample()
        action = 1.5 * action if isinstance(action, np.ndarray) else action
        endings += compare_step(ours, theirs, state.astype("float32"), action, tolerance)[2]
    assert endings == 0 if kind is envs.Pendulum else 20 < endings < 980
    ours.reset(seed=0)
    for _ in range(200):  # and along episodes
        if compare_step(ours, theirs, ours.state, ours.action_space.sample(), tolerance)[2]:
            ours.reset()


@pytest.mark.parametrize("sign", [-1, 1])
def test_the_acrobot_is_held_to_its_top_speeds(sign):
    ours, theirs = envs.Acrobot(dt=0.01).to_gymnasium(), gym.make("Acrobot-v1").unwrapped
    theirs.dt = 0.01
    for state, limited in [((0, 0, 13, 0), 4), ((0, 0, 0, 30), 5)]:
        found = compare_step(ours, theirs, sign * np.array(state, "float32"), 1, 2e-5)[0]
        assert sign * found[limited] == ours.observation_space.high[limited]


@pytest.mark.parametrize(
    ("name", "fields", "attributes"),
    [
        (
            "CartPole-v1",
            {"gravity": 5, "cart_mass": 2, "pole_mass": 0.5, "length": 0.8, "force": 7, "dt": 0.03},
            {
                "gravity": 5,
                "total_mass": 2.5,
                "masspole": 0.5,
                "length": 0.8,
                "polemass_length": 0.4,
            }
            | {"force_mag": 7, "tau": 0.03},
        ),
        ("Pendulum-v1", {"gravity": 4, "mass": 2, "length": 0.7}, {"g": 4, "m": 2, "l": 0.7}),
        (
            "Acrobot-v1",
            {
                "upper_mass": 2,
                "lower_mass": 0.5,
                "upper_length": 1.4,
                "lower_length": 0.6,
                "inertia": 0.3,
            },
            {"LINK_MASS_1": 2, "LINK_MASS_2": 0.5, "LINK_LENGTH_1": 1.4, "LINK_MOI": 0.3}
            | {"LINK_COM_POS_1": 0.7, "LINK_COM_POS_2": 0.3},
        ),
        ("MountainCar-v0", {"force": 0.01, "gravity": 0.005}, {"force": 0.01, "gravity": 0.005}),
    ],
)
def test_other_constants_give_the_physics_of_gymnasium(name, fields, attributes, rng):
    kind, low, high = TWINS[name]
    ours, theirs = kind(**fields).to_gymnasium(), gym.make(name).unwrapped
    vars(theirs).update(attributes)
    ours.action_space.seed(0)
    for _ in range(20):
        state = (rng.uniform(low, high) / 4).astype("float32")
        compare_step(ours, theirs, state, ours.action_space.sample(), 1e-5)


@pytest.mark.parametrize("name", TWINS)
def test_episodes_start_as_those_of_gymnasium(name):
    ours, theirs = Running([TWINS[name][0]()] * 4000).first.inputs[0], gym.make(name)
    theirs.reset(seed=0)
    expected = np.array([theirs.reset()[0] for _ in range(4000)])
    width = np.ptp(expected, axis=0) + 1e-9
    for share, tolerance in [(0, 0.01), (0.25, 0.05), (0.5, 0.05), (0.75, 0.05), (1, 0.01)]:
        gap = np.quantile(ours, share, axis=0) - np.quantile(expected, share, axis=0)
        assert (abs(gap) / width < tolerance).all()
    assert (abs(np.cov(ours.T) - np.cov(expected.T)) / np.outer(width, width) < 0.01).all()


@pytest.mark.filterwarnings("ignore:.*WARN.*(infinity|symmetric|not having a spec)")
@pytest.mark.parametrize("kind", SHIPPED)
def test_each_is_a_gymnasium_environment_that_can_be_drawn(kind):
    from gymnasium.utils.env_checker import check_env

    env = kind().to_gymnasium("rgb_array")
    check_env(env)
    env.reset(seed=0)
    before = env.render()
    for _ in range(3):
        env.step(env.action_space.high if isinstance(env.action_space, spaces.Box) else 0)
    assert before.shape == env.render().shape and (before != env.render()).any()


@pytest.mark.parametrize("kind", SHIPPED)
def test_instances_step_as_single_environments_do(kind):
    running, single = Running([kind()] * 3), kind().to_gymnasium()
    single.action_space.seed(0)
    single.reset(seed=0)
    for _ in range(4):
        state = [x.numpy() for name, x in running.instances.variables.items() if name != "elapsed"]
        actions = [single.action_space.sample() for _ in range(3)]
        stepped = running.step(actions)
        for row, action in enumerate(actions):
            single.state = [x[row] for x in state]
            observation, reward, terminated, *_ = single.step(action)
            parts = observation.values() if isinstance(observation, dict) else [observation]
            for found, expected in zip(stepped.reached.inputs, parts, strict=True):
                np.testing.assert_allclose(found[row], expected, rtol=1e-6, atol=1e-6)
            assert stepped.reward[row] == pytest.approx(reward)
            assert stepped.terminated[row] == terminated


def play(env, policy, seed):
    (observation, _), total, has_ended = env.reset(seed=seed), 0, False
    while not has_ended:
        observation, reward, terminated, truncated, _ = env.step(policy(observation))
        total, has_ended = total + reward, terminated or truncated
    return total, terminated


def test_every_apple_can_be_caught_and_a_stone_ends_the_game(rng):
    def chasing(channel):
        def policy(image):
            assert image.sum((0, 1)).tolist() == [255] * 3
            columns = image.max(0).argmax(0)
            return 1 + np.sign(columns[channel] - columns[0])

        return policy

    env = envs.Orchard().to_gymnasium()
    assert {play(env, chasing(1), seed) for seed in range(20)} == {(20, False)}
    assert {play(env, chasing(2), seed) for seed in range(20)} == {(0, True)}
    assert 0.5 < np.mean([play(env, lambda _: rng.integers(3), x)[0] for x in range(100)]) < 1.5


@pytest.mark.parametrize("bits", [1, 3, 12])
def test_flipping_the_wrong_bits_reaches_the_goal_in_time(bits):
    env = envs.BitFlipping(bits).to_gymnasium()

    def wrong(observation):
        return observation["achieved_goal"] != observation["desired_goal"]

    assert env.environment.time_limit == bits
    for seed in range(30):
        distance = wrong(env.reset(seed=seed)[0]).sum()
        assert distance and play(env, lambda x: wrong(x).argmax(), seed) == (1 - distance, True)


def test_goals_are_judged_singly_and_in_batches(rng):
    env, (a, b) = envs.BitFlipping(2).to_gymnasium(), rng.integers(2, size=(2, 5, 7, 2))
    same = (a == b).all(-1)
    np.testing.assert_array_equal(env.compute_reward(a, b, None), same - 1.0)
    np.testing.assert_array_equal(env.compute_terminated(a, b, None), same)
    assert env.compute_reward([0, 1], [0, 1], {}) == 0 and not env.compute_truncated([0, 1], [0, 1])
    assert env.compute_reward(a[0, :0], b[0, :0], []).shape == (0,)
    with pytest.raises(ShapeError, match=r"end in the shape \(2,\)"):
        env.compute_reward(a[..., :1], b, None)
    assert not hasattr(envs.CartPole().to_gymnasium(), "compute_reward")


def test_goals_are_judged_by_the_fields_of_their_instance():
    goal = spaces.Box(0, 9, (1,))
    kind = variant(
        observation_space=spaces.Dict(achieved_goal=goal, desired_goal=goal),
        observe=lambda self, x: dict.fromkeys(["achieved_goal", "desired_goal"], x.expand(C=1)),
        compute_reward=lambda self, a, b: self.stride * (a - b).sum(),
    )
    instances = Instances([kind(1), kind(10)])
    judge = nk.compile(a="N C", b="N C", at="N")(
        lambda a, b, at: (instances.judge(a, b, at), instances.judge(a, b))
    )
    own, first = judge(np.array([[1.0], [2], [3]]), np.zeros((3, 1)), np.array([1, 0, 1]))
    assert (own[0].tolist(), first[0].tolist(), own[1].any()) == ([10, 2, 30], [1, 2, 3], False)


def test_an_ending_keeps_its_last_observation_and_a_time_limit_is_no_termination():
    running = Running([Counter(end=2), Counter(time_limit=3), Counter(stride=5)])
    steps = [running.step([1, 1, 1]) for _ in range(6)]
    reached, following = (
        np.array([x.inputs[0][:, 0] for x in seen]).T
        for seen in zip(*((x.reached, x.following) for x in steps))
    )
    assert np.floor(reached).tolist() == [[1, 2] * 3, [1, 2, 3] * 2, [5, 10, 15, 20, 25, 30]]
    assert np.floor(following).tolist() == [[1, 0] * 3, [1, 2, 0] * 2, [5, 10, 15, 20, 25, 30]]
    assert np.argwhere([x.terminated for x in steps]).tolist() == [[1, 0], [3, 0], [5, 0]]
    assert np.argwhere([x.truncated for x in steps]).tolist() == [[2, 1], [5, 1]]
    assert steps[0].reward.dtype == "float32" and steps[0].reached.mask is None


def test_each_instance_and_episode_draws_anew_inside_a_loop():
    noisy = variant(observe=lambda self, x: (x + ops.uniform()).expand(C=1))
    instances = Instances([noisy(time_limit=2)] * 4)

    @nk.compile(seed=0)
    def run():
        def turn(i, found):
            stepped = instances.step(ops.constant(np.zeros((4, 1), int), "N C"))
            both = [x.inputs[0] for x in (stepped.reached, stepped.following)]
            return ops.put(found, i, ops.concat(both), "T")

        instances.reset()
        return ops.fori_loop(0, 6, turn, ops.constant(np.zeros((6, 4, 2)), "T N C"))

    found = run()
    np.testing.assert_array_equal(found[::2, :, 0], found[::2, :, 1])  # one look at one state
    assert len(np.unique(found)) == 4 * 9


def test_the_variables_hold_all_the_state():
    first, second = (Running([envs.CartPole(time_limit=5)] * 2) for _ in range(2))
    for _ in range(3):
        first.step([0, 1])
    assert list(first.instances.variables)[:3] == ["elapsed", "state.position", "state.velocity"]
    for name, x in first.instances.variables.items():
        second.instances.variables[name].assign(x.numpy())
    for is_last in (False, True):
        a, b = first.step([1, 0]), second.step([1, 0])
        np.testing.assert_array_equal(a.reached.inputs, b.reached.inputs)
        assert b.truncated.tolist() == [is_last] * 2


@dataclass(frozen=True)
class Everything(envs.Environment):
    """Reductions, loops, branches and writes, on axes that are named as the library's own are."""

    observation_space = spaces.Tuple(
        [spaces.Box(0, 255, (2, 3), "uint8"), spaces.Dict(total=spaces.Discrete(99, start=-9))]
    )
    action_space = spaces.MultiDiscrete([[2, 3]], start=[[0, 1]])

    def reset(self):
        return {"board": ops.constant(np.zeros((2, 3), int), "N T"), "steps": [0, None]}

    def step(self, state, action):
        row, amount = (ops.take(action.squeeze("C0"), ops.constant(i), "C1") for i in range(2))
        added = ops.while_loop(lambda x: x < amount, lambda x: x + 1, 0)
        board = ops.put(state["board"], row, added, "N", mode="add")
        reward = ops.cond(row == 0, board.sum, board.max)
        return (
            {"steps": [state["steps"][0] + 0.5, None], "board": board.transpose("T", "N")},
            reward,
            False,
        )

    def observe(self, state):
        return state["board"], {"total": state["board"].sum() - 9}

    def action_mask(self, state):
        return ops.arange("K", 5) != 4 * state["steps"][0]


@pytest.mark.parametrize("engine", ["native", "numpy"])
def test_operations_mean_for_each_instance_what_they_mean_alone(engine):
    with nk.settings(engine=engine):
        running = Running([Everything()] * 2)
        stepped = running.step([[0, 2], [1, 3]])
    board, total = stepped.following.inputs
    assert (board.dtype, total.dtype, running.instances.has_masks) == ("uint8", "int64", True)
    assert board.tolist() == [[[2] * 3, [0] * 3], [[0] * 3, [3] * 3]]
    assert (total.tolist(), stepped.reward.tolist()) == ([-3, 0], [6, 3])
    assert stepped.following.mask.tolist() == [[True, True, False, True, True]] * 2
    assert running.first.mask.tolist() == [[False, True, True, True, True]] * 2


def test_nested_spaces_and_masks_reach_gymnasium():
    env = Everything().to_gymnasium()
    assert env.reset()[1]["action_mask"].tolist() == [0, 1, 1, 1, 1]
    observation, reward, *_, info = env.step([[1, 3]])
    assert observation in env.observation_space and (observation[1], reward) == ({"total": 0}, 3)
    assert info["action_mask"].dtype == "int8"
    env.state = {"steps": [0, None], "board": [[1, 1, 1], [0, 0, 0]]}
    assert env.step([[0, 1]])[1] == 6
    with pytest.raises(DataError, match="Everything acts in MultiDiscrete"):
        env.step([[0, 0]])


def test_fields_that_differ_give_each_instance_its_own_physics():
    poles = [envs.CartPole(length=x, gravity=g) for x, g in zip(np.linspace(0.2, 1, 3), [5, 9, 20])]
    running = Running(poles)
    reached = running.step([1, 1, 1]).reached.inputs[0]
    for pole, start, found in zip(poles, running.first.inputs[0], reached):
        single = pole.to_gymnasium()
        single.state = start
        np.testing.assert_allclose(found, single.step(1)[0], rtol=1e-5)


def test_what_is_worked_out_from_a_field_differs_with_it():
    def set_triple(self):
        object.__setattr__(self, "triple", 3 * self.stride)

    kind = variant(
        __post_init__=set_triple,
        double=functools.cached_property(lambda self: 2 * self.stride),
        step=lambda self, x, action: (x, self.double + 10 * self.triple, False),
    )
    first = kind(1)
    assert first.double == 2
    assert Running([first, kind(2)]).step([0, 0]).reward.tolist() == [32, 64]


@pytest.mark.parametrize(
    ("environments", "message"),
    [
        ([], "list of environments of one class"),
        (Counter(), "list of environments of one class"),
        ([Counter(), envs.CartPole()], "one class, .* but got CartPole, Counter"),
        ([envs.Pendulum(), envs.Pendulum(max_torque=1)], "Pendulum need the same action_space"),
        ([envs.BitFlipping(3), envs.BitFlipping(4)], "need the same observation_space"),
        ([Counter(), Counter(end=None)], "end differs .* must be a number in each"),
    ],
)
def test_instances_that_do_not_go_together_are_refused(environments, message):
    with pytest.raises(UsageError, match=message):
        Instances(environments)


@pytest.mark.parametrize("use", [lambda x: 1 if x > 1 else 0, math.sqrt, lambda x: len(range(x))])
def test_a_field_that_differs_cannot_be_a_python_value(use):
    kind = variant(step=lambda self, x, action: (x + self.stride, use(self.end), False))
    Instances([kind(1, 2), kind(2, 2)])
    with pytest.raises(UsageError, match=r"^end differs between the instances of Mine.*Mine\.step"):
        Instances([kind(1, 1), kind(2, 2)])


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"action_space": 3}, "action_space of Mine must be one of gymnasium.spaces"),
        ({"action_space": spaces.Text(3)}, "Mine: No agent acts in"),
        ({"reset": lambda _: np.zeros(2)}, "Mine.reset: .* is a ndarray"),
        (
            {"step": lambda _, x, a: (x, 0, False, False, {})},
            r"Mine.step: .*\(state, reward, term",
        ),
        ({"step": lambda _, x, a: ((x, x), 0, False)}, "Mine.step: .*keep the parts"),
        ({"step": lambda _, x, a: (x.expand(C=2), 0, False)}, "Mine.step: .*keep its axes"),
        ({"step": lambda _, x, a: (a, 0, False)}, "Mine.step: .*its dtype"),
        (
            {"step": lambda _, x, a: (x, x.expand(C=1), False)},
            "Mine.step: The reward must have no",
        ),
        ({"step": lambda _, x, a: (x, False, x)}, "Mine.step: .*must be one bool"),
        ({"step": lambda _, x, a: (x, 1 if a else 0, False)}, "Mine.step: Python cannot branch"),
        ({"observe": lambda _, x: x}, r"Mine.observe: .*shape \(1,\)"),
        ({"observe": lambda _, x: [x]}, "Mine.observe: .*is a list"),
        ({"observation_space": spaces.Dict(a=spaces.Discrete(2))}, "Mine.observe: .*a dict"),
        ({"action_mask": lambda _, x: ops.arange("C", 2) > 0}, "Mine.action_mask: .*C=3"),
        ({"action_mask": 0, "action_space": spaces.Box(0, 1)}, "actions are not discrete"),
        ({"compute_reward": lambda _, a, b: 0}, "Mine has a compute_reward, so"),
    ],
)
def test_a_mistake_in_the_code_is_named_at_once(members, message):
    env = variant(**members)()
    for use in (env.to_gymnasium, lambda: Instances([env] * 2)):
        with pytest.raises((UsageError, ShapeError), match=message):
            use()


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"step": lambda _, x, a: (x + a, 1 / (2 - a), False)}, "Mine.step: The reward is inf"),
        (
            {"observe": lambda _, x: ops.sqrt(2 - x).expand(C=1)},
            "Mine.observe: The observation holds nan",
        ),
        (
            {"observation_space": spaces.Discrete(2), "observe": lambda _, x: x.astype("int64")},
            "Mine.observe: The observation holds 2, which lies outside",
        ),
        (
            {
                "observation_space": spaces.Box(0, 255, (1,), "uint8"),
                "observe": lambda _, x: ops.floor(x).expand(C=1) * 128,
            },
            "Mine.observe: The observation holds 256.0, which lies outside",
        ),
        (
            {"action_mask": lambda _, x: (x < 2).expand(C=3)},
            "Mine.action_mask: .*allows no action",
        ),
    ],
)
def test_a_bad_value_is_named_and_changes_nothing(members, message):
    env = variant(**members)()
    running, single = Running([env] * 2), env.to_gymnasium()
    before = running.instances.variables["state"].numpy()
    with pytest.raises(DataError, match=message):
        running.step([0, 2])
    np.testing.assert_array_equal(running.instances.variables["state"].numpy(), before)
    single.reset()
    with pytest.raises(DataError, match=message):
        single.step(2)
    assert single.state < 1 and single.elapsed == 0


def test_only_a_terminated_state_may_allow_nothing():
    kind = variant(action_mask=lambda _, x: (x < 2).expand(C=3))
    stepped = Running([kind(end=2)]).step([2])
    assert not stepped.reached.mask.any() and stepped.following.mask.all()
    with pytest.raises(DataError, match="allows no action"):
        Running([kind(time_limit=1)]).step([2])


def test_a_new_default_for_the_time_limit_holds_and_stays_a_keyword():
    @dataclass(frozen=True)
    class Short(envs.Environment):
        size: int
        time_limit = 7

    class Undecorated(envs.CartPole):
        length = 2.0

    assert (Short(3).size, Short(3).time_limit) == (3, 7)
    assert repr(replace(Short(3), time_limit=9)) == "Short(size=3, time_limit=9)"
    with pytest.raises(UsageError, match=r"Undecorated sets fields, so it needs @dataclass"):
        Undecorated()
    with pytest.raises(UsageError, match="Short needs an observation_space"):
        Short(3).to_gymnasium()


@pytest.mark.parametrize(
    "fields", [{"time_limit": 0}, {"length": "1"}, {"length": math.nan}, {"length": [1, 2]}]
)
def test_a_bad_field_is_refused(fields):
    with pytest.raises(UsageError, match=f"{next(iter(fields))} of CartPole must be"):
        envs.CartPole(**fields)


def test_a_seed_fixes_all_draws_and_a_copy_goes_on_alike():
    def rest(env):
        steps = [env.step(1) for _ in range(20)]
        return [x[0].tobytes() for x in [*steps, env.reset()]], [x[3] for x in steps]

    env, other = (envs.Orchard(4, time_limit=12).to_gymnasium() for _ in range(2))
    for x in (env, other):
        x.reset(seed=1)
        x.step(0)
    twins = [other, copy.deepcopy(env), pickle.loads(pickle.dumps(env))]
    expected = rest(env)
    assert expected[1].index(True) == 10 and len(set(expected[0])) > 6
    assert [rest(x) for x in twins] == [expected] * 3
    env.reset(seed=2)
    env.step(0)
    assert rest(env) != expected


def test_gymnasium_makes_vectors_of_them():
    vector = gym.vector.SyncVectorEnv([Counter(time_limit=1).to_gymnasium] * 3)
    assert len(np.unique(vector.reset(seed=0)[0])) == 3
    assert vector.step(np.arange(3))[3].all()
    assert vector.envs[0].action_space is not vector.envs[1].action_space


def test_misuse_of_the_gymnasium_form_is_refused():
    env, pendulum = envs.CartPole().to_gymnasium(), envs.Pendulum().to_gymnasium()
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    env.reset(), pendulum.reset()
    for x, action in [(env, 2), (env, 0.5), (env, [0, 1]), (env, "a"), (pendulum, [np.nan])]:
        with pytest.raises(DataError, match="acts in"):
            x.step(action)
    before = env.state
    for state in (0, [0, 0, 0], [0, 0, 0, [1, 2]]):
        with pytest.raises(ShapeError, match="The state"):
            env.state = state
    assert env.state == before
    with pytest.raises(UsageError, match="Counter needs draw"):
        Counter().to_gymnasium("human")
    assert isinstance(envs.CartPole().to_gymnasium("human"), gym.wrappers.HumanRendering)


def test_environments_are_saved_by_their_fields(tmp_path):
    saved = {"all": [kind() for kind in SHIPPED], "own": Counter(stride=2, time_limit=9)}
    nk.save(saved, tmp_path / "all.nk")
    assert nk.restore({}, tmp_path / "all.nk") == saved

    nk.save({"env": envs.CartPole(length=np.float64(0.6))}, tmp_path / "env.nk")
    nk.save(nk.Sequential(nk.Input(C=1), nk.Dense(1)), tmp_path / "model.nk")
    script = (
        "import sys, netkiln as nk; nk.load('model.nk'); print('netkiln.rl.envs' in sys.modules, "
        "nk.restore({}, 'env.nk'), 'gymnasium' in sys.modules)"
    )
    found = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert found.strip() == "False {'env': CartPole(length=0.6)} False"
