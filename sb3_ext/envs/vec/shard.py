"""The envs of a ``ShardedVecEnv`` that live in one process. Env workers use this too, so it imports no torch."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym

from sb3_ext.envs.carried_state import layers_of
from sb3_ext.envs.recorder import add_recorders
from sb3_ext.envs.vec.infos import Info
from sb3_ext.envs.vec.stepping import Buffers, Steps, step_envs, stop_mujoco_profiler, takes_plain_integers, write_observation


class EnvShard:
    """The envs of one process. The VecEnv calls these methods by name, with indices that count from the shard's first env."""

    observations: Buffers
    """The buffers into which observations are written. Set this before the first reset."""

    def __init__(self, env_fns: Sequence[Callable[[], gym.Env]]) -> None:
        self.envs = [build() for build in env_fns]
        if len({id(env.unwrapped) for env in self.envs}) < len(self.envs):
            raise ValueError("The function that builds the envs returned the same one twice. Make it build a new one.")
        self._reset_seeds: Sequence[int | None] = [None] * len(self.envs)
        self._has_plain_actions = False

    def describe(self) -> tuple[gym.Space, gym.Space, dict[str, Any]]:
        """The first env's two spaces, and its metadata."""
        env = self.envs[0]
        return env.observation_space, env.action_space, env.metadata

    def reset(self, seeds: Sequence[int | None], options: Sequence[dict[str, Any]]) -> list[Info]:
        """Reset every env, and return their infos."""
        self._has_plain_actions = all(map(takes_plain_integers, self.envs))
        self._reset_seeds = seeds
        stop_mujoco_profiler()
        infos = []
        for index, env in enumerate(self.envs):
            own_options = {"options": options[index]} if options[index] else {}
            obs, info = env.reset(seed=seeds[index], **own_options)
            write_observation(self.observations, index, obs)
            infos.append(info)
        return infos

    def step(self, actions: Any) -> Steps:
        """See ``step_envs``."""
        return step_envs(self.envs, actions, self.observations, self._has_plain_actions)

    def start_recording(self, is_reset: bool) -> None:
        """See ``add_recorders``."""
        add_recorders(self.envs, self._reset_seeds, is_reset)

    def render(self, indices: list[int]) -> list[Any]:
        """Each env's frame."""
        return [self.envs[index].render() for index in indices]

    def has_attr(self, indices: list[int], name: str) -> list[bool]:
        """Whether each env has the attribute. Unlike ``look_up``, this sends no value between processes."""
        return [self.envs[index].has_wrapper_attr(name) for index in indices]

    def look_up(self, indices: list[int], name: str) -> list[list[Any]]:
        """For each env, ``[value]`` if it has the attribute, and otherwise ``[]``."""
        envs = [self.envs[index] for index in indices]
        return [[env.get_wrapper_attr(name)] if env.has_wrapper_attr(name) else [] for env in envs]

    def set_attr(self, indices: list[int], name: str, value: Any) -> list[None]:
        """Set the attribute on each env's outermost wrapper, as SB3 does."""
        for index in indices:
            setattr(self.envs[index], name, value)
        return [None] * len(indices)

    def env_method(self, indices: list[int], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Call a method of each env, and return the results."""
        return [self.envs[index].get_wrapper_attr(name)(*args, **kwargs) for index in indices]

    def env_is_wrapped(self, indices: list[int], wrapper_class: type[gym.Wrapper]) -> list[bool]:
        """Whether each env has a wrapper of that class."""
        wrappers = [list(layers_of(self.envs[index]))[:-1] for index in indices]
        return [any(isinstance(wrapper, wrapper_class) for wrapper in own) for own in wrappers]

    def close(self) -> None:
        """Close every env."""
        for env in self.envs:
            env.close()
