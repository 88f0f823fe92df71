"""The back end that runs stock MLP policies on compiled kernels."""

import math
from collections.abc import Iterator
from typing import NamedTuple, cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from stable_baselines3.common.policies import ActorCriticPolicy

from sb3_ext.multiagent.central import CENTRAL_ROW
from sb3_ext.nn.features import flat_features
from sb3_ext.nn.kernels import losses
from sb3_ext.nn.kernels.distributions import Bernoulli, Categorical, Distribution, Gaussian
from sb3_ext.nn.kernels.gsde import Gsde, GsdeSettings
from sb3_ext.nn.kernels.threads import Jobs, jobs_for
from sb3_ext.nn.layers import layout_of
from sb3_ext.nn.losses import ADVANTAGE_EPSILON
from sb3_ext.nn.parameters import FlatParameters
from sb3_ext.spaces.batches import count_rows
from sb3_ext.spaces.extra_inputs import split_extra
from sb3_ext.spaces.masks import STORED_MASKS, masked_logits
from sb3_ext.training.on_policy.backend import (
    Decision,
    LearnerState,
    Loss,
    LossTerms,
    Observations,
    flat_column,
    joint_steps_of,
    passes,
    shuffled_batches,
)
from sb3_ext.training.on_policy.tuned_critics import CentralCritic, Critic, CriticInputs, GroupCritic


class _Rollout(NamedTuple):
    """A buffer's columns in float32, with a row for each transition."""

    inputs: CriticInputs
    masks: np.ndarray | None
    actions: np.ndarray
    values: np.ndarray
    log_probs: np.ndarray
    advantages: np.ndarray
    returns: np.ndarray


def actor_and_critic(policy: ActorCriticPolicy) -> tuple[list[th.nn.Module], list[th.nn.Module]]:
    """The modules of the two networks, in the order in which they run."""
    hidden = policy.mlp_extractor
    return [*hidden.policy_net, policy.action_net], [*hidden.value_net, policy.value_net]


def _gsde_settings(policy: ActorCriticPolicy) -> GsdeSettings | None:
    distribution = policy.action_dist
    if not isinstance(distribution, StateDependentNoiseDistribution):
        return None
    bijector = distribution.bijector
    squash_epsilon = 0.0 if bijector is None else float(bijector.epsilon)
    return GsdeSettings(bool(distribution.use_expln), float(distribution.epsilon), bijector is not None, squash_epsilon)


def _exploration_matrices(distribution: StateDependentNoiseDistribution, n_rows: int) -> np.ndarray:
    """The gSDE matrices that SB3 would use for ``n_rows``. They stay in the policy, where callers and checkpoints see them."""
    matrices = distribution.exploration_matrices
    if n_rows > 1 and n_rows == matrices.shape[0]:
        return matrices.numpy(force=True)
    return distribution.exploration_mat.numpy(force=True)[None]


def _masks_in(obs: Observations, n_rows: int) -> np.ndarray | None:
    masks = split_extra(obs, STORED_MASKS)[1]
    return None if masks is None else masks.reshape(n_rows, -1) != 0


def _masked_rows(outputs: np.ndarray, masks: np.ndarray | None, rows: np.ndarray) -> np.ndarray:
    """The actor's ``outputs`` for some ``rows``, under their masks. The distributions give a masked logit no gradient."""
    return outputs if masks is None else masked_logits(outputs, masks[rows])


def _float32(array: np.ndarray, *shape: int) -> np.ndarray:
    return np.ascontiguousarray(array, np.float32).reshape(shape)


class TunedBackend:
    """See ``Backend``. ``tuned_support.why_not_tuned`` says which policies it can run."""

    _needs_whole_layers = False
    """Whether the critic must run as one MLP, because K-FAC reads each layer's inputs from ``critic``."""

    def __init__(self, policy: ActorCriticPolicy, learner_state: LearnerState) -> None:
        self._policy = policy
        self._learner_state = learner_state
        self._parameters = FlatParameters(policy.optimizer)
        networks = actor_and_critic(policy)
        self._layouts = [layout_of(modules) for modules in networks]
        self.actor, self.critic = (self._parameters.mlp(modules) for modules in networks)
        self.n_weights = self.actor.n_weights + self.critic.n_weights
        self._critic = self._make_critic(networks[1])
        self._observation_space = policy.observation_space
        self._action_shape = policy.action_space.shape or ()
        self._n_actions = math.prod(self._action_shape)
        self._gsde = _gsde_settings(policy)
        self._distribution = self._make_distribution(policy.action_space)

    def _make_critic(self, modules: list[th.nn.Module]) -> Critic:
        table = self._learner_state.central
        if table is None:
            return Critic(self.critic)
        if self._learner_state.n_sharing == 1 or self._needs_whole_layers:
            return CentralCritic(self.critic, table)
        return GroupCritic(modules, self._parameters, table)

    def _make_distribution(self, space: spaces.Space) -> Distribution:
        if self._gsde is not None:
            log_std = self._policy.log_std
            weights, gradient = self._parameters.views(log_std)
            return Gsde(self.actor, weights.reshape(log_std.shape), gradient.reshape(log_std.shape), self._gsde)
        if isinstance(space, spaces.Box):
            return Gaussian(*self._parameters.views(self._policy.log_std))
        if isinstance(space, spaces.MultiBinary):
            return Bernoulli(self._n_actions)
        if isinstance(space, spaces.MultiDiscrete):
            return Categorical(space.nvec.tolist())
        return Categorical([spaces.flatdim(space)])

    def is_current(self, policy: ActorCriticPolicy) -> bool:
        return (
            policy is self._policy
            and self._parameters.is_bound_to(policy.optimizer)
            and self._gsde == _gsde_settings(policy)
            and self._layouts == [layout_of(modules) for modules in actor_and_critic(policy)]
        )

    def _inputs(self, obs: Observations, n_rows: int) -> CriticInputs:
        """The critic's inputs for ``obs``. Their ``features`` are also the actor's input."""
        own, central_rows = split_extra(split_extra(obs, STORED_MASKS)[0], CENTRAL_ROW)
        return CriticInputs(flat_features(own, self._observation_space, n_rows), np.ravel(central_rows))

    def start_rollout(self, n_steps: int, n_envs: int) -> None:
        self._envs = np.arange(n_envs)
        if self._gsde is None:
            draw = np.random.standard_normal if isinstance(self._distribution, Gaussian) else np.random.random
            self._noise = draw((n_steps, n_envs, self._n_actions))

    def reset_noise(self) -> None:
        """Draw the gSDE matrices that the policy's own method would, without its graph and its checks."""
        distribution = cast(StateDependentNoiseDistribution, self._policy.action_dist)
        std = distribution.get_std(self._policy.log_std.detach())
        distribution.exploration_mat = th.randn_like(std).mul_(std)
        distribution.exploration_matrices = std.new_empty((len(self._envs), *std.shape)).normal_().mul_(std)

    def act(self, obs: Observations, step: int, starts: np.ndarray, with_scores: bool) -> Decision:
        if with_scores:  # A callback that needs scores may also have changed the weights.
            self._parameters.reclaim_weights()
        rows = self._envs
        own = obs
        masks = None
        if isinstance(obs, dict):
            own, masks = split_extra(obs, STORED_MASKS)
            own, _ = split_extra(own, CENTRAL_ROW)
        outputs = self.actor.forward(flat_features(own, self._observation_space, len(rows)), rows)
        if masks is not None:
            outputs = masked_logits(outputs, masks)
        if self._gsde is None:
            noise = self._noise[step]
        else:
            noise = _exploration_matrices(cast(StateDependentNoiseDistribution, self._policy.action_dist), len(rows))
        samples = self._distribution.sample(outputs, noise)
        actions = samples if len(self._action_shape) == 1 else samples.reshape(len(rows), *self._action_shape)
        if not with_scores:
            return Decision(actions, None, None)
        log_probs, _ = self._distribution.score(outputs, samples.astype(np.float32), rows)
        return Decision(actions, th.from_numpy(self.predict_values(obs)[:, None]), th.from_numpy(log_probs))

    def predict_values(self, obs: Observations, columns: np.ndarray | None = None) -> np.ndarray:
        n_rows = count_rows(obs)
        return self._critic.forward(self._inputs(obs, n_rows), np.arange(n_rows)).reshape(-1)

    def store(
        self, buffer: RolloutBuffer, obs: Observations, decision: Decision, rewards: np.ndarray, starts: np.ndarray
    ) -> None:
        step = buffer.pos
        stored = buffer.observations
        if isinstance(stored, dict):
            for key, column in stored.items():
                column[step] = obs[key].reshape(column.shape[1:])
        else:
            stored[step] = obs if obs.ndim > 1 else obs[:, None]  # type: ignore[union-attr, index]
        actions = decision.actions
        buffer.actions[step] = actions if actions.ndim == 2 else actions.reshape(len(actions), -1)
        buffer.rewards[step] = rewards
        buffer.episode_starts[step] = starts
        if decision.values is not None and decision.log_probs is not None:
            buffer.values[step] = decision.values.numpy()[:, 0]
            buffer.log_probs[step] = decision.log_probs.numpy()
        buffer.pos = step + 1
        buffer.full = buffer.pos == buffer.buffer_size

    def finish_rollout(self, buffer: RolloutBuffer, last_obs: Observations, last_dones: np.ndarray) -> None:
        self._parameters.reclaim_weights()
        n_rows = buffer.values.size
        inputs = self._inputs(buffer.observations, n_rows)
        actions = _float32(buffer.actions, n_rows, self._n_actions)
        masks = _masks_in(buffer.observations, n_rows)
        for rows in passes(np.arange(n_rows)):
            jobs = jobs_for(len(rows) * self.n_weights)
            outputs = self.actor.forward(inputs.features, rows, jobs=jobs)
            values = self._critic.forward(inputs, rows, jobs)
            if jobs is not None:
                jobs.run()
            buffer.log_probs.flat[rows] = self._distribution.score(_masked_rows(outputs, masks, rows), actions, rows)[0]
            buffer.values.flat[rows] = values
        last_values = self.predict_values(last_obs)
        if not last_values.shape == last_dones.shape == (buffer.n_envs,):
            raise ValueError(f"Got {last_values.shape} values and {last_dones.shape} dones for {buffer.n_envs} envs.")
        losses.generalised_advantages(
            buffer.rewards,
            buffer.values,
            buffer.episode_starts,
            last_values,
            last_dones,
            float(buffer.gamma),
            float(buffer.gae_lambda),
            buffer.advantages,
        )
        buffer.returns = buffer.advantages + buffer.values

    def start_update(self, buffer: RolloutBuffer, rows: np.ndarray | None) -> None:
        n_rows = buffer.values.size
        stored = buffer.observations
        obs = (
            {k: flat_column(buffer, v) for k, v in stored.items()} if isinstance(stored, dict) else flat_column(buffer, stored)
        )
        columns = (buffer.values, buffer.log_probs, buffer.advantages, buffer.returns)
        self._rollout = _Rollout(
            self._inputs(obs, n_rows),
            _masks_in(obs, n_rows),
            _float32(flat_column(buffer, buffer.actions), n_rows, self._n_actions),
            *(_float32(flat_column(buffer, column), n_rows) for column in columns),
        )
        self._rows = np.arange(n_rows) if rows is None else rows
        self._n_joint_steps = joint_steps_of(buffer, self._learner_state)

    def minibatches(self, batch_size: int | None) -> Iterator[np.ndarray]:
        return shuffled_batches(self._rows, batch_size, self._n_joint_steps)

    def row_batches(self, batch_size: int | None) -> list[np.ndarray]:
        return list(self.minibatches(batch_size))

    def minibatch_of(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def gradient(self, minibatch: np.ndarray, loss: Loss) -> LossTerms:
        jobs = jobs_for(len(minibatch) * self.n_weights)
        if jobs is None:
            return self.backward(minibatch, loss, self.actor.forward(self._rollout.inputs.features, minibatch), None, None)
        outputs, values = self.forward(minibatch, jobs)
        jobs.run()
        terms = self.backward(minibatch, loss, outputs, values, jobs)
        jobs.run()
        return terms

    def forward(self, rows: np.ndarray, jobs: Jobs) -> tuple[np.ndarray, np.ndarray]:
        """The first half of ``gradient``: the outputs of the actor and of the critic, once the ``jobs`` have run."""
        outputs = self.actor.forward(self._rollout.inputs.features, rows, jobs=jobs)
        return outputs, self._critic.forward(self._rollout.inputs, rows, jobs)

    def backward(
        self, rows: np.ndarray, loss: Loss, outputs: np.ndarray, values: np.ndarray | None, jobs: Jobs | None
    ) -> LossTerms:
        """The second half of ``gradient``: the loss and the backward passes, complete once any ``jobs`` have run.

        :param values: With ``None``, the critic runs after the actor's backward pass, which suits one core's cache.
        """
        rollout = self._rollout
        gradient = self._parameters.gradient
        outputs = _masked_rows(outputs, rollout.masks, rows)
        log_probs, entropy = self._distribution.score(outputs, rollout.actions, rows)
        d_log_probs = np.empty(len(rows), np.float32)
        advantages = rollout.advantages
        if loss.advantage_moments is not None:
            advantages = np.empty_like(advantages)
            mean, deviation = loss.advantage_moments
            advantages[rows] = (rollout.advantages[rows] - mean) / (deviation + ADVANTAGE_EPSILON)
        if loss.clip_range is None:
            policy_loss = losses.policy_gradient_loss(log_probs, advantages, rows, loss.normalize_advantage, d_log_probs)
            approx_kl = clip_fraction = 0.0
        else:
            policy_loss, approx_kl, clip_fraction = losses.clipped_surrogate_loss(
                log_probs, rollout.log_probs, advantages, rows, loss.normalize_advantage, loss.clip_range, d_log_probs
            )
        d_outputs = self._distribution.backward(outputs, rollout.actions, rows, d_log_probs, -loss.ent_coef)
        self.actor.backward(d_outputs, gradient, jobs)
        if values is None:
            values = self._critic.forward(rollout.inputs, rows)
        value_loss, d_values = self._value_loss(values, rows, loss.vf_coef, loss.clip_range_vf, loss.huber)
        self._critic.backward(d_values, gradient, jobs)
        total = policy_loss - loss.ent_coef * entropy + loss.vf_coef * value_loss
        return LossTerms(total, policy_loss, value_loss, -entropy, approx_kl, clip_fraction)

    def _value_loss(
        self, values: np.ndarray, rows: np.ndarray, coefficient: float, clip_range: float | None, huber: bool
    ) -> tuple[float, np.ndarray]:
        """The value loss, and the gradient of ``coefficient * loss`` with respect to ``values``."""
        rollout = self._rollout
        d_values = np.empty(values.shape, np.float32)
        clip_range = math.inf if clip_range is None else clip_range
        value_loss = losses.value_loss(values, rollout.values, rollout.returns, rows, clip_range, huber, coefficient, d_values)
        return value_loss, d_values

    def _actor_outputs(self, rows: np.ndarray) -> np.ndarray:
        return _masked_rows(self.actor.forward(self._rollout.inputs.features, rows), self._rollout.masks, rows)

    def log_probs(self, rows: np.ndarray) -> np.ndarray:
        actions = self._rollout.actions
        return np.concatenate([self._distribution.score(self._actor_outputs(each), actions, each)[0] for each in passes(rows)])

    def clip_gradient(self, max_norm: float) -> float:
        return self._parameters.clip_gradient(max_norm)

    def apply_gradient(self, jobs: Jobs | None = None) -> None:
        self._parameters.apply_gradient(jobs)
