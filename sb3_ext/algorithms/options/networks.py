"""The controller, and the networks of the cloned options."""

from collections.abc import Sequence

import torch as th
from stable_baselines3.common.torch_layers import create_mlp
from torch import nn

Memory = tuple[th.Tensor, th.Tensor]
"""An LSTM's hidden state and cell, each ``(1, size)``."""


class Controller(nn.Module):
    """An LSTM actor-critic over options.

    A skip connection gives the heads the current features too, so that it can react before it has learned to remember.
    """

    def __init__(self, n_features: int, n_options: int, net_arch: Sequence[int], lstm_hidden_size: int) -> None:
        super().__init__()
        width = net_arch[-1] if net_arch else n_features
        self.trunk = nn.Sequential(*create_mlp(n_features, -1, list(net_arch), nn.Tanh))
        self.lstm = nn.LSTM(width, lstm_hidden_size)
        self.action_net = nn.Linear(width + lstm_hidden_size, n_options)
        self.value_net = nn.Linear(width + lstm_hidden_size, 1)
        with th.no_grad():  # The initial policy is nearly uniform.
            self.action_net.weight *= 0.1
            self.action_net.bias.zero_()

    def forward(self, features: th.Tensor, allowed: th.Tensor, memory: Memory) -> tuple[th.Tensor, th.Tensor, Memory]:
        """The logits, ``(n, n_options)``, and the values, ``(n,)``, of ``n`` decisions in a row, and the memory after them."""
        present = self.trunk(features)
        past, memory = self.lstm(present, memory)
        both = th.cat([present, past], dim=1)
        return self.action_net(both).masked_fill(~allowed, -th.inf), self.value_net(both)[:, 0], memory


class Behaviours(nn.Module):
    """The cloned options' actors: one shared trunk with a head for each option, all trained together."""

    def __init__(self, n_features: int, n_behaviours: int, n_actions: int, net_arch: Sequence[int]) -> None:
        super().__init__()
        self.shape = n_behaviours, n_actions
        self.net = nn.Sequential(*create_mlp(n_features, n_behaviours * n_actions, list(net_arch), nn.ELU))

    def forward(self, features: th.Tensor) -> th.Tensor:
        """Every behaviour's action, ``(..., n_behaviours, n_actions)``, scaled to ``[-1, 1]`` but not clipped."""
        return self.net(features).unflatten(-1, self.shape)
