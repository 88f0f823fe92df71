"""The preprocessing from an env's raw observation to a policy's input, in torch. ``raw_policy`` does the same in NumPy."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_ext.envs.vec.preprocessing import Preprocessing, observation_moments
from sb3_ext.envs.vec.raw_frames import stack_axis
from sb3_ext.multiagent.scaling import Scaling
from sb3_ext.multiagent.views import IDENTITY_KEY, TIME_KEY, View
from sb3_ext.nn.state_slots import StateSlots
from sb3_ext.spaces.batches import entries_of, from_entries
from sb3_ext.spaces.extra_inputs import with_extra
from sb3_ext.spaces.parts import IndexPart, Part

Tensors = th.Tensor | dict[str, th.Tensor]


def in_joint_observation(own: Tensors, part: Part, joint_space: spaces.Space) -> Tensors:
    """Embed an agent's observation in a joint one. Other agents' keys are left out, and their flat entries are zeros."""
    if isinstance(joint_space, spaces.Dict):
        joint: dict[str, th.Tensor] = {}
        part.put(joint, own)
        return joint
    if not isinstance(part, IndexPart):
        return own
    assert isinstance(own, th.Tensor) and joint_space.shape is not None
    columns = np.full(joint_space.shape, len(part.entries))
    columns[part.entries] = range(len(part.entries))
    return th.cat([own, th.zeros_like(own[:, :1])], dim=1).index_select(1, th.as_tensor(columns))


def preprocessed(raw: Tensors, steps: Preprocessing, slots: StateSlots) -> Tensors:
    """Apply the model's normalisation, frame stacking and image transposition to ``raw``."""
    entries = entries_of(raw)
    for name, step in steps.items():
        for key, batch in entries.items():
            if name.startswith("normalize"):
                entries[key] = _normalized(batch, key, step)
            elif name.startswith("frame_stack"):
                entries[key] = _stacked(batch, key, step, slots)
            elif not step["skip"] and batch.ndim == 4 and batch.dtype == th.uint8:
                entries[key] = batch.permute(0, 3, 1, 2)
    return from_entries(entries)


def _standardised(batch: th.Tensor, mean: np.ndarray, std: np.ndarray, clip: float) -> th.Tensor:
    # In float64, as a VecNormalize does it: a large mean would leave float32 few digits.
    scores = (batch.double() - th.as_tensor(np.float64(mean))) / th.as_tensor(np.float64(std))
    return scores.float().clamp(-clip, clip)


def _normalized(batch: th.Tensor, key: str | None, step: dict[str, Any]) -> th.Tensor:
    moments = observation_moments(step["statistics"]).get("obs" if key is None else key) if step["norm_obs"] else None
    if moments is None:
        return batch
    return _standardised(batch, moments["mean"], np.sqrt(moments["var"] + step["epsilon"]), float(step["clip_obs"]))


def _stacked(batch: th.Tensor, key: str | None, step: dict[str, Any], slots: StateSlots) -> th.Tensor:
    if step["n_stack"] == 1:
        return batch
    axis = 1 if stack_axis(step, key) == 0 else batch.ndim - 1
    width = batch.shape[axis]
    earlier_shape = list(batch.shape)
    earlier_shape[axis] = width * (step["n_stack"] - 1)
    stack = th.cat([slots.read(*earlier_shape[1:]).to(batch.dtype), batch], dim=axis)
    slots.write(stack.narrow(axis, width, earlier_shape[axis]))
    return stack


def scaled(raw: Tensors, scaling: Scaling) -> Tensors:
    """Normalise ``raw`` with an agent's own statistics, which apply after any frame stacking."""
    entries = entries_of(raw)
    for key, moments in entries_of(scaling.moments).items():
        if moments is None or key not in entries:
            continue
        batch = entries[key]
        scores = _standardised(batch, moments[0], moments[1], scaling.clip)
        if scaling.n_frames > 1:
            frames = batch.shape[0], -1, scaling.n_frames, batch.shape[-1] // scaling.n_frames
            is_newest = th.arange(scaling.n_frames)[:, None] == scaling.n_frames - 1
            is_real = (batch.reshape(frames).float().abs().amax(dim=(1, 3), keepdim=True) > 0) | is_newest
            scores = (scores.reshape(frames) * is_real).reshape(batch.shape)
        entries[key] = scores
    return from_entries(entries)


def adapted(obs: Tensors, env_space: spaces.Space) -> Tensors:
    """``ObservationAdapter.to_policy`` in torch: discrete entries count from 0, and scalars get an axis."""
    entries = entries_of(obs)
    for key, space in entries_of(env_space).items():
        if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)) and np.any(space.start):
            entries[key] = entries[key].long() - th.as_tensor(space.start)
        elif isinstance(space, spaces.Box) and space.shape == ():
            entries[key] = entries[key][:, None]
    return from_entries(entries)


def with_identity_and_time(obs: Tensors, view: View, slots: StateSlots) -> Tensors:
    """Add the agent's identity and the remaining time to ``obs``, where ``view`` has them."""
    extras = {}
    if view.identity is not None:
        extras[IDENTITY_KEY] = th.as_tensor(view.identity).expand(slots.n_rows, -1)
    if view.horizon is not None:
        n_steps = slots.read(1)
        slots.write(n_steps + 1)
        extras[TIME_KEY] = (1 - n_steps / view.horizon).clamp(min=0)
    for key, extra in extras.items():
        appends = isinstance(view.space, spaces.Box) and isinstance(obs, th.Tensor)
        obs = th.cat([obs.float(), extra], dim=1) if appends else with_extra(obs, key, extra)  # type: ignore[union-attr]
    return obs
