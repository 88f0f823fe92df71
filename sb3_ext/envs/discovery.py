"""Finding out from an env who its agents are, how many frames it stacks, and its time limit."""

import copy
import math
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack

from sb3_ext.core.checks import is_count
from sb3_ext.envs.restoring import describe_env
from sb3_ext.envs.vec.preprocessing import wrappers_of
from sb3_ext.envs.vec.reset_steps import expect_reset_steps
from sb3_ext.spaces.agents import Agents, AgentSpec
from sb3_ext.spaces.parts import flat_size

_CURE = "Correct the lengths, remove any wrapper that changes the spaces, or pass agents= to give the split yourself."


def has_attribute(env: VecEnv, name: str) -> bool:
    """``env.has_attr(name)``, or false where that fails: not every VecEnv has the method, and SuperSuit's raises."""
    try:
        return env.has_attr(name)
    except AttributeError:
        return False


def count_frames(env: VecEnv) -> int:
    """How many frames ``env`` stacks into a flat observation."""
    return math.prod(each.stacked_obs.n_stack for each in wrappers_of(env) if isinstance(each, VecFrameStack))


def discover_agents(env: VecEnv) -> Agents | None:
    """The agents that ``env`` publishes as ``agent_specs`` or in its ``info``, if any. Reading ``info`` takes one env step."""
    observation_size = flat_size(env.observation_space)
    action_size = flat_size(env.action_space)
    if has_attribute(env, "agent_specs"):
        divided_size = (
            env.get_attr("divided_observation_size", 0)[0] if has_attribute(env, "divided_observation_size") else None
        )
        if divided_size is not None and observation_size != divided_size * count_frames(env):
            raise ValueError(
                f"SplitAgents divided {divided_size} observations, but a wrapper around it has changed them to "
                f"{env.observation_space}. Make SplitAgents the outer wrapper, or pass agents= for the new observations."
            )
        return env.get_attr("agent_specs", 0)[0]
    info = _probe(env.unwrapped)
    if not {"dual_robots", "obs_robot_len", "action_robot_len"} & info.keys():
        return None
    if observation_size is None or action_size is None:
        raise ValueError(f"The env's info gives lengths, but its observation and action spaces are not both flat. {_CURE}")
    sizes = {"obs": observation_size // count_frames(env), "action": action_size}
    return _two_robots(info, sizes) if "dual_robots" in info else _robot_and_human(info, sizes)


def pettingzoo_spaces(env: VecEnv) -> dict[str, tuple[spaces.Space, spaces.Space]]:
    """Each agent's own observation and action space, if ``env`` holds a ``PettingZooEnv``."""
    return env.get_attr("agent_spaces", 0)[0] if has_attribute(env, "agent_spaces") else {}


def is_turn_based(env: VecEnv) -> bool:
    """Whether the env's agents take turns."""
    return has_attribute(env, "is_turn_based") and bool(env.get_attr("is_turn_based", 0)[0])


def has_pettingzoo_masks(env: VecEnv, seed: int | None) -> bool:
    """Whether ``env`` holds a ``PettingZooEnv`` whose agents are given action masks.

    Finding out may reset the first env, which can change its next episode: lbforaging puts no player where one last stood. To
    keep runs reproducible, that reset uses the model's ``seed``, or else the env's.
    """
    if not has_attribute(env, "has_action_masks"):
        return False
    first_seed = env.unwrapped._seeds[0] if seed is None else seed
    return bool(env.env_method("has_action_masks", first_seed, indices=0)[0])


def _probe(env: VecEnv) -> dict[str, Any]:
    """The info of one random step. Pass an unwrapped VecEnv, so that no wrapper's statistics change."""
    queued_seeds = list(env._seeds)
    queued_options = list(env._options)
    space = copy.deepcopy(env.action_space)
    space.seed(0)
    env.reset()
    expect_reset_steps(env)  # The first step after a reset is never a reset step.
    info = env.step(np.array([space.sample() for _ in range(env.num_envs)]))[3][0]
    if has_attribute(env, "allow_early_resets"):
        env.env_method("set_wrapper_attr", "needs_reset", True)  # A strict Monitor would refuse the next reset.
    # These belong to the reset that starts training.
    env._seeds = queued_seeds
    env._options = queued_options
    return info


def _length(info: dict[str, Any], key: str) -> int:
    if key not in info:
        raise ValueError(f"The env's info announces a split, but has no {key!r}. Return it from step(), or pass agents=.")
    if not isinstance(info[key], Integral) or info[key] < 0:
        raise ValueError(f"info[{key!r}] must be a whole number of entries, not {info[key]!r}. {_CURE}")
    return int(info[key])


def _robot_and_human(info: dict[str, Any], sizes: dict[str, int]) -> Agents:
    robot = {}
    human = {}
    for field, size in sizes.items():
        robot[field] = _length(info, f"{field}_robot_len")
        human[field] = _length(info, f"{field}_human_len")
        if robot[field] + human[field] != size:
            raise ValueError(
                f"The env's info gives {field}_robot_len={robot[field]} and {field}_human_len={human[field]}, "
                f"which do not add up to the {size} entries of its space. {_CURE}"
            )
    agents = {"robot": AgentSpec(slice(0, robot["obs"]), slice(0, robot["action"]))}
    if human["action"] > 0:
        agents["human"] = AgentSpec(slice(robot["obs"], sizes["obs"]), slice(robot["action"], sizes["action"]))
    return agents


def _two_robots(info: dict[str, Any], sizes: dict[str, int]) -> Agents:
    for field, size in sizes.items():
        total = _length(info, f"{field}_robot_len")
        if total % 2:
            raise ValueError(f"With 'dual_robots', {field}_robot_len is shared by two robots, but {total} is odd. {_CURE}")
        if total != size:
            raise ValueError(
                f"With 'dual_robots', {field}_robot_len={total} must add up both robots' entries, "
                f"but the env's space has {size}. {_CURE}"
            )
    obs = sizes["obs"] // 2
    action = sizes["action"] // 2
    return {
        "robot1": AgentSpec(slice(0, obs), slice(0, action), "reward_robot1"),
        "robot2": AgentSpec(slice(obs, 2 * obs), slice(action, 2 * action), "reward_robot2"),
    }


def time_limit_of(env: VecEnv) -> int | None:
    """The number of steps after which ``env`` truncates an episode, or ``None`` if no limit is known."""
    time_limit = describe_env(env).get("time limit")
    if time_limit:
        return time_limit
    for name in ("_max_episode_steps", "max_episode_steps"):
        limit: Any = env.get_attr(name, 0)[0] if has_attribute(env, name) else None
        if is_count(limit):
            return int(limit)
    return None
