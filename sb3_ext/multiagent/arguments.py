"""What the arguments of a Dual class come to."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.core.checks import is_count
from sb3_ext.core.errors import nearest_hint
from sb3_ext.envs.discovery import discover_agents, time_limit_of
from sb3_ext.multiagent.split_policy import STOCK_POLICIES
from sb3_ext.nn.policies.central_critic import CentralCriticPolicy
from sb3_ext.nn.policies.recurrent import RecurrentPolicy
from sb3_ext.spaces.agents import EVERYTHING, Agents, AgentSpec, Selection
from sb3_ext.spaces.parts import Part, select

AgentKwargs = Mapping[str, Mapping[str, Any]]
_OVERRIDES = ("learning_rate", "policy", "policy_kwargs", "time_feature")


def agents_of_env(env: VecEnv, algorithm: str) -> Agents:
    """The env's own split, or else one agent for all of it."""
    agents = discover_agents(env) or {"agent": AgentSpec(EVERYTHING, EVERYTHING)}
    if len(agents) == 1:
        warnings.warn(
            f"The env has no second agent, so {algorithm} trains one policy. "
            "To divide it, pass agents= or wrap the env in sb3_ext.envs.SplitAgents.",
            stacklevel=2,
        )
    return agents


def policy_arguments(
    name: str, overrides: Mapping[str, Any], agents: Agents, algorithm: str, class_of: Callable[[Any], type]
) -> dict[str, Any]:
    """From an agent's entry in ``agent_kwargs`` to its entry in those of a ``SplitPolicy``.

    :param class_of: From a policy's alias or class to its class.
    """
    if name not in agents:
        raise ValueError(f"agent_kwargs names the unknown agent {name!r}. {nearest_hint(name, agents)}")
    if not isinstance(overrides, Mapping):
        raise TypeError(f"agent_kwargs[{name!r}] must be a dict with keys from {_OVERRIDES}, not {overrides!r}.")
    for key in overrides:
        if key not in _OVERRIDES:
            raise ValueError(f"agent_kwargs[{name!r}] cannot set {key!r}. {nearest_hint(key, _OVERRIDES)}")
    arguments = dict(overrides.get("policy_kwargs") or {})
    if "use_sde" in arguments:
        raise ValueError(f"agent_kwargs[{name!r}] cannot set use_sde. Pass it to {algorithm}, for all agents.")
    if "optimizer_class" in arguments:
        arguments.setdefault("optimizer_kwargs", None)  # The shared ones were meant for another class.
    if "policy" in overrides:
        arguments["policy_class"] = class_of(overrides["policy"])
    if "learning_rate" in overrides:
        arguments["lr_schedule"] = FloatSchedule(overrides["learning_rate"])
    return arguments


def with_central_critic(policy_class: type) -> type:
    """The class that does what ``policy_class`` does, with a critic that reads more."""
    if policy_class in STOCK_POLICIES:
        return CentralCriticPolicy
    if not issubclass(policy_class, RecurrentPolicy):
        raise ValueError(f"central_critic cannot change the critic of {policy_class.__name__}. Leave one of them out.")
    return policy_class


def central_part(selection: bool | Selection, space: spaces.Space, n_frames: int) -> Part | None:
    """What ``central_critic`` picks of the joint observation. ``True`` leaves out the images of a Dict."""
    if selection is False:
        return None
    if selection is True and isinstance(space, spaces.Dict):
        selection = [key for key, member in space.spaces.items() if not is_image_space(member)] or EVERYTHING
    try:
        part = select(space, EVERYTHING if selection is True else selection, is_action=False, n_frames=n_frames)
    except ValueError as error:
        cure = " To observe the env's state(), wrap it in sb3_ext.envs.ObserveState." if selection == "state" else ""
        raise ValueError(f"central_critic={selection!r} {error}{cure}") from None
    if any(map(is_image_space, part.space.spaces.values() if isinstance(part.space, spaces.Dict) else [part.space])):
        raise ValueError(f"central_critic cannot read the images in {part.space}. Select keys that hold numbers.")
    return part


def required_time_limit(env: VecEnv | None) -> int:
    """The horizon of ``time_feature=True``."""
    limit = None if env is None else time_limit_of(env)
    if limit is None:
        raise ValueError("time_feature=True needs the env's time limit, but it has none. Pass a number of steps instead.")
    return limit


def rollout_length(n_steps: int, n_rollouts: int | None, n_envs: int) -> int:
    """The steps that each env takes between two updates."""
    if n_rollouts is None:
        return n_steps
    if not is_count(n_rollouts) or n_rollouts % n_envs:
        raise ValueError(
            f"n_rollouts must be a multiple of the {n_envs} envs, not {n_rollouts!r}. Change it, or the number of envs."
        )
    return n_steps * n_rollouts // n_envs
