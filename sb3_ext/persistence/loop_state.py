"""The state that SB3's training loops keep between rollouts, but that its ``save`` omits or its ``load`` resets."""

import time
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

from sb3_ext.core.plain_data import plain_state_of
from sb3_ext.core.rng import rng_state, set_rng_state
from sb3_ext.spaces.batches import map_entries

_SDE_NOISE = ("exploration_mat", "exploration_matrices")


def _sde_distributions(model: BaseAlgorithm) -> list[StateDependentNoiseDistribution]:
    distributions = (getattr(module, "action_dist", None) for module in model.policy.modules())
    return [each for each in distributions if isinstance(each, StateDependentNoiseDistribution)]


def _ou_noises(model: BaseAlgorithm) -> list[OrnsteinUhlenbeckActionNoise]:
    noises = getattr(model.action_noise, "noises", [model.action_noise])
    return [noise for noise in noises if isinstance(noise, OrnsteinUhlenbeckActionNoise)]


def _array(tensor: th.Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


def _with_strides(array: np.ndarray, strides: tuple[int, ...]) -> np.ndarray:
    """Restore an array's memory layout, which pickle loses. It decides which convolution torch uses, and so the rounding."""
    if array.strides == strides or min(strides) <= 0 or not array.size:
        return array
    n_bytes = array.itemsize + sum(stride * (size - 1) for stride, size in zip(strides, array.shape, strict=True))
    laid_out = np.ndarray(array.shape, array.dtype, np.empty(n_bytes, np.uint8).data, strides=strides)
    laid_out[...] = array
    return laid_out


def loop_state(model: BaseAlgorithm) -> dict[str, Any]:
    """The loop's state as plain data, for any SB3 or sb3-contrib model. Call it in ``on_rollout_start``."""
    backlog = getattr(model, "_backlog", None)
    return {
        "rng": rng_state(model.action_space),
        "seconds": (time.time_ns() - model.start_time) / 1e9,
        "timesteps_at_start": model._num_timesteps_at_start,
        "iteration": getattr(model, "_iteration", None),
        "strides": None if model._last_obs is None else map_entries(lambda obs: obs.strides, model._last_obs),
        "sde_noise": [[_array(getattr(each, name)) for name in _SDE_NOISE] for each in _sde_distributions(model)],
        "action_noise": [noise.noise_prev.copy() for noise in _ou_noises(model)],
        "memory": [[_array(tensor) for tensor in pair] for pair in getattr(model, "_last_lstm_states", ())],
        **({} if backlog is None else {"backlog": plain_state_of(backlog)}),
    }


def set_loop_state(model: Any, state: dict[str, Any]) -> None:
    """Restore a ``loop_state``. Call it at the same point of the loop."""
    model.start_time = time.time_ns() - int(state["seconds"] * 1e9)
    model._num_timesteps_at_start = state["timesteps_at_start"]
    if state["iteration"] is not None:
        model._iteration = state["iteration"]
    strides = state.get("strides")
    if isinstance(strides, dict):
        model._last_obs.update({key: _with_strides(model._last_obs[key], own) for key, own in strides.items()})
    elif strides is not None:
        model._last_obs = _with_strides(model._last_obs, strides)
    for distribution, arrays in zip(_sde_distributions(model), state["sde_noise"], strict=True):
        for name, array in zip(_SDE_NOISE, arrays, strict=True):
            setattr(distribution, name, th.tensor(array, device=model.device))
    for noise, previous in zip(_ou_noises(model), state["action_noise"], strict=True):
        noise.noise_prev = previous
    if state["memory"]:
        pairs = (tuple(th.tensor(array, device=model.device) for array in pair) for pair in state["memory"])
        model._last_lstm_states = type(model._last_lstm_states)(*pairs)
    if state.get("backlog") is not None:
        model._backlog.load_state_dict(state["backlog"])
    set_rng_state(state["rng"], model.action_space)
