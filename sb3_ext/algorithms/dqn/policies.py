"""SB3's DQN policy with a dueling head or layer norms."""

from functools import partial
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import create_mlp
from stable_baselines3.dqn.policies import CnnPolicy, DQNPolicy, MultiInputPolicy, QNetwork
from torch import nn

STOCK_POLICIES = (DQNPolicy, CnnPolicy, MultiInputPolicy)
_STREAM_AFTER_CNN = [256]


class DuelingHead(nn.Module):
    """Two streams on the same features: one for the state's value, and one for each action's advantage."""

    def __init__(self, value: nn.Sequential, advantage: nn.Sequential) -> None:
        super().__init__()
        self.value = value
        self.advantage = advantage

    def forward(self, features: th.Tensor) -> th.Tensor:
        """``Q = V + A - mean A`` (Wang et al., 2016)."""
        values = self.value(features)
        advantages = self.advantage(features)
        return values + advantages - advantages.mean(dim=1, keepdim=True)


class ShapedQNetwork(QNetwork):
    """SB3's ``QNetwork`` with an optional dueling head and layer norms. ``ShapedPolicy`` describes the arguments."""

    def __init__(self, *, dueling: bool, layer_norm: bool, layer_norm_gains: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.dueling = dueling
        self.layer_norm = layer_norm
        self.layer_norm_gains = layer_norm_gains
        arch = _STREAM_AFTER_CNN if dueling and not self.net_arch else self.net_arch
        norms: list[Any] = [partial(nn.LayerNorm, elementwise_affine=layer_norm_gains)] if layer_norm else []

        def stream(n_outputs: int) -> nn.Sequential:
            return nn.Sequential(
                *create_mlp(self.features_dim, n_outputs, arch, self.activation_fn, post_linear_modules=norms)
            )

        n_actions = int(self.action_space.n)
        self.q_net = DuelingHead(stream(1), stream(n_actions)) if dueling else stream(n_actions)  # type: ignore[assignment]

    def _get_constructor_parameters(self) -> dict[str, Any]:
        shape = {"dueling": self.dueling, "layer_norm": self.layer_norm, "layer_norm_gains": self.layer_norm_gains}
        return super()._get_constructor_parameters() | shape


class ShapedPolicy(DQNPolicy):
    """SB3's ``DQNPolicy`` with an optional dueling head and layer norms. Other arguments are as for ``DQNPolicy``.

    :param dueling: Give the value and the advantages a ``net_arch`` each, or one layer of 256 if ``net_arch`` is empty.
    :param layer_norm: Put a ``LayerNorm`` before each activation of ``net_arch``.
    :param layer_norm_gains: Give each ``LayerNorm`` a learned gain and bias, which ``param_noise`` does not perturb.
    """

    def __init__(
        self, *args: Any, dueling: bool = False, layer_norm: bool = False, layer_norm_gains: bool = False, **kwargs: Any
    ) -> None:
        self._shape = {"dueling": dueling, "layer_norm": layer_norm, "layer_norm_gains": layer_norm_gains}
        super().__init__(*args, **kwargs)

    def make_q_net(self) -> QNetwork:
        return ShapedQNetwork(**self._update_features_extractor(self.net_args), **self._shape).to(self.device)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**super()._get_constructor_parameters(), **self._shape}
