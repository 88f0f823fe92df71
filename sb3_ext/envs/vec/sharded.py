"""The base class of the VecEnvs whose envs are divided among processes."""

import warnings
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_ext.envs.vec.stepping import Steps, note_resets

Call = tuple[str, tuple[Any, ...]]
"""The name of an ``EnvShard`` method, and its arguments."""


def divide_envs(n_envs: int, n_shards: int) -> list[slice]:
    """Split the envs into contiguous, non-empty slices whose lengths differ by at most one, the longest first."""
    runs = np.array_split(np.arange(n_envs), min(n_shards, n_envs))
    return [slice(int(run[0]), int(run[-1]) + 1) for run in runs]


class ShardedVecEnv(VecEnv):
    """A VecEnv in which each ``EnvShard`` holds a slice of the envs. A subclass says how calls reach the shards."""

    _shards: list[slice]

    @abstractmethod
    def _ask(self, calls: Mapping[int, Call]) -> None:
        """Start the calls, which are keyed by their shard's index."""

    @abstractmethod
    def _results(self) -> list[Any]:
        """Wait for the calls that ``_ask`` started, and return their results in the shards' order."""

    @abstractmethod
    def _newest_observations(self) -> VecEnvObs:
        """The observations of the last reset or step, in arrays that will not be overwritten."""

    def _call(self, calls: Mapping[int, Call]) -> list[Any]:
        self._ask(calls)
        return self._results()

    def call_shards(self, name: str, *args: Any) -> list[Any]:
        """Make the same call in every shard."""
        return self._call(dict.fromkeys(range(len(self._shards)), (name, args)))

    def _call_envs(self, name: str, indices: VecEnvIndices, *args: Any) -> list[Any]:
        """Call a shard method whose first argument is env indices, and return one result for each of ``indices``."""
        wanted = [range(self.num_envs)[index] for index in self._get_indices(indices)]
        calls: dict[int, Call] = {}
        order: list[int] = []
        for number, shard in enumerate(self._shards):
            own = [index for index in wanted if shard.start <= index < shard.stop]
            if own:
                calls[number] = name, ([index - shard.start for index in own], *args)
                order += own
        results = [result for of_shard in self._call(calls) for result in of_shard]
        by_index = dict(zip(order, results, strict=True))
        return [by_index[index] for index in wanted]

    def reset(self) -> VecEnvObs:
        calls = {number: ("reset", (self._seeds[own], self._options[own])) for number, own in enumerate(self._shards)}
        self.reset_infos = [info for infos in self._call(calls) for info in infos]
        self._reset_seeds()
        self._reset_options()
        return self._newest_observations()

    def step_async(self, actions: np.ndarray) -> None:
        self._ask({number: ("step", (actions[own],)) for number, own in enumerate(self._shards)})

    def step_wait(self) -> VecEnvStepReturn:
        steps = Steps([], [], [], [])
        for rewards, dones, infos, reset_infos in self._results():
            steps.rewards.extend(rewards)
            steps.dones.extend(dones)
            steps.infos.extend(infos)
            steps.reset_infos.extend(reset_infos)
        if steps.reset_infos:
            note_resets(steps, self.reset_infos)
        return self._newest_observations(), np.array(steps.rewards, np.float32), np.array(steps.dones, bool), steps.infos

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            warnings.warn(f"The render mode is {self.render_mode}, but images need 'rgb_array'.", stacklevel=2)
            return [None] * self.num_envs
        return self._call_envs("render", None)

    def has_attr(self, attr_name: str) -> bool:
        return all(self._call_envs("has_attr", None, attr_name))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        found = self._call_envs("look_up", indices, attr_name)
        if not all(found):
            raise AttributeError(f"An env has no attribute {attr_name!r}.")
        return [value for (value,) in found]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._call_envs("set_attr", indices, attr_name, value)

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        return self._call_envs("env_method", indices, method_name, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return self._call_envs("env_is_wrapped", indices, wrapper_class)
