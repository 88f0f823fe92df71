"""GAIL's discriminator as a network, and its update."""

from typing import NamedTuple

import numpy as np
import torch as th

from sb3_ext.imitation.discriminator import Discriminator, Inputs
from sb3_ext.imitation.losses import gradient_penalty
from sb3_ext.nn import ops, support
from sb3_ext.nn.layers import Modules
from sb3_ext.nn.network import Network, modules_of
from sb3_ext.nn.ops import Value


class DiscriminatorMetrics(NamedTuple):
    """A minibatch's loss without the gradient penalty, the unweighted penalty, and the classification accuracy."""

    loss: float
    penalty: float
    accuracy: float


class DiscriminatorNetwork(Network[Discriminator]):
    """The discriminator on either back end."""

    _module_types = frozenset({Discriminator, th.nn.ModuleList})

    def logits(self, inputs: Inputs) -> Value:
        """The logits, ``(batch, 1)``, of a batch from ``Discriminator.inputs``."""
        return self(*(inputs if self.is_tuned else self.module.tensors(inputs)))

    def update(self, expert: Inputs, policy: Inputs, shares: np.ndarray, penalty_weight: float) -> DiscriminatorMetrics:
        """One step on ``-mean log D(expert) - mean log(1 - D(policy))`` (Ho and Ermon, 2016) and the gradient penalty.

        :param shares: The expert's weight in each interpolated point of the gradient penalty, ``(batch,)``.
        """
        logits = self.logits([np.concatenate(pair) for pair in zip(expert, policy, strict=True)])
        signs = np.repeat(np.array([[-1], [1]], np.float32), len(shares), axis=0)
        signed_logits = logits * ops.constant(signs, like=logits)
        loss = 2 * ops.softplus(signed_logits).mean()
        accuracy = np.count_nonzero(ops.to_numpy(signed_logits) < 0) / len(signs)
        if not penalty_weight:
            self.minimize(loss)
            return DiscriminatorMetrics(loss.item(), 0.0, accuracy)
        penalty = self._penalty(expert, policy, shares)
        self.minimize(loss + penalty_weight * penalty)
        return DiscriminatorMetrics(loss.item(), penalty.item(), accuracy)

    def _penalty(self, expert: Inputs, policy: Inputs, shares: np.ndarray) -> Value:
        if self._kernels is not None:
            return self._kernels.gradient_penalty(policy[0] + shares[:, None] * (expert[0] - policy[0]))
        tensors = self.module.tensors(expert)
        return gradient_penalty(self.module, tensors, self.module.tensors(policy), th.from_numpy(shares).to(tensors[0]))

    def _on_torch(self, *inputs: th.Tensor) -> Value:
        return self.module(*inputs)[:, None]

    def _stacks(self) -> list[Modules]:
        return [modules_of(self.module.net)]

    def _why_not_structure(self) -> str | None:
        return support.why_not_penalty(self._stacks()[0])


def network_of(discriminator: Discriminator) -> DiscriminatorNetwork:
    """Wrap ``discriminator`` as a network on the torch back end."""
    return DiscriminatorNetwork(discriminator, discriminator.optimizer, name="the discriminator")
