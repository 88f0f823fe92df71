"""A ``VecNormalize`` on compiled kernels, and the state of any ``VecNormalize`` as plain data."""

from collections.abc import Collection, Sequence
from copy import deepcopy
from typing import Any, cast

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_ext.envs.vec.infos import LAST_OBSERVATION_KEY, Observations, VectorInfos, may_have
from sb3_ext.nn.kernels.normalization import normalize_observations, normalize_rewards
from sb3_ext.spaces.presence import ABSENT_KEY, absent_agents, is_observation_of

SETTINGS = ("norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon", "norm_obs_keys")


def moments_state(moments: RunningMeanStd) -> dict[str, Any]:
    """Running moments as plain data."""
    return {"mean": np.array(moments.mean), "var": np.array(moments.var), "count": float(moments.count)}


def moments_from_state(state: dict[str, Any]) -> RunningMeanStd:
    """The inverse of ``moments_state``."""
    moments = RunningMeanStd()
    moments.mean = np.array(state["mean"])
    moments.var = np.array(state["var"])
    moments.count = state["count"]
    return moments


def statistics_of(normalizer: VecNormalize) -> dict[str, Any]:
    """What a ``VecNormalize`` has learned, as plain data."""
    # Not getattr: a VecEnvWrapper would pass the question on to the env inside.
    obs_rms = vars(normalizer).get("obs_rms")
    statistics: dict[str, Any] = {"returns": moments_state(normalizer.ret_rms)}
    if isinstance(obs_rms, dict):
        statistics["obs_by_key"] = {key: moments_state(moments) for key, moments in obs_rms.items()}
    elif obs_rms is not None:
        statistics["obs"] = moments_state(obs_rms)
    return statistics


def set_statistics(normalizer: VecNormalize, statistics: dict[str, Any]) -> None:
    """The inverse of ``statistics_of``."""
    normalizer.ret_rms = moments_from_state(statistics["returns"])
    if "obs_by_key" in statistics:
        normalizer.obs_rms = {key: moments_from_state(state) for key, state in statistics["obs_by_key"].items()}
    elif "obs" in statistics:
        normalizer.obs_rms = moments_from_state(statistics["obs"])  # type: ignore[assignment]


def normalizer_state(normalizer: VecNormalize) -> dict[str, Any]:
    """A ``VecNormalize``'s statistics, ``training`` flag, discounted returns, and last raw observations and rewards."""
    episodes = {name: deepcopy(vars(normalizer).get(name)) for name in ("training", "returns", "old_obs", "old_reward")}
    return {"statistics": statistics_of(normalizer), **episodes}


def load_normalizer_state(normalizer: VecNormalize, state: dict[str, Any]) -> None:
    """The inverse of ``normalizer_state``."""
    if len(state["returns"]) != normalizer.num_envs:
        raise ValueError(f"The state is of {len(state['returns'])} envs, not {normalizer.num_envs}. Build as many as it had.")
    set_statistics(normalizer, state["statistics"])
    vars(normalizer).update(
        {name: deepcopy(value) for name, value in state.items() if name != "statistics" and value is not None}
    )


def scale_rewards(
    rewards: np.ndarray, ended: np.ndarray, returns: np.ndarray, moments: RunningMeanStd, settings: VecNormalize
) -> np.ndarray:
    """Scale one step's rewards as ``settings`` would, advancing the discounted ``returns`` and their ``moments``."""
    if not len(rewards) == len(ended) == len(returns):
        raise ValueError(f"Got the rewards of {len(rewards)} envs, but kept the returns of {len(returns)}. Reset the env.")
    scaled = np.empty(len(rewards), np.float32)
    mean, var, moments.count = normalize_rewards(
        rewards.astype(np.float64),
        ended,
        returns,
        float(moments.mean),
        float(moments.var),
        float(moments.count),
        bool(settings.training),
        float(settings.gamma),
        float(settings.epsilon),
        float(settings.clip_reward),
        scaled,
    )
    moments.mean = np.float64(mean)  # type: ignore[assignment]
    moments.var = np.float64(var)  # type: ignore[assignment]
    return scaled if settings.norm_reward else rewards.astype(np.float32)


def scale_some_rewards(
    rewards: np.ndarray,
    ended: np.ndarray,
    counted: np.ndarray | None,
    returns: np.ndarray,
    moments: RunningMeanStd,
    settings: VecNormalize,
) -> np.ndarray:
    """``scale_rewards`` for the ``counted`` envs, or for all if that is ``None``. The other envs get a reward of 0."""
    if counted is None:
        return scale_rewards(rewards, ended, returns, moments, settings)
    scaled = np.zeros(len(returns), np.float32)
    if counted.any():
        own_returns = returns[counted]
        scaled[counted] = scale_rewards(rewards[counted], ended[counted], own_returns, moments, settings)
        returns[counted] = own_returns
    return scaled


def _standardise(normalizer: VecNormalize, batch: np.ndarray, moments: RunningMeanStd, update: bool) -> np.ndarray:
    shape = batch.shape
    if not shape[1:] == moments.mean.shape == moments.var.shape:
        raise ValueError(f"The statistics are for observations of shape {moments.mean.shape}, not {shape[1:]}.")
    # New arrays, as in SB3: whoever kept the old ones must not see them change.
    mean = moments.mean.astype(np.float64, "C")
    var = moments.var.astype(np.float64, "C")
    normalized = np.empty(shape, np.float32)
    arrays: tuple[Any, Any, Any, Any] = np.ascontiguousarray(batch, np.float64), mean, var, normalized
    if len(shape) != 2:
        arrays = arrays[0].reshape(shape[0], -1), mean.reshape(-1), var.reshape(-1), normalized.reshape(shape[0], -1)
    moments.count = normalize_observations(
        *arrays, float(moments.count), bool(update), float(normalizer.epsilon), float(normalizer.clip_obs)
    )
    moments.mean = mean
    moments.var = var
    return normalized


def normalizes_as_stock(normalizer: VecNormalize) -> bool:
    """Whether ``normalize_obs`` and ``normalize_reward`` are SB3's own: not overridden, and not replaced on the instance."""
    is_known = type(normalizer) in (VecNormalize, LeanVecNormalize)
    return is_known and "normalize_obs" not in vars(normalizer) and "normalize_reward" not in vars(normalizer)


def normalized_batch(normalizer: VecNormalize | None, obs: Observations) -> Observations:
    """``normalizer.normalize_obs(obs)``, without its deep copy and its temporary arrays where the method is SB3's own."""
    if normalizer is None:
        return obs
    if not normalizes_as_stock(normalizer):
        return normalizer.normalize_obs(obs)
    if not normalizer.norm_obs:
        return obs
    if not isinstance(obs, dict):
        return _standardise_stored(normalizer, obs, cast(RunningMeanStd, normalizer.obs_rms))
    keys = normalizer.norm_obs_keys or ()
    return obs | {key: _standardise_stored(normalizer, obs[key], normalizer.obs_rms[key]) for key in keys}


def _standardise_stored(normalizer: VecNormalize, batch: np.ndarray, moments: RunningMeanStd) -> np.ndarray:
    if moments.mean.shape == () and batch.shape[1:] == (1,):  # Buffers store a scalar observation with an axis of length 1.
        return _standardise(normalizer, batch[:, 0], moments, update=False)[:, None]
    return _standardise(normalizer, batch, moments, update=False)


class LeanVecNormalize(VecNormalize):
    """A faster ``VecNormalize`` with the same results up to rounding. It pickles as SB3's class.

    Unlike SB3's, it keeps these out of its statistics: the placeholder observations of absent agents, the steps that only
    reset an env, and batches that are not finite.
    """

    def step_wait(self) -> VecEnvStepReturn:
        obs, rewards, dones, infos = self.venv.step_wait()
        self.old_reward = rewards
        if type(infos) is VectorInfos:
            return self._vector_step(obs, rewards, dones, infos)
        normalized = self._observe(obs, infos, dones)
        scaled = scale_rewards(rewards, dones, self.returns, self.ret_rms, self)
        if True in dones.tolist():  # For a few envs, a list is quicker than any().
            self._normalize_each_last(dones, infos)
        return normalized, scaled, dones, infos

    def _normalize_each_last(self, dones: np.ndarray, infos: Sequence[dict[str, Any]]) -> None:
        for env in dones.nonzero()[0].tolist():
            if LAST_OBSERVATION_KEY in infos[env]:
                infos[env][LAST_OBSERVATION_KEY] = self.normalize_obs(infos[env][LAST_OBSERVATION_KEY])

    def _vector_step(self, obs: Any, rewards: np.ndarray, dones: np.ndarray, infos: VectorInfos) -> Any:
        is_real = None if infos.awaiting_reset is None else ~infos.awaiting_reset
        normalized = self._observe(obs, infos, dones, is_real)
        counted = None if infos.reset_steps is None else ~infos.reset_steps
        scaled = scale_some_rewards(rewards, dones, counted, self.returns, self.ret_rms, self)
        if not infos.is_untouched:
            self._normalize_each_last(dones, infos)
        elif infos.last_observations is not None:
            infos.last_observations = self.normalize_obs(infos.last_observations)
        return normalized, scaled, dones, infos

    def reset(self) -> Any:
        self.returns = np.zeros(self.num_envs)
        return self._observe(self.venv.reset(), [], np.ones(self.num_envs, dtype=bool))

    def _observe(self, obs: Any, infos: Sequence[dict[str, Any]], dones: np.ndarray, is_real: np.ndarray | None = None) -> Any:
        self.old_obs = obs
        if not self.norm_obs:
            return self.normalize_obs(obs)
        if not isinstance(self.obs_rms, dict):
            if is_real is None:
                return _standardise(self, obs, self.obs_rms, self.training)
            return self._standardise_counted(obs, self.obs_rms, is_real)
        reset_infos = self.unwrapped.reset_infos
        absent = []
        if type(infos) is not VectorInfos or may_have(infos, ABSENT_KEY) or may_have(reset_infos, ABSENT_KEY):
            absent = absent_agents(infos, dones, reset_infos)
        return {key: self._observe_entry(key, batch, absent, is_real) for key, batch in obs.items()}

    def _observe_entry(
        self, key: str, batch: np.ndarray, absent: list[Collection[str]], is_real: np.ndarray | None
    ) -> np.ndarray:
        moments = self.obs_rms.get(key)
        if moments is None:
            return batch.copy()
        if not any(absent):
            return self._standardise_counted(batch, moments, is_real)
        present = np.array([not any(is_observation_of(key, agent) for agent in agents) for agents in absent])
        return self._standardise_counted(batch, moments, present if is_real is None else present & is_real)

    def _standardise_counted(self, batch: np.ndarray, moments: RunningMeanStd, counted: np.ndarray | None) -> np.ndarray:
        """Normalise ``batch``. Only the ``counted`` rows update the statistics, or all rows if that is ``None``."""
        if counted is None:
            return _standardise(self, batch, moments, self.training)
        if counted.any():
            _standardise(self, batch[counted], moments, self.training)
        return _standardise(self, batch, moments, update=False)

    def state_dict(self) -> dict[str, Any]:
        """The statistics, and the discounted returns of the episodes under way."""
        return normalizer_state(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``."""
        load_normalizer_state(self, state)

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (VecNormalize,), self.__getstate__()


def has_finite_statistics(normalizer: VecNormalize | None) -> bool:
    """Whether the normaliser's statistics are free of NaN and infinity. True if there is no normaliser."""
    if normalizer is None:
        return True
    observed = vars(normalizer).get("obs_rms", {})
    every = normalizer.ret_rms, *(observed.values() if isinstance(observed, dict) else [observed])
    return all(np.isfinite(each.var).all() for each in every)
