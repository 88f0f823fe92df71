"""A Gymnasium vector env as an SB3 ``VecEnv``."""

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from sb3_ext.core.errors import InputError
from sb3_ext.envs.vec.autoreset import (
    DECLARE_MODE,
    Restart,
    is_ale,
    is_known_to_obey_masks,
    reset_with_mask,
    restart_cartpoles,
    restart_of,
    vector_layers,
)
from sb3_ext.envs.vec.infos import RESET_STEP_KEY, TIMEOUT_KEY, Info, Layer, Observations, VectorInfos
from sb3_ext.envs.vec.vector_arrays import (
    as_array,
    as_batch,
    as_info,
    as_observations,
    check_spaces,
    is_tensor,
    stacked_observations,
)
from sb3_ext.envs.vec.vector_monitor import VectorMonitor
from sb3_ext.spaces.batches import entries_of, rows_of

_LAST_OBSERVATION_KEYS = ("final_obs", "final_observation")
_MOST_RESETS_IN_A_ROW = 20
"""An env may begin in a terminal state by chance, and then resets again."""
NO_RESET_STEPS = (
    "Build the env with autoreset_mode SAME_STEP or DISABLED, or without vector wrappers that keep a state "
    "(sb3_ext.make_vec_env normalises and counts episodes itself)"
)


def simulator_of(env: VecEnv) -> VecEnv | VectorEnv:
    """The innermost VecEnv or vector env. Two ``GymnasiumVecEnv`` objects may share one vector env."""
    base = env.unwrapped
    return base.vector_env.unwrapped if isinstance(base, GymnasiumVecEnv) else base


class GymnasiumVecEnv(VecEnv):
    """A ``gymnasium.vector.VectorEnv`` as an SB3 ``VecEnv`` that monitors its episodes.

    The vector env may have any autoreset mode, and return NumPy arrays or torch tensors. If it can be reset as soon as an
    episode ends, this is a VecEnv like any other. Otherwise ``has_reset_steps`` is true: the step after an episode's last only
    resets that env, and shows as an episode of one step with ``info["reset_step"]`` set. The algorithms of sb3_ext skip such
    steps. Any other loop gets an error, unless it calls ``allow_reset_steps`` after each ``reset``.

    :param env: The vector env.
    :param filename: The path of one Monitor file for all the envs. By default no file is written.
    :param info_keywords: Keys of an episode's last ``info`` to copy into that file and into ``info["episode"]``.
    :param override_existing: Whether to overwrite an existing file. If false, episodes are appended to it.
    :param clip_rewards: Whether to clip rewards to ``[-1, 1]``. The monitor still counts the unclipped ones.
    """

    def __init__(
        self,
        env: VectorEnv,
        filename: str | None = None,
        *,
        info_keywords: tuple[str, ...] = (),
        override_existing: bool = True,
        clip_rewards: bool = False,
    ) -> None:
        if not isinstance(env, VectorEnv):
            raise TypeError(f"GymnasiumVecEnv takes a gymnasium.vector.VectorEnv, not {env!r}. Try gymnasium.make_vec.")
        check_spaces(env)
        if is_ale(env) and vars(env.unwrapped)["batch_size"] != env.num_envs:
            raise ValueError("All of ALE's envs must step together. Leave out its batch_size.")
        self.vector_env = env
        self._restart = restart_of(env)
        self._has_single_envs = isinstance(env.unwrapped, (SyncVectorEnv, AsyncVectorEnv))
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self.metadata = {**env.metadata, **self.metadata}
        self.monitor = VectorMonitor(env.num_envs, filename, info_keywords, override_existing)
        self._clips_rewards = clip_rewards
        self._everywhere = np.ones(env.num_envs, bool)
        self._nowhere = np.zeros(env.num_envs, bool)
        self._awaiting_reset = self._nowhere
        self._resets_in_a_row = np.zeros(env.num_envs, np.int64)
        self._allows_reset_steps = False
        self._device: str | None = None
        """The device of the env's tensors, or ``None`` if it returns NumPy arrays."""
        self._has_monitors = self._has_single_envs and self._are_single_envs_monitored()
        """If so, the envs' own monitors decide what an episode is. In Atari, a lost life does not end one."""

    def _are_single_envs_monitored(self) -> bool:
        """Whether SB3's ``Monitor`` or Gymnasium's ``RecordEpisodeStatistics`` writes each env's ``info["episode"]``."""
        if all(self._call_single_envs("has_wrapper_attr", "get_episode_rewards")):
            return True
        is_recorded = all(self._call_single_envs("has_wrapper_attr", "_stats_key"))
        return is_recorded and set(self._call_single_envs("get_wrapper_attr", "_stats_key")) == {"episode"}

    @property
    def has_reset_steps(self) -> bool:
        """Whether the env spends a step on each reset."""
        return self._restart is Restart.RESET_STEP

    def allow_reset_steps(self) -> None:
        """Declare that the caller skips the steps that have ``info["reset_step"]``. This holds until the next ``reset``."""
        self._allows_reset_steps = True

    # Stepping.

    def reset(self) -> VecEnvObs:
        options = self._options[0]
        if any(other.keys() != options.keys() or repr(other) != repr(options) for other in self._options if other or options):
            raise ValueError("A Gymnasium vector env takes the same reset options for all its envs. Pass set_options a dict.")
        seed = self._seeds[0]
        if seed is not None:
            seed = int(seed) % (2**31 - self.num_envs) if is_ale(self.vector_env) else int(seed)  # ALE's have 32 bits.
        raw_obs, info = self.vector_env.reset(seed=seed, **({"options": options} if options else {}))
        self._reset_seeds()
        self._reset_options()
        self._device = next((str(each.device) for each in entries_of(raw_obs).values() if is_tensor(each)), None)
        self._awaiting_reset = self._nowhere
        self._allows_reset_steps = False
        self.monitor.restart()
        self._set_reset_infos(as_info(self.vector_env, info), self._everywhere)
        return as_observations(raw_obs, self.observation_space, self.num_envs)

    def step_async(self, actions: np.ndarray) -> None:
        if self.has_reset_steps and not self._allows_reset_steps:
            raise InputError(
                f"{self.vector_env} spends a step on each reset, which this loop would take for a real one. "
                f"{NO_RESET_STEPS}, or train and evaluate with sb3_ext's own classes."
            )
        own = np.array(actions, self.action_space.dtype).reshape(self.num_envs, *(self.action_space.shape or ()))
        self._actions = own if self._device is None else sys.modules["torch"].as_tensor(own, device=self._device)

    def step_wait(self) -> VecEnvStepReturn:
        raw_obs, raw_rewards, raw_terminated, raw_truncated, raw_info = self.vector_env.step(self._actions)
        n_envs = self.num_envs
        obs = as_observations(raw_obs, self.observation_space, n_envs)
        rewards = as_batch(raw_rewards, np.float64, (n_envs,), "rewards")
        terminated = as_batch(raw_terminated, bool, (n_envs,), "terminations")
        truncated = as_batch(raw_truncated, bool, (n_envs,), "truncations")
        info = as_info(self.vector_env, raw_info)
        if self._restart is not Restart.SAME_STEP and not info.keys().isdisjoint(_LAST_OBSERVATION_KEYS):
            raise InputError(
                f"{self.vector_env} puts last observations into its info, so it resets within the same step. "
                + DECLARE_MODE.format("SAME_STEP")
            )
        dones = terminated | truncated
        timeouts = truncated & ~terminated
        if "episode" in info:  # Some envs report running totals at every step, which SB3 would count as episodes.
            info["_episode"] = Layer(info, dones).mask("episode").copy()
        if self.has_reset_steps:
            dones, infos = self._with_reset_steps(obs, rewards, dones, timeouts, info)
        else:
            infos = self._with_new_episodes(obs, rewards, dones, timeouts, info)
        if self._clips_rewards:
            rewards = rewards.clip(-1.0, 1.0)
        return obs, rewards.astype(np.float32), dones, cast(list[Info], infos)

    def _with_new_episodes(
        self, obs: Observations, rewards: np.ndarray, dones: np.ndarray, timeouts: np.ndarray, info: Info
    ) -> VectorInfos:
        """The step's infos. Where an episode ended, ``obs`` gets the next one's first observation."""
        self.monitor.add_step(rewards, None)
        layers = [Layer(info, self._everywhere), Layer({TIMEOUT_KEY: timeouts}, self._everywhere)]
        ended = dones.nonzero()[0]
        if not len(ended):
            return VectorInfos(layers)
        if self._restart is Restart.SAME_STEP:
            last_obs = self._take_last_observations(info, ended)
            info.pop("_final_info", None)
            layers.insert(1, Layer(as_info(self.vector_env, info.pop("final_info", {})), dones.copy()))
            self._set_reset_infos(info, dones.copy())
        else:
            last_obs = rows_of(obs, ended)
            first_obs = entries_of(self._reset_some(obs, dones, ended))
            for key, batch in entries_of(obs).items():
                batch[ended] = first_obs[key]
        return VectorInfos([*layers, self._episodes(layers, ended)], ended, last_obs)

    def _with_reset_steps(
        self, obs: Observations, rewards: np.ndarray, dones: np.ndarray, timeouts: np.ndarray, info: Info
    ) -> tuple[np.ndarray, VectorInfos]:
        """The step's dones and infos. A reset step is done too, so that frame stacks and memories begin after it."""
        reset_steps = self._awaiting_reset
        is_real = ~reset_steps
        self._awaiting_reset = dones
        self._check_that_it_resets(reset_steps & dones)
        rewards[reset_steps] = 0.0
        self.monitor.add_step(rewards, reset_steps)
        self._set_reset_infos(info, reset_steps)
        flags = {TIMEOUT_KEY: timeouts & is_real, RESET_STEP_KEY: reset_steps}
        layers = [Layer(info, is_real), Layer(flags, self._everywhere)]
        finished = (dones & is_real).nonzero()[0]
        if len(finished):
            layers.append(self._episodes(layers, finished))
        shown_dones = dones | reset_steps
        ended = shown_dones.nonzero()[0]
        infos = VectorInfos(layers, ended, rows_of(obs, ended))
        infos.reset_steps = reset_steps
        infos.awaiting_reset = dones
        return shown_dones, infos

    def _check_that_it_resets(self, still_done: np.ndarray) -> None:
        """Raise if an env stays done. All its later steps would be skipped, and an evaluation would never end."""
        self._resets_in_a_row = (self._resets_in_a_row + 1) * still_done
        if self._resets_in_a_row.max() >= _MOST_RESETS_IN_A_ROW:
            raise InputError(
                f"{self.vector_env} should reset in the step after an episode's last, but an env is still done "
                f"{_MOST_RESETS_IN_A_ROW} steps later. If it waits for options['reset_mask']: "
                + DECLARE_MODE.format("DISABLED")
            )

    def _take_last_observations(self, info: Info, ended: np.ndarray) -> Observations:
        """Pop the terminal observations from ``info``. Gymnasium gives an object array, ALE and most others a whole batch."""
        key = next((key for key in _LAST_OBSERVATION_KEYS if key in info), None)
        if key is None:
            raise InputError(
                f"{self.vector_env} resets within the same step, but ended an episode without info['final_obs']. "
                "Return the last observations there, or correct its metadata['autoreset_mode']."
            )
        info.pop(f"_{key}", None)
        given = info.pop(key)
        if isinstance(given, (list, tuple)):
            given = np.fromiter(given, object)
        if isinstance(given, np.ndarray) and given.dtype == object:
            return stacked_observations(given[ended], self.observation_space, "last observations")
        return rows_of(as_observations(given, self.observation_space, self.num_envs, "last observations"), ended)

    def _reset_some(self, obs: Observations, dones: np.ndarray, ended: np.ndarray) -> Observations:
        """Reset the envs that are done, and return their first observations."""
        if self._restart is Restart.CARTPOLE:
            return restart_cartpoles(self.vector_env, ended)  # type: ignore[arg-type]
        raw_obs, info = reset_with_mask(self.vector_env, dones)
        new_obs = as_observations(raw_obs, self.observation_space, self.num_envs)
        if not is_known_to_obey_masks(self.vector_env):
            before = entries_of(rows_of(obs, ~dones))
            after = entries_of(rows_of(new_obs, ~dones))
            if not all(np.array_equal(before[key], after[key], equal_nan=True) for key in before):
                raise InputError(
                    f"{self.vector_env} has autoreset_mode DISABLED, but a reset of some envs changed the observations of the "
                    "others. Have it obey options['reset_mask'], and return the others' observations as they were."
                )
        self._set_reset_infos(as_info(self.vector_env, info), dones.copy())
        return rows_of(new_obs, ended)

    def _set_reset_infos(self, info: Info, where: np.ndarray) -> None:
        self.reset_infos = cast(list[Info], VectorInfos([Layer(info, where)]))

    def _episodes(self, layers: list[Layer], ended: np.ndarray) -> Layer:
        """Log the episodes that ``ended``, and return a layer with their ``info["episode"]``.

        Totals that the env reports take precedence over the monitor's, since the env saw the rewards before any wrapper did.
        """
        returns = self.monitor.returns.copy()
        lengths = self.monitor.lengths.copy()
        self.monitor.forget(ended)
        is_counted = np.full(self.num_envs, not self._has_monitors)
        for layer in layers:
            own = layer.entries.get("episode")
            if isinstance(own, Mapping) and {"r", "l"} <= own.keys():
                where = layer.mask("episode")
                returns = np.where(where, np.ravel(own["r"]), returns)
                lengths = np.where(where, np.ravel(own["l"]), lengths).astype(np.int64)
                is_counted |= where
        envs = ended[is_counted[ended]]
        read_info = partial(VectorInfos(layers).values_at, envs=envs)
        episodes = np.empty(self.num_envs, object)
        episodes[envs] = self.monitor.end_episodes(envs, returns[envs], lengths[envs], read_info)
        has_episode = self._nowhere.copy()
        has_episode[envs] = True
        return Layer({"episode": episodes}, has_episode)

    # The rest of a VecEnv.

    def close(self) -> None:
        self.vector_env.close()
        self.monitor.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        frames = self.vector_env.render()
        return [None] * self.num_envs if frames is None else list(map(as_array, frames))

    def _holder_of(self, name: str) -> VectorEnv | None:
        """The vector env or wrapper that has the attribute. ``None`` if the envs of a Sync or AsyncVectorEnv have it."""
        # Asking an AsyncVectorEnv for what its envs lack would end its workers.
        if self._has_single_envs and all(self._call_single_envs("has_wrapper_attr", name)):
            return None
        for layer in vector_layers(self.vector_env):
            if hasattr(layer, name):
                return layer
        raise AttributeError(f"{self.vector_env} has no attribute {name!r}.")

    def _call_single_envs(self, method_name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return cast(SyncVectorEnv, self.vector_env.unwrapped).call(method_name, *args, **kwargs)

    def has_attr(self, attr_name: str) -> bool:
        try:
            self._holder_of(attr_name)
        except AttributeError:
            return False
        return True

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Each env's own value in a Sync or AsyncVectorEnv. An attribute of the vector env is repeated for each index."""
        holder = self._holder_of(attr_name)
        if holder is None:
            values = self._call_single_envs("get_wrapper_attr", attr_name)
            return [values[index] for index in self._get_indices(indices)]
        return [getattr(holder, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        base = self.vector_env.unwrapped
        if isinstance(base, SyncVectorEnv) and (not self.has_attr(attr_name) or self._holder_of(attr_name) is None):
            for index in self._get_indices(indices):
                base.envs[index].set_wrapper_attr(attr_name, value)
            return
        self._check_is_for_all(f"set {attr_name}", indices)
        default_holder = None if self._has_single_envs else base
        holder = self._holder_of(attr_name) if self.has_attr(attr_name) else default_holder
        if holder is None:
            self._call_single_envs("set_wrapper_attr", attr_name, value)
        else:
            setattr(holder, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Call a method of each env.

        A method of the vector env itself runs once, and its result is repeated for each index. The result of ``action_masks``
        is split into rows instead.
        """
        chosen = list(self._get_indices(indices))
        holder = self._holder_of(method_name)
        base = self.vector_env.unwrapped
        if holder is None and isinstance(base, SyncVectorEnv):
            return [base.envs[index].get_wrapper_attr(method_name)(*args, **kwargs) for index in chosen]
        if method_name not in ("compute_reward", "action_masks"):  # These change nothing.
            self._check_is_for_all(f"call {method_name}", indices)
        if holder is None:
            results = self._call_single_envs(method_name, *args, **kwargs)
            return [results[index] for index in chosen]
        result = getattr(holder, method_name)(*args, **kwargs)
        if is_tensor(result):
            result = result.numpy(force=True)
        return [result[index] if method_name == "action_masks" else result for index in chosen]

    def _check_is_for_all(self, what: str, indices: VecEnvIndices) -> None:
        if len(set(self._get_indices(indices))) < self.num_envs:
            raise ValueError(f"{self.vector_env} cannot {what} for only some of its envs. Leave out indices.")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Whether the vector env has such a wrapper, or else each single env of a ``SyncVectorEnv``.

        It is always true for ``Monitor``, whose work this class does.
        """
        wraps_all = wrapper_class is Monitor or any(isinstance(each, wrapper_class) for each in vector_layers(self.vector_env))
        base = self.vector_env.unwrapped
        if not wraps_all and isinstance(base, SyncVectorEnv):
            return [is_wrapped(base.envs[index], wrapper_class) for index in self._get_indices(indices)]
        return [wraps_all for _ in self._get_indices(indices)]

    def state_dict(self) -> dict[str, Any]:
        """The adapter's state between steps. The vector env's own state is not included."""
        return {"monitor": self.monitor.state_dict(), "awaiting_reset": self._awaiting_reset.copy(), "device": self._device}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``."""
        self.monitor.load_state_dict(state["monitor"])
        self._awaiting_reset = state["awaiting_reset"].copy()
        self._device = self._device or state["device"]
