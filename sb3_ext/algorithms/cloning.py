"""Behaviour cloning: fitting a policy to given actions."""

import math
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.dqn.policies import DQNPolicy

from sb3_ext.algorithms.gac.policies import GACPolicy
from sb3_ext.algorithms.options.policy import OptionPolicy
from sb3_ext.core.checks import check_count
from sb3_ext.core.errors import NonFiniteError
from sb3_ext.imitation.demonstrations.data import Source, as_demonstrations
from sb3_ext.imitation.demonstrations.expert import Expert
from sb3_ext.imitation.losses import cloning_errors
from sb3_ext.multiagent.split_policy import SplitPolicy
from sb3_ext.multiagent.views import JointObservation
from sb3_ext.nn.policies.recurrent import RecurrentPolicy
from sb3_ext.spaces.actions import action_units
from sb3_ext.spaces.batches import rows_of
from sb3_ext.spaces.policy_spaces import ActionAdapter, ObservationAdapter, has_start

_TARGET_NETWORKS = {"actor": "actor_target", "q_net": "q_net_target"}


def descend(optimizer: th.optim.Optimizer, losses: Iterable[th.Tensor]) -> list[float]:
    """Take one optimiser step on each loss, and return the losses' values. ``losses`` must compute each one lazily."""
    values = []
    for loss in losses:
        values.append(loss.item())
        if not math.isfinite(values[-1]):
            raise NonFiniteError(
                "The cloning loss is not finite (NaN or infinity). Normalise observations, or lower the learning rate."
            )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return values


def clone_behaviour(
    model: BaseAlgorithm, demonstrations: Source, n_updates: int = 3000, *, batch_size: int = 128, learning_rate: float = 3e-3
) -> float:
    """Behaviour cloning: train the model's actor to take the demonstrated actions. ``predict`` or ``learn`` can follow.

    Continuous actions are fitted by the squared error, which leaves the exploration noise unchanged, and discrete ones by
    the cross-entropy. The env's ``VecNormalize`` is first updated with the demonstrated observations, unless it is frozen.

    :param model: The model to train, in place. It needs an env, through whose wrappers the demonstrations are read.
    :param demonstrations: Anything that ``Demonstrations`` takes.
    :param n_updates: The number of gradient steps.
    :param batch_size: The steps in a minibatch. A recurrent policy gets whole episodes, with at least this many steps in all.
    :param learning_rate: The initial rate of a separate Adam optimiser. It falls linearly to 0.
    :return: The mean loss over the last tenth of the updates.
    """
    check_count("n_updates", n_updates)
    check_count("batch_size", batch_size)
    if not 0 < learning_rate < math.inf:
        raise ValueError(f"learning_rate must be positive, not {learning_rate!r}.")
    if model.env is None:
        raise ValueError("Cloning reads demonstrations through the wrappers of the model's env. Pass env= to load().")
    policy = model.policy
    expert = Expert(as_demonstrations(demonstrations), model.env)
    _check_can_clone(policy)
    expert.update_normalizers()
    optimizer = th.optim.Adam(policy.parameters(), learning_rate)
    has_memory = any(isinstance(module, (RecurrentPolicy, OptionPolicy)) for module in policy.modules())

    def losses() -> Iterator[th.Tensor]:
        for update in range(n_updates):
            optimizer.param_groups[0]["lr"] = learning_rate * (1 - update / n_updates)
            if has_memory:
                steps = _sample_episodes(expert, batch_size)
            else:
                steps = np.random.randint(expert.bounds[-1], size=batch_size)
            if isinstance(policy, SplitPolicy):
                yield _team_loss(policy, expert, steps)
            else:
                yield _single_agent_loss(model, expert, steps)

    policy.set_training_mode(True)
    history = descend(optimizer, losses())
    policy.set_training_mode(False)
    for name, target in _TARGET_NETWORKS.items():
        if hasattr(policy, target):
            getattr(policy, target).load_state_dict(getattr(policy, name).state_dict())
    return fmean(history[-max(n_updates // 10, 1) :])


def _check_can_clone(policy: Any) -> None:
    if isinstance(policy, OptionPolicy):
        if not policy.has_primitive_options:
            raise TypeError("Demonstrations hold actions, and no choices of options. Clone an option with Option(clone=True).")
    elif not isinstance(policy, SplitPolicy) and (has_start(policy.observation_space) or has_start(policy.action_space)):
        raise ValueError("SB3's own classes ignore the start of a space. Clone into one of sb3_ext's.")
    elif hasattr(policy, "lstm_actor") or not (
        isinstance(policy, (ActorCriticPolicy, SplitPolicy, DQNPolicy)) or isinstance(policy.action_space, spaces.Box)
    ):
        raise TypeError(
            f"{type(policy).__name__} of {type(policy).__module__} cannot be cloned. Use a policy of sb3_ext or SB3."
        )


def _sample_episodes(expert: Expert, batch_size: int) -> np.ndarray:
    """The step indices of whole episodes, drawn at random until there are at least ``batch_size`` steps."""
    episodes: list[np.ndarray] = []
    while sum(map(len, episodes)) < batch_size:
        index = np.random.randint(len(expert.terminal))
        episodes.append(np.arange(expert.bounds[index], expert.bounds[index + 1]))
    return np.concatenate(episodes)


def _single_agent_loss(model: BaseAlgorithm, expert: Expert, steps: np.ndarray) -> th.Tensor:
    obs = expert.observations(steps)
    if model.policy.observation_space != model.observation_space:
        obs = ObservationAdapter(model.observation_space).to_policy(obs)
    actions = ActionAdapter(model.action_space).to_policy(expert.actions(steps))
    return _loss(model.policy, obs, actions, expert.times_at(steps) == 0)


def _team_loss(team: SplitPolicy, expert: Expert, steps: np.ndarray) -> th.Tensor:
    raw = expert.observations(steps, normalized=False) if team.reads_raw else None
    joint = JointObservation(expert.observations(steps), raw, expert.times_at(steps))
    actions = expert.actions(steps)
    losses = [
        _loss(policy, team.views[name].take(joint), team.own_actions(name, actions), joint.steps == 0)
        for name, policy in team.agents.items()
        if name not in team.frozen
    ]
    return th.stack(losses).mean()


def _loss(policy: Any, obs: Any, actions: np.ndarray, starts: np.ndarray) -> th.Tensor:
    space = policy.action_space
    outputs = _outputs(policy, obs, starts)
    if not isinstance(space, spaces.Box):
        labels = th.as_tensor(actions, dtype=th.float32, device=policy.device)
        return -outputs.log_prob(labels.flatten(1) if labels.ndim > 1 else labels).mean()
    if not isinstance(outputs, th.Tensor):
        outputs = outputs.mode()
    outputs = outputs.reshape(actions.shape)
    if policy.squash_output:
        return (outputs - outputs.new_tensor(policy.scale_action(actions))).square().mean()
    _, scale = action_units(space)
    labels, low, high = map(outputs.new_tensor, (actions, space.low, space.high))
    return (cloning_errors(outputs, labels, low, high) / outputs.new_tensor(scale)).square().mean()


def _outputs(policy: Any, obs: Any, starts: np.ndarray) -> Any:
    """The policy's action distribution, or for a policy without one its actions."""
    if isinstance(policy, OptionPolicy):
        features = th.from_numpy(np.array([policy.features(rows_of(obs, row)) for row in range(len(starts))]))
        allowed = th.ones(1, len(policy.options), dtype=th.bool)
        episodes = features.tensor_split(np.flatnonzero(starts)[1:].tolist())
        logits = th.cat([policy.controller(each, allowed, policy.empty_memory())[0] for each in episodes])
        return th.distributions.Categorical(logits=logits)
    tensors = obs_as_tensor(obs, policy.device)
    if isinstance(policy, RecurrentPolicy):
        return policy.distribution_after(policy.unroll(tensors, policy.initial_state(1), starts[None]))
    if isinstance(policy, ActorCriticPolicy):
        return policy.get_distribution(tensors)
    if isinstance(policy, DQNPolicy):
        return th.distributions.Categorical(logits=policy.q_net(tensors))
    if isinstance(policy, GACPolicy):
        return policy.actor(tensors, th.from_numpy(policy.draw_latents(len(starts), 1)).to(policy.device))
    return policy._predict(tensors, deterministic=True)
