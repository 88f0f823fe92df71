"""Every way to get a split, and every way to get one wrong."""

import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3.common.vec_env import VecFrameStack

from sb3_ext import AgentSpec, DualA2C, DualPPO, make_vec_env
from sb3_ext.envs import SplitAgents
from sb3_ext.spaces.split import Split
from tests.envs import CLOCK_AGENTS, TWO_AGENTS, Clock, NoiseEnv, TwoRobots, box
from tests.helpers import assert_same, collect, weights

LENGTHS = {"obs_robot_len": 3, "obs_human_len": 1, "action_robot_len": 1, "action_human_len": 1}


def test_robot_and_human_come_from_the_info_of_step(capsys):
    model = DualPPO("MlpPolicy", NoiseEnv(info=LENGTHS), verbose=1)
    assert model.agents == {"robot": AgentSpec("0:3", "0:1"), "human": AgentSpec("3:4", "1:2")}
    line = "Agent 'human' sees [3:4] (Box of shape (1,)), controls [1:2] (Box of shape (1,)), and earns the shared reward"
    assert line in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "played_by"),
    [({"partners": {"human": ["random", "random"]}}, "a pool of 2"), ({"frozen": ["human"]}, "a fixed policy")],
)
def test_an_agent_that_does_not_learn_is_announced(arguments, played_by, capsys):
    DualPPO("MlpPolicy", NoiseEnv(info=LENGTHS), verbose=1, **arguments)
    lines = [line for line in capsys.readouterr().out.splitlines() if "does not learn" in line]
    assert lines == [f"Agent 'human' is played by {played_by}, and does not learn"]


def test_two_robots_come_with_their_own_rewards_whatever_the_flags_value():
    model = DualPPO("MlpPolicy", TwoRobots(info={"dual_robots": False, "obs_robot_len": 4, "action_robot_len": 2}))
    assert model.agents == {
        "robot1": AgentSpec("0:2", "0:1", "reward_robot1"),
        "robot2": AgentSpec("2:4", "1:2", "reward_robot2"),
    }


@pytest.mark.parametrize(
    ("info", "name"),
    [({}, "agent"), ({"obs_robot_len": 4, "obs_human_len": 0, "action_robot_len": 2, "action_human_len": 0}, "robot")],
)
def test_without_a_second_agent_one_policy_trains_with_a_warning(info, name):
    with pytest.warns(UserWarning, match="trains one policy"):
        model = DualA2C("MlpPolicy", NoiseEnv(info=info))
    assert list(model.learn(10).policy.agents) == [name]


def test_looking_for_a_split_leaves_no_trace_and_builds_no_env():
    built = []

    def train(agents):
        env = make_vec_env(lambda: built.append(1) or NoiseEnv(info=LENGTHS), 2, seed=3, normalize=True)
        model = DualA2C("MlpPolicy", env, agents=agents)
        assert env.obs_rms.count < 1
        return collect(model).agents["robot"].observations[0], model.agents

    found, agents = train(None)
    assert_same(found, train(agents)[0])
    assert len(built) == 4


def test_a_wrapper_publishes_the_split():
    def train(env, agents=None):
        return weights(DualA2C("MlpPolicy", make_vec_env(env, 2, normalize=True), agents=agents, seed=0).learn(50))

    assert_same(train(lambda: SplitAgents(Clock(), CLOCK_AGENTS)), train(Clock, CLOCK_AGENTS))
    with pytest.raises(ValueError, match="belong to no agent"):
        SplitAgents(Clock(), {"a": CLOCK_AGENTS["a"]})


@pytest.mark.parametrize("published", [False, True])
def test_each_agent_sees_its_entries_of_every_stacked_frame(published):
    env = VecFrameStack(make_vec_env(lambda: SplitAgents(Clock(), CLOCK_AGENTS)), 2)
    buffers = collect(DualA2C("MlpPolicy", env, agents=None if published else CLOCK_AGENTS)).agents
    assert buffers["b"].observations[3, 0].tolist() == [-2, 2, -3, 2]


def test_a_time_feature_can_reach_both_agents_and_never_lands_in_one_by_accident():
    def timed():
        return TimeFeatureWrapper(TwoRobots(info=LENGTHS), max_steps=10)

    with pytest.raises(ValueError, match=r"do not add up to the 5 entries.*remove any wrapper.*agents="):
        DualA2C("MlpPolicy", timed())
    agents = {"robot": AgentSpec([0, 1, 2, -1], [0]), "human": AgentSpec([3, -1], [1])}
    for buffer in collect(DualA2C("MlpPolicy", timed(), agents=agents, seed=0)).agents.values():
        assert buffer.observations[:2, 0, -1].tolist() == pytest.approx([1, 0.9])


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({**LENGTHS, "obs_human_len": 2}, "obs_robot_len=3 and obs_human_len=2, which do not add up to the 4"),
        ({**LENGTHS, "action_robot_len": 2}, "action_robot_len=2 and action_human_len=1, which do not add up to the 2"),
        ({**LENGTHS, "obs_robot_len": "3"}, "must be a whole number"),
        ({"obs_robot_len": 3}, "has no 'obs_human_len'"),
        ({"dual_robots": 1, "obs_robot_len": 3, "action_robot_len": 2}, "3 is odd"),
        ({"dual_robots": 1, "obs_robot_len": 2, "action_robot_len": 2}, "the env's space has 4"),
    ],
)
def test_lengths_that_do_not_fit_are_refused(info, message):
    with pytest.raises(ValueError, match=message):
        DualPPO("MlpPolicy", NoiseEnv(info=info))


@pytest.mark.parametrize(
    ("right", "error", "message"),
    [
        ({"obs": "2:4", "action": "0:2"}, ValueError, "Action 0 belongs to both 'left' and 'right'.*remove it"),
        (None, ValueError, r"Actions \[1\] belong to no agent.*add them"),
        ({"obs": "2:5", "action": [1]}, ValueError, "'right': obs='2:5' is out of range.*4 entries"),
        ({"obs": [4], "action": [1]}, ValueError, r"'right': obs=\[4\] is out of range"),
        ({"obs": [0], "action": [-3]}, ValueError, r"'right': action=\[-3\] is out of range"),
        ({"obs": "2:2", "action": [1]}, ValueError, "empty slice"),
        ({"obs": [], "action": [1]}, ValueError, "is empty"),
        ({"obs": [0], "action": [1, -1]}, ValueError, "repeats an index"),
        ({"obs": "arm", "action": [1]}, ValueError, "not a Dict"),
        ({"obs": [0.5], "action": [1]}, TypeError, "'right': obs must be a slice"),
        ({"obs": [True], "action": [1]}, TypeError, "obs must be a slice"),
        ({"obs": 186, "action": [1]}, TypeError, "obs must be a slice"),
        ({"obs": [0], "actions": [1]}, ValueError, "Did you mean 'action'"),
        ({"obs": [0]}, ValueError, "has no 'action'"),
        ({"obs": [0], "action": [1], "reward": 1}, TypeError, "reward must name a key"),
        ("2:4", TypeError, "must be an AgentSpec"),
    ],
)
def test_a_bad_spec_is_refused_with_its_cause(right, error, message):
    with pytest.raises(error, match=message):
        DualPPO("MlpPolicy", NoiseEnv(), agents={"left": TWO_AGENTS["left"], **({"right": right} if right else {})})


@pytest.mark.parametrize(
    ("observation_space", "action_space", "spec", "message"),
    [
        (spaces.Dict({"arm": box(2)}), box(1), ("arms", ":"), "no 'arms'. Did you mean 'arm'"),
        (spaces.Dict({"arm": box(2)}), box(1), ("0:2", ":"), "must name keys"),
        (box(2), spaces.Discrete(4), (":", "0:2"), "cannot divide Discrete"),
        (box(2), spaces.Dict({"x": box(1), "y": spaces.Discrete(2)}), (":", ":"), "one kind of action"),
        (box(2), spaces.Dict({"x": box(1, bound=np.inf)}), (":", "x"), "finite lower and upper bound"),
    ],
)
def test_a_spec_that_does_not_fit_the_space_is_refused(observation_space, action_space, spec, message):
    with pytest.raises(ValueError, match=message):
        DualPPO("MlpPolicy", NoiseEnv(observation_space, action_space), agents={"only": AgentSpec(*spec)})


def test_a_wrapper_that_moves_the_published_indices_is_refused():
    with pytest.raises(ValueError, match="divided 4 observations, but a wrapper around it"):
        DualA2C("MlpPolicy", TimeFeatureWrapper(SplitAgents(TwoRobots(), TWO_AGENTS), max_steps=10))


def test_looking_for_a_split_does_not_upset_a_strict_monitor():
    env = make_vec_env(TwoRobots, monitor_kwargs={"allow_early_resets": False})
    assert DualA2C("MlpPolicy", env).learn(10).num_timesteps == 10


def test_a_missing_reward_key_stops_the_first_step():
    model = DualPPO("MlpPolicy", Clock(), agents={**CLOCK_AGENTS, "b": {**CLOCK_AGENTS["b"], "reward": "bee"}})
    with pytest.raises(ValueError, match=r"Agent 'b' takes its reward from info\['bee'\].*only \['a', 'b'.*reward=None"):
        model.learn(100)
    assert model.num_timesteps == 1


@pytest.mark.parametrize("seed", range(20))
def test_joining_undoes_any_division(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(2, 12))
    groups = np.split(rng.permutation(size), np.unique(rng.integers(1, size, size=3)))
    split = Split({str(i): AgentSpec(group, group) for i, group in enumerate(groups)}, box(size), box(size))
    joint = rng.normal(size=(3, size)).astype(np.float32)
    assert_same(split.join([part.take(joint) for part in split.observations.values()]), joint)
