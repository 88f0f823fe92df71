"""A ``RawPolicy``'s deterministic step as one torch module, from tensors to tensors."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.policies import BaseModel, BasePolicy
from torch import nn

from sb3_ext.core.errors import InputError
from sb3_ext.deployment import observations
from sb3_ext.deployment.observations import Tensors
from sb3_ext.evaluation.raw_policy import RawPolicy
from sb3_ext.multiagent.outside_agents import Partner
from sb3_ext.multiagent.split_policy import SplitPolicy
from sb3_ext.multiagent.views import View
from sb3_ext.nn.masking import masked
from sb3_ext.nn.policies.recurrent import RecurrentPolicy
from sb3_ext.nn.policies.sequences import advance
from sb3_ext.nn.state_slots import StateSlots
from sb3_ext.spaces.batches import entries_of, from_entries
from sb3_ext.spaces.masks import MASK_KEY, choice_counts


class PolicyGraph(nn.Module):
    """One deterministic step, from the env's raw observation and the state to the env's action and the next state.

    A policy that needs more than SB3's ``_predict`` defines ``exported_step(obs, slots)``, or ``for_export()``, which returns
    a module that defines it. ``exported_step`` maps the policy's observation to the policy's action. If the policy sets
    ``reads_raw_observations``, it maps the env's observation to the env's action instead.

    :param raw: The raw policy of a single-agent model, or of one agent of a team.
    """

    def __init__(self, raw: RawPolicy) -> None:
        super().__init__()
        self._raw = raw
        self._steps = raw.preprocessing()
        self._view: View | None = None
        policy = raw.model.policy
        obeys_masks = bool(vars(raw.model).get("action_masks")) or isinstance(policy, MaskableActorCriticPolicy)
        if isinstance(policy, SplitPolicy):
            assert raw.agent is not None
            policy, self._view = _policy_of_agent(policy, raw.agent)
        self.policy: Any = policy.for_export() if hasattr(policy, "for_export") else policy  # type: ignore[operator]
        self.n_mask_flags = sum(choice_counts(raw.action_space)) if obeys_masks else 0
        """The size of the action mask, or 0 if the policy takes none."""

    def forward(self, inputs: dict[str | None, th.Tensor], state: th.Tensor | None) -> tuple[th.Tensor, th.Tensor | None]:
        """The env's action and the next state.

        :param inputs: The raw observation under ``None``, or its entries under their keys, and any ``action_mask``.
        """
        slots = StateSlots(state, next(iter(inputs.values())))
        entries: dict[Any, th.Tensor] = {key: inputs[key] for key in entries_of(self._raw.array_space)}
        masks = inputs[MASK_KEY].float().reshape(slots.n_rows, -1) > 0 if self.n_mask_flags else None
        return self.step(from_entries(entries), slots, masks), slots.next_state()

    def step(self, raw_obs: Tensors, slots: StateSlots, masks: th.Tensor | None = None) -> th.Tensor:
        """The env's action, for use inside a larger graph that owns ``slots``."""
        space = self._raw.action_space
        if getattr(self.policy, "reads_raw_observations", False):
            actions = self.policy.exported_step(raw_obs, slots)
        else:
            obs = self._policy_obs(raw_obs, slots)
            with masked(self.policy, masks):
                actions = _in_env_space(_deterministic_action(self.policy, obs, slots), self.policy, space, slots)
        return actions.to(th.from_numpy(np.empty(0, space.dtype)).dtype)

    def _policy_obs(self, raw_obs: Tensors, slots: StateSlots) -> Tensors:
        view = self._view
        if view is None:
            obs = observations.preprocessed(raw_obs, self._steps, slots)
            return observations.adapted(obs, self._raw.model.observation_space)
        joint = observations.in_joint_observation(raw_obs, self._raw.part, self._raw.joint_space)
        if view.scaling is None:
            own = view.part.take(observations.preprocessed(joint, self._steps, slots))
        else:
            others = {name: step for name, step in self._steps.items() if not name.startswith("normalize")}
            own = observations.scaled(view.part.take(observations.preprocessed(joint, others, slots)), view.scaling)
        return observations.with_identity_and_time(observations.adapted(own, view.part.space), view, slots)


def _policy_of_agent(team: SplitPolicy, name: str) -> tuple[BasePolicy, View]:
    partner = team.partners.get(name)
    if partner is None:
        return team.agents[name], team.views[name]
    if not (isinstance(partner, Partner) and isinstance(partner.actor, BasePolicy)):
        raise InputError(f"Agent {name!r} is played by a function or a pool, which is no network. Export another agent.")
    return partner.actor, partner.view


def _step_rnn(network: nn.RNNBase, features: th.Tensor, slots: StateSlots) -> th.Tensor:
    """The outputs of a GRU or an LSTM after one more step."""
    n_arrays = 2 if isinstance(network, nn.LSTM) else 1
    memory = slots.read(n_arrays, network.num_layers, network.hidden_size).permute(1, 2, 0, 3)
    outputs, memory = advance(network, features[None], memory.contiguous())
    slots.write(memory.permute(2, 0, 1, 3))
    return outputs[0]


def _deterministic_action(policy: BasePolicy, obs: Tensors, slots: StateSlots) -> th.Tensor:
    """The deterministic action, in the policy's own units."""
    if hasattr(policy, "exported_step"):
        return policy.exported_step(obs, slots)  # type: ignore[operator]
    if isinstance(policy, RecurrentPolicy):
        features = BaseModel.extract_features(policy, obs, policy.features_extractor)
        return policy.distribution_after(_step_rnn(policy.memory, features, slots)).mode()
    if isinstance(policy, RecurrentActorCriticPolicy):
        features = BaseModel.extract_features(policy, obs, policy.pi_features_extractor)
        latent = policy.mlp_extractor.forward_actor(_step_rnn(policy.lstm_actor, features, slots))
        return policy._get_action_dist_from_latent(latent).mode()
    return policy._predict(obs, deterministic=True)


def _in_env_space(actions: th.Tensor, policy: BasePolicy, env_space: spaces.Space, slots: StateSlots) -> th.Tensor:
    own_space = policy.action_space
    actions = actions.reshape(slots.n_rows, *(own_space.shape or ()))
    if isinstance(env_space, (spaces.Discrete, spaces.MultiDiscrete)):
        return actions + th.as_tensor(env_space.start)
    if not isinstance(own_space, spaces.Box):
        return actions
    low, high = (th.as_tensor(bound, dtype=th.float32) for bound in (own_space.low, own_space.high))
    actions = low + 0.5 * (actions + 1) * (high - low) if policy.squash_output else actions.clamp(low, high)
    return actions if np.dtype(env_space.dtype).kind == "f" else actions.round()
