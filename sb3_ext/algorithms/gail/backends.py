"""The discriminator on autograd, and on kernels. Random numbers come as arguments, so both compute the same."""

from typing import Any, NamedTuple, Protocol

import numpy as np
import torch as th

from sb3_ext.algorithms.gail.discriminator import Discriminator, Inputs
from sb3_ext.algorithms.tuned import support
from sb3_ext.algorithms.tuned.parameters import FlatParameters, layout_of
from sb3_ext.functional.imitation import discriminator_loss, gradient_penalty
from sb3_ext.kernels.penalty import PenalisedMlp

_MODULES = support.MLP_MODULES | {Discriminator, th.nn.ModuleList}


class Verdict(NamedTuple):
    """On a minibatch: the loss without the penalty, the penalty without its weight, and the share classed rightly."""

    loss: float
    penalty: float
    accuracy: float


class Backend(Protocol):
    """Runs one ``Discriminator``, which stays the only owner of its weights and its optimiser's state."""

    def is_current(self, discriminator: Any) -> bool:
        """Whether this back end still runs ``discriminator`` as it now is."""

    def logits(self, inputs: Inputs) -> np.ndarray:
        """``(batch,)``."""

    def gradient(self, expert: Inputs, policy: Inputs, shares: np.ndarray, penalty_weight: float) -> Verdict:
        """Leave the gradient of the penalised loss in each ``grad``. See ``functional.imitation``."""

    def apply_gradient(self) -> None:
        """Take one step of the discriminator's optimiser."""


class TorchBackend:
    """See ``Backend``."""

    def __init__(self, discriminator: Discriminator) -> None:
        self._network = discriminator

    def is_current(self, discriminator: Any) -> bool:
        return discriminator is self._network

    def logits(self, inputs: Inputs) -> np.ndarray:
        with th.no_grad():
            return self._network(*self._network.tensors(inputs)).cpu().numpy()

    def gradient(self, expert: Inputs, policy: Inputs, shares: np.ndarray, penalty_weight: float) -> Verdict:
        network = self._network
        both = network.tensors(expert), network.tensors(policy)
        expert_logits, policy_logits = (network(*tensors) for tensors in both)
        loss = discriminator_loss(expert_logits, policy_logits)
        penalty = gradient_penalty(network, *both, th.from_numpy(shares).to(loss)) if penalty_weight else th.zeros_like(loss)
        network.optimizer.zero_grad()
        (loss + penalty_weight * penalty).backward()
        accuracy = th.cat([expert_logits > 0, policy_logits < 0]).float().mean()
        return Verdict(*th.stack([loss, penalty, accuracy]).tolist())

    def apply_gradient(self) -> None:
        self._network.optimizer.step()


def why_not_tuned(discriminator: Any) -> str | None:
    """The first reason why ``discriminator`` needs the torch back end, or ``None`` if it does not."""
    return (
        support.why_not_modules(discriminator, _MODULES)
        or support.why_not_mlp(list(discriminator.net), discriminator.n_inputs, 1)
        or support.why_not_penalty(list(discriminator.net))
        or support.why_not_optimizer(discriminator.optimizer, list(discriminator.net.parameters()))
    )


class TunedBackend:
    """See ``Backend``. ``why_not_tuned`` says which discriminators it can run."""

    def __init__(self, discriminator: Discriminator) -> None:
        self._network, self._layout = discriminator, layout_of(list(discriminator.net))
        self._parameters = FlatParameters(discriminator.optimizer)
        self._mlp = PenalisedMlp(*self._parameters.mlp_arguments(list(discriminator.net)))

    def is_current(self, discriminator: Any) -> bool:
        return (
            discriminator is self._network
            and self._parameters.is_bound_to(discriminator.optimizer)
            and self._layout == layout_of(list(discriminator.net))
        )

    def logits(self, inputs: Inputs) -> np.ndarray:
        return self._mlp.forward(inputs[0])[:, 0]

    def gradient(self, expert: Inputs, policy: Inputs, shares: np.ndarray, penalty_weight: float) -> Verdict:
        (own,), (theirs,), n_rows, gradient = expert, policy, len(shares), self._parameters.gradient
        signs = np.repeat(np.array([[-1], [1]], np.float32), n_rows, axis=0)
        mistakes = signs * self._mlp.forward(np.concatenate([own, theirs]))
        losses = np.logaddexp(0, mistakes)
        self._mlp.backward(signs * np.exp(mistakes - losses) / np.float32(n_rows), gradient)
        mixed = theirs + shares[:, None] * (own - theirs)
        penalty = self._mlp.add_gradient_penalty(mixed, penalty_weight, gradient) if penalty_weight else 0.0
        return Verdict(float(losses.sum()) / n_rows, penalty, float((mistakes < 0).mean()))

    def apply_gradient(self) -> None:
        self._parameters.apply_gradient()
