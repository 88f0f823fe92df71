"""One A3C update, the same in this process and in a worker."""

import numpy as np
import torch as th
from stable_baselines3.common.utils import update_learning_rate

from sb3_ext.algorithms.options.networks import Controller
from sb3_ext.algorithms.options.player import Rollout, Settings
from sb3_ext.algorithms.options.semi_markov import a3c_losses, advantages_of
from sb3_ext.core.errors import NonFiniteError
from sb3_ext.optim.shared_adam import SharedAdam


def compute_gradient(controller: Controller, rollout: Rollout, settings: Settings) -> dict[str, float]:
    """Leave the rollout's clipped gradient in the controller's ``grad``, and return the mean losses per decision."""
    features, allowed, choices, rewards, discounts, *_ = (np.array(column) for column in zip(*rollout.decisions, strict=True))
    # One more row gives the value to bootstrap from.
    features = np.vstack([features, rollout.last_features])
    allowed = np.vstack([allowed, allowed[-1]])
    logits, values, _ = controller(th.from_numpy(features), th.from_numpy(allowed), rollout.memory)
    advantages = advantages_of(th.tensor(rewards).float(), th.tensor(discounts).float(), values, settings.gae_lambda)
    policy_loss, value_loss, entropy_loss = a3c_losses(logits[:-1], values[:-1], th.from_numpy(choices), advantages)
    controller.zero_grad()
    (policy_loss + settings.vf_coef * value_loss + settings.ent_coef * entropy_loss).backward()
    grad_norm = th.nn.utils.clip_grad_norm_(controller.parameters(), settings.max_grad_norm)
    if not grad_norm.isfinite():
        raise NonFiniteError("The controller's gradient is not finite. Its weights did not take this step. Scale the rewards.")
    losses = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy_loss": entropy_loss}
    return {name: loss.item() / len(choices) for name, loss in losses.items()}


def apply_gradient(controller: Controller, optimizer: SharedAdam, settings: Settings) -> None:
    """Step ``optimizer``, whose weights may be the controller's own or shared ones, along the controller's gradient."""
    update_learning_rate(optimizer, settings.learning_rate)
    optimizer.step_with([parameter.grad for parameter in controller.parameters()])
