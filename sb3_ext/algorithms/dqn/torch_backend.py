"""The back end that runs any DQN policy, through its own methods and autograd."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.dqn.policies import DQNPolicy, QNetwork

from sb3_ext.algorithms.frame_stacks import channels_last_in
from sb3_ext.algorithms.off_policy.targets import discounts_of, follow
from sb3_ext.functional.q_learning import softmax_divergence, td_loss, td_targets


def _add_weight_noise(sigma: float, layer: th.nn.Linear, inputs: tuple[th.Tensor], outputs: th.Tensor) -> th.Tensor:
    """What noise on the weights would add, with one draw for each output and not for each weight (Kingma et al., 2015)."""
    deviations = (inputs[0].square().sum(dim=-1, keepdim=True) + (layer.bias is not None)).sqrt()
    return outputs + sigma * deviations * th.randn_like(outputs)


class TorchBackend:
    """See ``Backend``."""

    def __init__(self, policy: DQNPolicy) -> None:
        self._policy = policy

    def is_current(self, policy: Any) -> bool:
        return policy is self._policy

    @th.no_grad()
    def greedy_actions(self, network: QNetwork, obs: Any, n_rows: int) -> np.ndarray:
        return network._predict(obs_as_tensor(obs, self._policy.device)).cpu().numpy()

    @th.no_grad()
    def noise_distance(self, obs: Any, n_rows: int, sigma: float) -> float:
        network, tensors = self._policy.q_net, obs_as_tensor(obs, self._policy.device)
        values = network(tensors)
        with ExitStack() as hooks:
            for layer in (module for module in network.modules() if isinstance(module, th.nn.Linear)):
                hooks.enter_context(layer.register_forward_hook(partial(_add_weight_noise, sigma)))
            return softmax_divergence(values, network(tensors)).item()

    def sample(self, buffer: ReplayBuffer, batch_size: int, normalizer: VecNormalize | None, gamma: float) -> Any:
        return buffer.sample(batch_size, env=normalizer)

    def gradient(self, batch: Any, gamma: float, double_q: bool, is_weighted: bool) -> tuple[float, np.ndarray]:
        policy = self._policy
        with th.no_grad():
            choosing = next_values = policy.q_net_target(batch.next_observations)
            if double_q:
                policy.set_training_mode(False)  # As when it acts.
                choosing = policy.q_net(batch.next_observations)
            targets = td_targets(batch.rewards[:, 0], discounts_of(batch, gamma)[:, 0], next_values, choosing)
        policy.set_training_mode(True)
        with channels_last_in(policy.q_net):
            q_values = policy.q_net(batch.observations).gather(1, batch.actions.long())[:, 0]
        loss, errors = td_loss(q_values, targets, batch.weights[:, 0] if is_weighted else 1.0)
        policy.optimizer.zero_grad()
        loss.backward()
        return loss.item(), errors.cpu().numpy()

    def clip_gradient(self, max_norm: float) -> float:
        return th.nn.utils.clip_grad_norm_(self._policy.parameters(), max_norm).item()

    def apply_gradient(self) -> None:
        self._policy.optimizer.step()

    def update_target(self, tau: float) -> None:
        follow(self._policy.q_net_target, self._policy.q_net, tau)
