"""PopArt (van Hasselt et al., 2016): the critic learns standardised returns, and new statistics preserve its outputs.

Between updates the critic's last layer gives raw values, so acting, files and SB3 know nothing of this. For an update,
that layer is converted to standardised units, and its step is converted back. Optimisers only see the standardised form.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch as th
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.policies import ActorCriticPolicy
from torch import nn

from sb3_ext.distributed.averaging import pooled_sums
from sb3_ext.nn.policies.central_critic import CentralCriticPolicy
from sb3_ext.nn.policies.informed_critic import InformedCriticPolicy
from sb3_ext.nn.policies.recurrent import RecurrentPolicy

_SMALLEST_SCALE = 1e-4  # Returns that are all equal have no deviation.
_KNOWN_POLICIES = (CentralCriticPolicy, InformedCriticPolicy, RecurrentPolicy, ActorCriticPolicy)
_VALUE_METHODS = ("predict_values", "evaluate_actions")


@dataclass(frozen=True)
class ReturnMoments:
    """The number of returns so far, their mean, and the sum of their squared distances from it."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0

    @property
    def scale(self) -> float:
        """The standard deviation of the returns, at least ``_SMALLEST_SCALE``. It is 1 until there are two returns."""
        return max(math.sqrt(self.squares / self.count), _SMALLEST_SCALE) if self.count > 1 else 1.0

    def joined(self, other: "ReturnMoments") -> "ReturnMoments":
        """The moments of both sets of returns. A non-finite ``other`` is ignored, since the update raises a clearer error."""
        if not math.isfinite(other.squares):
            return self
        return ReturnMoments(*pooled_sums((self.count, self.mean, self.squares), (other.count, other.mean, other.squares)))


def why_not_normalizable(policy: ActorCriticPolicy) -> str | None:
    """The reason why a policy's values may not be the outputs of one linear layer, if there is one."""
    name = type(policy).__name__
    known = next((cls for cls in _KNOWN_POLICIES if isinstance(policy, cls)), None)
    for method in _VALUE_METHODS:
        if known is None or getattr(type(policy), method) is not getattr(known, method):
            return f"{name} has a {method} of its own"
    # Weight normalisation leaves the type as it is, and computes the weight from other parameters.
    if type(policy.value_net) is not nn.Linear or dict(policy.value_net.named_parameters()).keys() != {"weight", "bias"}:
        return f"the value_net of {name} is not one plain linear layer with a bias"
    return None


@contextmanager
def standardised_values(head: nn.Linear, buffer: RolloutBuffer, moments: ReturnMoments) -> Iterator[None]:
    """Within this context, the outputs of ``head`` and the buffer's values, returns and advantages are standardised."""
    scale = moments.scale
    parameters = (head.weight, head.bias)
    with th.no_grad():
        raw = [each.clone() for each in parameters]
        head.weight.div_(scale)
        head.bias.sub_(moments.mean).div_(scale)
        before = [each.clone() for each in parameters]
    _convert(buffer, 1 / scale, -moments.mean / scale)
    try:
        yield
    finally:
        _convert(buffer, scale, moments.mean)
        with th.no_grad():
            for parameter, raw_start, start in zip(parameters, raw, before, strict=True):
                # Only the step is converted, so that rounding moves no weight that the update left alone.
                parameter.sub_(start).mul_(scale).add_(raw_start)


def _convert(buffer: RolloutBuffer, factor: float, shift: float) -> None:
    for column in (buffer.values, buffer.returns):
        column[...] = column.astype(np.float64) * factor + shift
    buffer.advantages *= factor
