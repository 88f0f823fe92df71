"""Checking and resolving the constructor arguments of the Dual classes."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.core.checks import is_count
from sb3_ext.core.errors import nearest_hint
from sb3_ext.core.ranges import Range
from sb3_ext.envs.discovery import discover_agents, time_limit_of
from sb3_ext.multiagent.sharing import Groups, agents_named, names_in, unlike_settings_error
from sb3_ext.multiagent.split_policy import STOCK_POLICIES
from sb3_ext.nn.policies.central_critic import CentralCriticPolicy
from sb3_ext.nn.policies.recurrent import RecurrentPolicy
from sb3_ext.spaces.agents import EVERYTHING, Agents, AgentSpec, Selection
from sb3_ext.spaces.parts import Part, select

AgentKwargs = Mapping[str, Mapping[str, Any]]
_OVERRIDES = ("learning_rate", "policy", "policy_kwargs", "time_feature", "gamma", "ent_coef")
_NO_REPLAY_OPTION = "A team has a replay buffer of its own, which draws uniformly."
_NO_FURTHER_NOISE = "Its actors explore by their entropy: raise ent_coef."
_UNSUPPORTED_OPTIONS = {
    **dict.fromkeys(("action_noise", "lattice_noise", "use_sde", "use_sde_at_warmup"), _NO_FURTHER_NOISE),
    **dict.fromkeys(("replay_buffer_class", "replay_buffer_kwargs", "optimize_memory_usage"), _NO_REPLAY_OPTION),
    "prioritized_replay": _NO_REPLAY_OPTION,
    **dict.fromkeys(("self_play", "time_feature", "action_masks", "n_rollouts"), "DualPPO has it."),
}
_IGNORED_SETTINGS = (
    "sde_sample_freq",
    "lattice_noise_steps",
    "prioritized_replay_alpha",
    "prioritized_replay_beta0",
    "prioritized_replay_beta_iters",
)
"""Settings of the unsupported options. As in SAC, they have no effect while their option is off."""


def refuse_options_of_others(arguments: Mapping[str, Any], algorithm: str) -> dict[str, Any]:
    """Raise if an option of SAC or DualPPO that an off-policy team lacks is on. Return the remaining arguments."""
    for name, cure in _UNSUPPORTED_OPTIONS.items():
        if arguments.get(name):
            raise ValueError(f"{algorithm} does not support {name}. Leave it out. {cure}")
    return {name: value for name, value in arguments.items() if name not in (*_UNSUPPORTED_OPTIONS, *_IGNORED_SETTINGS)}


def agents_of_env(env: VecEnv, algorithm: str) -> Agents:
    """The agents that the env declares. If it declares none, a single agent sees and controls everything."""
    agents = discover_agents(env) or {"agent": AgentSpec(EVERYTHING, EVERYTHING)}
    if len(agents) == 1:
        warnings.warn(
            f"The env has no second agent, so {algorithm} trains one policy. "
            "To divide it, pass agents= or wrap the env in sb3_ext.envs.SplitAgents.",
            stacklevel=2,
        )
    return agents


def kwargs_by_agent(agent_kwargs: AgentKwargs | None, groups: Groups) -> dict[str, dict[str, Any]]:
    """Check ``agent_kwargs``, and copy each group's entry to the agents of that group."""
    by_agent: dict[str, dict[str, Any]] = {}
    for name, overrides in (agent_kwargs or {}).items():
        if name not in names_in(groups):
            raise ValueError(f"agent_kwargs names the unknown agent {name!r}. {nearest_hint(name, names_in(groups))}")
        if not isinstance(overrides, Mapping):
            raise TypeError(f"agent_kwargs[{name!r}] must be a dict with keys from {_OVERRIDES}, not {overrides!r}.")
        for key in overrides:
            if key not in _OVERRIDES:
                raise ValueError(f"agent_kwargs[{name!r}] cannot set {key!r}. {nearest_hint(key, _OVERRIDES)}")
        for agent in agents_named(name, groups):
            by_agent.setdefault(agent, {}).update(overrides)
    return by_agent


def own_number(key: str, group: str, names: Sequence[str], by_agent: AgentKwargs) -> float | None:
    """The ``gamma`` or ``ent_coef`` that ``agent_kwargs`` gives the agents of a group, if any."""
    value = by_agent.get(names[0], {}).get(key)
    for name in names:
        if by_agent.get(name, {}).get(key) != value:
            raise unlike_settings_error(group, names[0], name)
    if value is None:
        return None
    allowed = Range(0, 1) if key == "gamma" else Range(-math.inf, is_finite=True)
    if isinstance(value, bool) or not isinstance(value, Real) or float(value) not in allowed:
        kind = "a number from 0 to 1" if key == "gamma" else "a finite number"
        raise ValueError(f"The {key} of agent {names[0]!r} must be {kind}, not {value!r}. Only the model's takes a schedule.")
    return float(value)


def policy_arguments(
    name: str, overrides: Mapping[str, Any], algorithm: str, class_of: Callable[[Any], type]
) -> dict[str, Any]:
    """Convert an agent's entry in a model's ``agent_kwargs`` to its entry in a ``SplitPolicy``'s ``agent_kwargs``.

    :param class_of: Resolves a policy's alias or class to its class.
    """
    arguments = dict(overrides.get("policy_kwargs") or {})
    if "use_sde" in arguments:
        raise ValueError(f"agent_kwargs[{name!r}] cannot set use_sde. Pass it to {algorithm}, for all agents.")
    if "optimizer_class" in arguments:
        arguments.setdefault("optimizer_kwargs", None)  # The shared optimizer_kwargs were meant for another class.
    if "policy" in overrides:
        arguments["policy_class"] = class_of(overrides["policy"])
    if "learning_rate" in overrides:
        arguments["lr_schedule"] = FloatSchedule(overrides["learning_rate"])
    return arguments


def with_central_critic(policy_class: type) -> type:
    """The variant of ``policy_class`` whose critic also reads the central observation."""
    if policy_class in STOCK_POLICIES:
        return CentralCriticPolicy
    if not issubclass(policy_class, RecurrentPolicy):
        raise ValueError(f"central_critic cannot change the critic of {policy_class.__name__}. Leave one of them out.")
    return policy_class


def central_part(selection: bool | Selection, space: spaces.Space, n_frames: int) -> Part | None:
    """The part of the joint observation that ``central_critic`` selects. ``True`` leaves out the images of a Dict."""
    if selection is False:
        return None
    if selection is True and isinstance(space, spaces.Dict):
        selection = [key for key, member in space.spaces.items() if not is_image_space(member)] or EVERYTHING
    try:
        part = select(space, EVERYTHING if selection is True else selection, is_action=False, n_frames=n_frames)
    except ValueError as error:
        cure = " To observe the env's state(), wrap it in sb3_ext.envs.ObserveState." if selection == "state" else ""
        raise ValueError(f"central_critic={selection!r} {error}{cure}") from None
    if isinstance(part.space, spaces.Dict) and any(map(is_image_space, part.space.values())):
        raise ValueError(
            f"central_critic cannot read the images in {part.space}. Select one image, or keys that hold numbers."
        )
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
