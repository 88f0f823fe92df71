"""SB3's and sb3-contrib's critics as networks."""

from typing import cast

import torch as th
from sb3_contrib.tqc.policies import Critic as QuantileCritic
from stable_baselines3.common.policies import ContinuousCritic

from sb3_ext.nn.kernel_form import KernelForm
from sb3_ext.nn.layers import Modules
from sb3_ext.nn.network import Network, modules_of
from sb3_ext.nn.ops import NetworkInput, Value


class Critics(Network[ContinuousCritic | QuantileCritic]):
    """The critics of SAC's, TD3's or TQC's policy as one ``Network``.

    ``critics(observations, actions)`` concatenates the outputs of all of them, ``(batch, n_critics * n_outputs)``. A critic
    has one output, or in TQC one for each quantile.
    """

    _module_types = frozenset({ContinuousCritic, QuantileCritic})

    def first(self, observations: NetworkInput, actions: Value) -> Value:
        """The outputs of the first critic alone, ``(batch, n_outputs)``."""
        if self._kernels is not None:
            return self._kernels.run((0,), cast(Value, observations), actions)
        if isinstance(self.module, QuantileCritic):
            return self.module(observations, actions)[:, 0]
        return self.module.q1_forward(cast(th.Tensor, observations), cast(th.Tensor, actions))

    def _on_torch(self, *inputs: th.Tensor) -> Value:
        outputs = self.module(*inputs)
        return outputs.flatten(1) if isinstance(outputs, th.Tensor) else th.cat(outputs, dim=1)

    def _on_kernels(self, kernels: KernelForm, *inputs: Value) -> Value:
        return kernels.run(range(kernels.n_stacks), *inputs)

    def _stacks(self) -> list[Modules]:
        return [modules_of(critic) for critic in self.module.q_networks]

    def _why_not_structure(self) -> str | None:
        widths = {getattr(stack[-1], "out_features", None) for stack in self._stacks()}
        return None if len(widths) == 1 else "its critics do not all have the same number of outputs"
