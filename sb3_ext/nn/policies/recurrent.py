"""Actor-critic policies with a GRU or an LSTM between the features and the two MLPs."""

from typing import Any, ClassVar, NoReturn

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_ext.nn.policies.central_critic import CENTRAL, central_values, widen_critic
from sb3_ext.nn.policies.extractors import ImageAndVectorExtractor, SmallCNN, cnn_for
from sb3_ext.nn.policies.layer_norm import NormedActorCriticPolicy
from sb3_ext.nn.policies.sequences import advance, unroll
from sb3_ext.spaces.actions import env_action_map
from sb3_ext.spaces.batches import count_rows
from sb3_ext.spaces.extra_inputs import split_extra


class RecurrentPolicy(NormedActorCriticPolicy):
    """A recurrent actor-critic policy. The actor and the critic share the features extractor and the recurrent layers.

    Training calls ``extract_features``, ``distribution_after`` and ``values_after``, and never SB3's ``forward`` or
    ``evaluate_actions``. Other arguments are those of SB3's policies.

    :param memory_size: The hidden size of each recurrent layer.
    :param n_memory_layers: The number of recurrent layers.
    :param n_central: As for ``CentralCriticPolicy``. A Dual model sets this and ``central_image`` itself.
    """

    network_class: ClassVar[type[nn.GRU] | type[nn.LSTM]]
    reads_images: ClassVar[bool] = False

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        memory_size: int = 64,
        n_memory_layers: int = 1,
        n_central: int = 0,
        central_image: spaces.Box | None = None,
        **kwargs: Any,
    ) -> None:
        if not kwargs.get("share_features_extractor", True):
            raise ValueError("A recurrent policy has one memory for actor and critic. Leave out share_features_extractor.")
        for name in kwargs.keys() & {"lstm_hidden_size", "n_lstm_layers", "shared_lstm", "enable_critic_lstm"}:
            raise TypeError(f"{name} is sb3-contrib's. Here there is one memory: set memory_size and n_memory_layers.")
        self.memory_size = memory_size
        self.n_memory_layers = n_memory_layers
        self.n_central = n_central
        self.central_image = central_image
        self.n_state_arrays = 2 if self.network_class is nn.LSTM else 1
        kwargs.setdefault("features_extractor_class", self._default_extractor(observation_space))
        if kwargs["features_extractor_class"] is SmallCNN and not kwargs.get("normalize_images", True):
            # SB3 does this for its own extractors.
            kwargs["features_extractor_kwargs"] = {"normalized_image": True, **(kwargs.get("features_extractor_kwargs") or {})}
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)

    def _default_extractor(self, space: spaces.Space) -> type:
        if isinstance(space, spaces.Dict):
            return ImageAndVectorExtractor
        return cnn_for(space) if self.reads_images else FlattenExtractor

    def _build_mlp_extractor(self) -> None:
        self.memory = self.network_class(int(self.features_dim), self.memory_size, self.n_memory_layers)
        if self.ortho_init:
            for name, parameter in self.memory.named_parameters():
                if name.startswith("bias"):
                    nn.init.zeros_(parameter)
                else:
                    nn.init.orthogonal_(parameter)
        self.mlp_extractor = MlpExtractor(self.memory_size, self.net_arch, self.activation_fn, self.device)
        if self.n_central:
            widen_critic(self, self.memory_size, self.n_central, self.central_image)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("memory_size", "n_memory_layers", "n_central", "central_image")}
        return {**super()._get_constructor_parameters(), **own}

    def initial_state(self, n_envs: int) -> th.Tensor:
        """The state at the start of an episode, ``(n_state_arrays, n_memory_layers, n_envs, memory_size)``."""
        return self.value_net.weight.new_zeros(self.n_state_arrays, self.n_memory_layers, n_envs, self.memory_size)

    def _features(self, obs: Any) -> th.Tensor:
        return self.extract_features(split_extra(obs, CENTRAL)[0])  # type: ignore[return-value]

    def step(self, obs: Any, state: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The recurrent layers' output after one observation of each env, and their new state."""
        outputs, state = advance(self.memory, self._features(obs)[None], state)
        return outputs[0], state

    def unroll(self, obs: Any, state: th.Tensor, starts: np.ndarray) -> th.Tensor:
        """The recurrent layers' outputs along whole sequences. See ``sequences.unroll``."""
        return unroll(self.memory, self._features(obs), state, starts)

    def distribution_after(self, remembered: th.Tensor) -> Distribution:
        """The distribution of actions, from the memory's output."""
        return self._get_action_dist_from_latent(self.mlp_extractor.forward_actor(remembered))

    def values_after(self, remembered: th.Tensor, obs: Any) -> th.Tensor:
        """The values, ``(batch, 1)``, from the memory's output and whatever ``obs`` holds for a central critic."""
        if self.n_central:
            return central_values(self, remembered, split_extra(obs, CENTRAL)[1])
        return self.value_net(self.mlp_extractor.forward_critic(remembered))

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...]]:
        """As in SB3. ``state`` holds one ``(n_memory_layers, n_envs, memory_size)`` array for a GRU, and two for an LSTM."""
        if isinstance(observation, tuple):
            super().predict(observation)  # Raises SB3's error for passing reset()'s (obs, info).
        self.set_training_mode(False)
        obs, is_batch = self.obs_to_tensor(observation)
        n_envs = count_rows(obs)
        with th.no_grad():
            remembered, memory = self.step(obs, self._state_from(state, episode_start, n_envs))
            samples = self.distribution_after(remembered).get_actions(deterministic).cpu().numpy()
        actions = env_action_map(self, n_envs)(samples.reshape(-1, *(self.action_space.shape or ())))
        return (actions if is_batch else actions.squeeze(0)), tuple(memory.cpu().numpy())

    def _state_from(self, state: Any, episode_start: Any, n_envs: int) -> th.Tensor:
        memory = self.initial_state(n_envs)
        if state is None:
            return memory
        shapes = [np.shape(part) for part in state] if isinstance(state, (tuple, list)) else type(state).__name__
        expected = [tuple(part.shape) for part in memory]
        if shapes != expected:
            raise ValueError(
                f"For {n_envs} env(s), state must be a tuple of arrays with the shapes {expected}, not {shapes}. "
                "Pass what the last predict() on these envs returned, or None to start afresh."
            )
        return th.as_tensor(np.where(starts_of(episode_start, n_envs)[:, None], 0, state)).to(memory)

    def _needs_memory(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"{type(self).__name__} needs its memory. Call predict(), or train it with sb3_ext's PPO or A2C.")

    forward = evaluate_actions = predict_values = get_distribution = _predict = _needs_memory


def starts_of(episode_start: Any, n_envs: int) -> np.ndarray:
    """``predict``'s ``episode_start`` as a flag for each env."""
    starts = np.asarray(False if episode_start is None else episode_start, bool)
    if np.size(starts) not in (1, n_envs):
        raise ValueError(f"episode_start must have a flag for each of the {n_envs} env(s), not the shape {starts.shape}.")
    return np.broadcast_to(starts.reshape(-1), n_envs)


class MlpGruPolicy(RecurrentPolicy):
    """A GRU on flattened observations."""

    network_class = nn.GRU


class CnnGruPolicy(MlpGruPolicy):
    """A GRU after ``NatureCNN``, or after ``SmallCNN`` for a small image."""

    reads_images = True


class MultiInputGruPolicy(MlpGruPolicy):
    """A GRU on a Dict of images and vectors."""


class MlpLstmPolicy(RecurrentPolicy):
    """An LSTM on flattened observations."""

    network_class = nn.LSTM


class CnnLstmPolicy(MlpLstmPolicy):
    """An LSTM after ``NatureCNN``, or after ``SmallCNN`` for a small image."""

    reads_images = True


class MultiInputLstmPolicy(MlpLstmPolicy):
    """An LSTM on a Dict of images and vectors."""


RECURRENT_POLICIES: dict[str, type[RecurrentPolicy]] = {
    cls.__name__: cls
    for cls in (MlpGruPolicy, CnnGruPolicy, MultiInputGruPolicy, MlpLstmPolicy, CnnLstmPolicy, MultiInputLstmPolicy)
}


def recurrent_class_for(named: type[RecurrentPolicy], space: spaces.Space) -> type[RecurrentPolicy]:
    """The Mlp, Cnn or MultiInput policy that suits ``space``, with the same recurrent network as ``named``."""
    prefix = "MultiInput" if isinstance(space, spaces.Dict) else "Cnn" if is_image_space(space) else "Mlp"
    return RECURRENT_POLICIES[f"{prefix}{named.network_class.__name__.title()}Policy"]
