"""GAC's policy: an actor that turns noise into actions, and SB3's twin critics."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel, BasePolicy, ContinuousCritic
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
    create_mlp,
    get_actor_critic_arch,
)
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import nn

from sb3_ext.core.checks import check_count, check_flag
from sb3_ext.core.errors import InputError
from sb3_ext.nn.policies.layer_norm import LAYER_NORM_KEYS, insert_norms
from sb3_ext.nn.state_slots import StateSlots
from sb3_ext.spaces.batches import count_rows

LatentName = Literal["gaussian", "uniform"]
_MAX_DEFAULT_LATENT_DIM = 16
_LATENT_CLIP = 5.0
_N_CANDIDATES = 8


class PushForwardActor(BaseModel):
    """``a = tanh(MLP([s, z]))``, for features ``s`` and latent noise ``z``. It gives samples, but no log-probabilities."""

    features_extractor: BaseFeaturesExtractor

    def __init__(self, layers: list[nn.Module], *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.net = nn.Sequential(*layers)

    def forward(self, obs: PyTorchObs, latents: th.Tensor) -> th.Tensor:
        """Map latents, ``(batch, n, latent_dim)``, to actions in ``[-1, 1]``, ``(batch, n, action_dim)``."""
        features = self.extract_features(obs, self.features_extractor)[:, None].expand(-1, latents.shape[1], -1)
        return self.net(th.cat([features, latents], dim=2)).tanh()


class GACPolicy(BasePolicy):
    """GAC's actor and critics, which share no layers. Arguments not listed here are as for SB3's ``SACPolicy``.

    :param net_arch: 256-256 by default. ``dict(pi=..., qf=...)`` gives the actor and the critics their own.
    :param activation_fn: ``LeakyReLU(0.2)`` by default.
    :param init_gain: Give every linear layer Xavier-normal weights of this gain and zero biases, in place of torch's defaults.
    :param layer_norm: Put a ``LayerNorm`` before each activation, with gains unless ``layer_norm_gains`` is false.
    """

    _default_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor
    candidate_latents: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        net_arch: Sequence[int] | dict[str, Sequence[int]] | None = None,
        activation_fn: Callable[[], nn.Module] | None = None,
        *,
        latent_dim: int | None = None,
        latent_distribution: LatentName = "gaussian",
        eval_latent_scale: float | None = None,
        init_gain: float | None = None,
        layer_norm: bool = False,
        layer_norm_gains: bool = True,
        n_critics: int = 2,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class or self._default_extractor,
            features_extractor_kwargs,
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
            squash_output=True,
        )
        if latent_distribution not in ("gaussian", "uniform"):
            raise ValueError(f"latent_distribution must be 'gaussian' or 'uniform', not {latent_distribution!r}.")
        for name, count in {"latent_dim": latent_dim, "n_critics": n_critics}.items():
            if count is not None:
                check_count(name, count)
        if eval_latent_scale is not None and not 0 <= eval_latent_scale < math.inf:
            raise ValueError(f"eval_latent_scale must be at least 0, or None, not {eval_latent_scale!r}.")
        self.net_arch = net_arch
        self.activation_fn = activation_fn
        self.init_gain = init_gain
        self.n_critics = n_critics
        self.latent_dim = int(latent_dim or min(math.prod(action_space.shape), _MAX_DEFAULT_LATENT_DIM))
        self.latent_distribution = latent_distribution
        self.eval_latent_scale = eval_latent_scale
        check_flag("layer_norm", layer_norm)
        check_flag("layer_norm_gains", layer_norm_gains)
        self.layer_norm = layer_norm
        self.layer_norm_gains = layer_norm_gains
        self._build(lr_schedule(1))

    def _build(self, lr: float) -> None:
        arch: Any = [256, 256] if self.net_arch is None else self.net_arch
        actor_arch, critic_arch = map(list, get_actor_critic_arch(arch if isinstance(arch, dict) else list(arch)))
        activation: Any = self.activation_fn or partial(nn.LeakyReLU, 0.2)
        extractor = self.make_features_extractor()
        n_actions = math.prod(self.action_space.shape or ())
        common: dict[str, Any] = {
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "normalize_images": self.normalize_images,
        }
        layers = create_mlp(extractor.features_dim + self.latent_dim, n_actions, actor_arch, activation)
        self.actor = PushForwardActor(layers, features_extractor=extractor, **common)
        common.update(net_arch=critic_arch, activation_fn=activation, n_critics=self.n_critics, share_features_extractor=False)
        self.critic = ContinuousCritic(**self._update_features_extractor(common))
        self.critic_target = ContinuousCritic(**self._update_features_extractor(common))
        if self.layer_norm:
            for mlp in (self.actor.net, *self.critic.q_networks, *self.critic_target.q_networks):
                insert_norms(mlp, has_output_layer=True, has_gains=self.layer_norm_gains)
        for module in self.modules():
            if self.init_gain is not None and isinstance(module, nn.Linear):
                nn.init.xavier_normal_(module.weight, self.init_gain)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
        self.critic_target.load_state_dict(self.critic.state_dict())
        self.critic_target.set_training_mode(False)
        for network in (self.actor, self.critic):
            network.optimizer = self.optimizer_class(network.parameters(), lr=lr, **self.optimizer_kwargs)  # type: ignore[call-arg]
        halves = self.draw_latents(_N_CANDIDATES // 2)
        self.register_buffer("candidate_latents", th.from_numpy(np.concatenate([halves, -halves])))

    def draw_latents(self, *shape: int, scale: float = 1.0) -> np.ndarray:
        """Sample the actor's latent noise, ``(*shape, latent_dim)``, for acting and for both losses."""
        if self.latent_distribution == "uniform":
            latents = np.random.uniform(-1, 1, (*shape, self.latent_dim))
        else:
            latents = np.random.standard_normal((*shape, self.latent_dim))
        return (scale * latents).clip(-_LATENT_CLIP, _LATENT_CLIP).astype(np.float32)

    def q_values(self, obs: PyTorchObs, actions: th.Tensor) -> th.Tensor:
        """The minimum over the critics, ``(batch, n)``, for ``n`` actions per observation, ``(batch, n, action_dim)``."""
        n = actions.shape[1]
        repeated: Any = (
            {k: v.repeat_interleave(n, 0) for k, v in obs.items()} if isinstance(obs, dict) else obs.repeat_interleave(n, 0)
        )
        return th.cat(self.critic(repeated, actions.flatten(0, 1)), dim=1).min(dim=1).values.view(-1, n)

    def _best_candidate(self, obs: PyTorchObs, n_rows: int) -> th.Tensor:
        """The candidate action of highest Q-value. The zero latent's action could lie between a policy's two modes."""
        actions = self.actor(obs, self.candidate_latents.expand(n_rows, -1, -1))
        return actions[th.arange(n_rows), self.q_values(obs, actions).argmax(dim=1)]

    @property
    def share_of_ties(self) -> float:
        """The fraction of steps on which an exported policy may pick another candidate, as rounding breaks near ties."""
        return 0.05 if self.eval_latent_scale is None else 0.0

    def exported_step(self, obs: PyTorchObs, slots: StateSlots) -> th.Tensor:
        """The deterministic action, for a batch of any size."""
        if self.eval_latent_scale is None:
            return self._best_candidate(obs, slots.n_rows)
        if self.eval_latent_scale:
            raise InputError("With eval_latent_scale above 0, GAC's actions are random. Set it to None or 0 to export it.")
        return self.actor(obs, th.zeros(slots.n_rows, 1, self.latent_dim))[:, 0]

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        n_rows = count_rows(observation)
        if deterministic and self.eval_latent_scale is None:
            return self._best_candidate(observation, n_rows)
        latents = self.draw_latents(n_rows, 1, scale=(self.eval_latent_scale or 0.0) if deterministic else 1.0)
        return self.actor(observation, th.from_numpy(latents).to(self.device))[:, 0]

    def forward(self, obs: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        """An action in ``[-1, 1]``."""
        return self._predict(obs, deterministic)

    def set_training_mode(self, mode: bool) -> None:
        self.training = mode
        for network in (self.actor, self.critic):
            if network.training != mode:  # SB3 calls this at every step, and visiting each module is slower than acting.
                network.set_training_mode(mode)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = (
            *("net_arch", "activation_fn", "latent_dim", "latent_distribution", "eval_latent_scale", "init_gain", "n_critics"),
            *("features_extractor_class", "features_extractor_kwargs", "optimizer_class", "optimizer_kwargs"),
            *LAYER_NORM_KEYS,
        )
        own = {name: getattr(self, name) for name in names}
        return {**super()._get_constructor_parameters(), "lr_schedule": self._dummy_schedule, **own}


class GACCnnPolicy(GACPolicy):
    """``GACPolicy`` for image observations."""

    _default_extractor = NatureCNN


class GACMultiInputPolicy(GACPolicy):
    """``GACPolicy`` for Dict observations."""

    _default_extractor = CombinedExtractor
