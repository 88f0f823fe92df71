"""The router, driven by a loop that has no policy, learner or buffer."""

import subprocess
import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_ext import AgentSpec
from sb3_ext.multiagent.team_router import TeamRouter
from sb3_ext.multiagent.views import View
from sb3_ext.spaces.policy_spaces import ActionAdapter
from sb3_ext.spaces.presence import ABSENT_KEY, ENDED_KEY
from sb3_ext.spaces.split import Split

AGENTS = {name: AgentSpec([index], [index], reward=f"{name}_reward") for index, name in enumerate("abc")}


class Echo(gym.Env):
    """Each agent sees ten times its index plus the step, and earns its own action. "b" leaves at step 1 of 3."""

    observation_space = spaces.Box(0, 100, (3,))
    action_space = spaces.Box(0, 100, (3,))

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.float32([0, 10, 20]), {}

    def step(self, action):
        self.steps += 1
        info = {f"{name}_reward": own for name, own in zip(AGENTS, action, strict=True)}
        info[ABSENT_KEY] = ["b"]
        if self.steps == 1:
            info[ENDED_KEY] = {"b": False}
        return np.float32([0, 10, 20]) + self.steps, 0.0, self.steps == 3, False, info


def play(groups, frozen=()):
    """One episode in which each agent acts with what it sees. The result has each step's observations and outcomes."""
    env = DummyVecEnv([Echo])
    split = Split(AGENTS, env.observation_space, env.action_space, 1)
    layout = SimpleNamespace(
        split=split,
        views={name: View(part) for name, part in split.observations.items()},
        action_adapters={name: ActionAdapter(part.space) for name, part in split.actions.items()},
        groups=groups,
        frozen=set(frozen),
        partners={},
        past_selves={},
        reads_raw=False,
        obeys_masks=False,
    )
    router = TeamRouter(layout, n_envs=1, window=10)
    obs = env.reset()
    router.restart(env)
    router.start_rollout(env, np.ones(1, bool), None)
    steps = []
    for _ in range(3):
        shared = router.share(obs)
        seen = [group.observe(shared) for group in router.groups]
        obs, rewards, dones, infos = env.step(router.env_actions(seen, shared))
        steps.append((seen, router.read(env, rewards, dones, infos)))
    return router, steps


def test_each_group_sees_and_earns_its_own_and_an_absent_agent_does_not_act():
    router, steps = play({"pair": ["a", "c"], "b": ["b"]})
    assert [seen[0].ravel().tolist() for seen, _ in steps] == [[0, 20], [1, 21], [2, 22]]
    pair, single = zip(*(outcomes for _, outcomes in steps), strict=True)
    assert [each.rewards.tolist() for each in pair] == [[0, 20], [1, 21], [2, 22]]
    assert [each.ended.tolist() for each in pair] == [[False, False], [False, False], [True, True]]
    assert [each.rewards.item() for each in single] == [10, 0, 0]
    assert [each.acted is None or each.acted.item() for each in single] == [True, False, False]
    assert all(each.ended.item() for each in single)
    assert {name: list(returns) for name, returns in router.recent_returns().items()} == {"a": [3], "b": [10], "c": [63]}


def test_a_frozen_agent_moves_the_env_but_gives_nothing_to_learn_from():
    router, steps = play({name: [name] for name in AGENTS}, frozen=["c"])
    assert [router.is_frozen(group) for group in router.groups] == [False, False, True]
    assert not any(outcomes[2].acted.any() for _, outcomes in steps)
    assert list(router.recent_returns()["c"]) == [63]


def test_the_router_imports_no_training_loop():
    code = "import sys, sb3_ext.multiagent.team_router; sys.exit('sb3_ext.algorithms' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
