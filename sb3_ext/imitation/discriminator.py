"""The network that tells an expert's steps from a policy's, and what it reads."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn

from sb3_ext.nn.features import flat_features
from sb3_ext.nn.policies.extractors import cnn_for
from sb3_ext.spaces.actions import action_units
from sb3_ext.spaces.batches import entries_of

Inputs = list[np.ndarray]
"""A batch for the discriminator: a float32 vector, then each image as bytes."""

_IMAGE_FEATURES = 64
_VALUES_PER_CHUNK = 2**16


class Pairs(NamedTuple):
    """A set of observation-action pairs: ``n_steps`` real ones, followed by ``n_absorbing`` of the absorbing state.

    :param fetch: Returns the observations and the actions of the real pairs at the given indices.
    """

    fetch: Callable[[np.ndarray], tuple[Any, np.ndarray]]
    n_steps: int
    n_absorbing: int

    @property
    def size(self) -> int:
        """The number of pairs, real and absorbing."""
        return self.n_steps + self.n_absorbing


class Discriminator(nn.Module):
    """An MLP on the observation, the action and a flag for the absorbing state. Its logit is high for the expert's steps.

    Each image passes through a CNN first. The absorbing state is all zeros except for its flag.
    """

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, net_arch: Sequence[int], learning_rate: float
    ) -> None:
        super().__init__()
        self._action_space = action_space
        members = entries_of(observation_space)
        self._action_units = action_units(action_space) if isinstance(action_space, spaces.Box) else None
        self._images = {key: space for key, space in members.items() if is_image_space(space)}
        self._others = {key: space for key, space in members.items() if key not in self._images}
        self.cnns = nn.ModuleList(cnn_for(space)(space, _IMAGE_FEATURES) for space in self._images.values())
        self.n_inputs = sum(map(spaces.flatdim, [*self._others.values(), action_space])) + 1
        n_features = self.n_inputs + _IMAGE_FEATURES * len(self.cnns)
        self.net = nn.Sequential(*create_mlp(n_features, 1, list(net_arch), nn.Tanh))
        self.optimizer = th.optim.Adam(self.parameters(), learning_rate)

    def inputs(self, pairs: Pairs, indices: np.ndarray) -> Inputs:
        """The network's inputs for the pairs at ``indices``."""
        obs, actions = pairs.fetch(indices % pairs.n_steps)
        obs = entries_of(obs)
        n_rows = len(indices)
        is_absorbing = indices >= pairs.n_steps
        if self._action_units is not None:
            centre, scale = self._action_units
            actions = (actions - centre) / scale
        columns = [flat_features(obs[key], space, n_rows) for key, space in self._others.items()]
        columns += [flat_features(actions, self._action_space, n_rows), is_absorbing[:, None]]
        inputs = [np.concatenate(columns, axis=1, dtype=np.float32), *(obs[key] for key in self._images)]
        if is_absorbing.any():
            for array in inputs:
                array[is_absorbing] = 0
            inputs[0][:, -1] = is_absorbing
        return inputs

    def input_batches(self, pairs: Pairs, indices: np.ndarray) -> Iterator[Inputs]:
        """The ``inputs`` for each row of ``indices``. Small batches are prepared together, which saves most of the time."""
        n_batches, batch_size = indices.shape
        n_together = 1 if self._images else max(_VALUES_PER_CHUNK // (batch_size * self.n_inputs), 1)
        for first in range(0, n_batches, n_together):
            inputs = self.inputs(pairs, indices[first : first + n_together].reshape(-1))
            for start in range(0, len(inputs[0]), batch_size):
                yield [array[start : start + batch_size] for array in inputs]

    def tensors(self, inputs: Inputs) -> list[th.Tensor]:
        """Convert ``inputs`` to the arguments of ``forward``, with images scaled to ``[0, 1]``."""
        vector, *images = (th.as_tensor(array, device=next(self.parameters()).device) for array in inputs)
        return [vector, *(image.float() / 255 for image in images)]

    def forward(self, vector: th.Tensor, *images: th.Tensor) -> th.Tensor:
        """The logits, ``(batch,)``."""
        image_features = [cnn(image) for cnn, image in zip(self.cnns, images, strict=True)]
        return self.net(th.cat([vector, *image_features], dim=1))[:, 0]
