"""The arguments that every Dual class adds to its parent's, and what they come to."""

from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.base.agents import EVERYTHING, Agents, Selection
from sb3_ext.base.checks import check_flag, is_count
from sb3_ext.base.parts import Part, select
from sb3_ext.envs.discovery import time_limit_of

AgentKwargs = Mapping[str, Mapping[str, Any]]


class DualArguments:
    """Goes first among a Dual algorithm's bases."""

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        *args: Any,
        agents: Agents | None = None,
        agent_kwargs: AgentKwargs | None = None,
        central_critic: bool | Selection = False,
        sequential_updates: bool = False,
        shared_weights: Mapping[str, Sequence[str]] | None = None,
        time_feature: bool | int = False,
        n_rollouts: int | None = None,
        partners: Mapping[str, Any] | None = None,
        frozen: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        """The other arguments are those of the single-policy class.

        :param agents: Names with an ``AgentSpec``, or the same as a dict. By default the env's own split is used.
        :param agent_kwargs: For some agents, their own ``learning_rate``, ``policy``, ``policy_kwargs`` or ``time_feature``.
        :param central_critic: Let every critic also read the joint observation, or this selection of it (MAPPO).
        :param sequential_updates: Update the agents in random order, each allowing for those before it (HAPPO).
        :param shared_weights: Named groups of like agents, each of which has one policy.
        :param time_feature: Tell each agent what share is left of the env's time limit, or of so many steps.
        :param n_rollouts: Update after this many rollouts of ``n_steps``, however many envs there are.
        :param partners: For some agents, a source for ``replace_agent``.
        :param frozen: Agents to ``freeze``.
        """
        self.agents, self.agent_kwargs = agents, agent_kwargs
        self.central_critic, self.sequential_updates, self.shared_weights = central_critic, sequential_updates, shared_weights
        self.time_feature, self.n_rollouts = time_feature, n_rollouts
        check_flag("sequential_updates", sequential_updates)
        super().__init__(policy, env, *args, **kwargs)  # type: ignore[call-arg]
        if partners or frozen:
            self._set_roster(partners, frozen)  # type: ignore[attr-defined]


def central_part(selection: Any, space: spaces.Space, n_frames: int) -> Part | None:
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
    if env is None or (limit := time_limit_of(env)) is None:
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
