"""The one on-policy rollout loop. A single policy is a team of one."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.core.errors import NonFiniteError
from sb3_ext.core.finite import is_finite
from sb3_ext.envs.vec.checked_steps import checked_step
from sb3_ext.envs.vec.infos import (
    LAST_OBSERVATION_KEY,
    Infos,
    Observations,
    VectorInfos,
    episode_ends,
    is_given,
    last_observations_at,
    reset_steps_of,
    values_at,
)
from sb3_ext.envs.vec.reset_steps import expect_reset_steps
from sb3_ext.multiagent.outcomes import cut_short
from sb3_ext.multiagent.router import AgentRouter, Outcome, Shared
from sb3_ext.spaces.batches import rows_of
from sb3_ext.training.callback_tree import needs_scores
from sb3_ext.training.on_policy.backend import Decision
from sb3_ext.training.on_policy.learner import Learner
from sb3_ext.training.on_policy.tuned_backend import TunedBackend
from sb3_ext.training.on_policy.turns import OpenMoves
from sb3_ext.training.on_policy.value_normalization import ReturnMoments

_MAX_UNBATCHED_BOOTSTRAPS = 32
"""When a vector env truncates more episodes than this in one step, torch computes their values in one batch."""


class Collector:
    """Steps an env with every learner's policy, and fills their buffers. It uses only SB3's public model attributes.

    :param learners: One for each of the router's groups.
    """

    def __init__(self, learners: Sequence[Learner], router: AgentRouter) -> None:
        self.learners = learners
        self.router = router

    def restart(self, env: VecEnv) -> None:
        """Begin new episodes, just after ``env.reset()``."""
        self.router.restart(env)
        for learner in self.learners:
            learner.open_moves = None

    def start(self, model: OnPolicyAlgorithm, env: VecEnv, obs: Observations, env_starts: np.ndarray, n_steps: int) -> None:
        """Begin a rollout of ``n_steps`` in every env, from its newest observations."""
        self._obs = obs
        self._n_steps = n_steps
        self._has_reset_steps = expect_reset_steps(env)
        self._starts = self.router.start_rollout(env, env_starts, model.get_vec_normalize_env(), n_steps)
        self._check_step(obs, [], model.num_timesteps)
        for learner in self.learners:
            learner.may_be_absent |= self._has_reset_steps
            learner.start_rollout(n_steps)

    def take_steps(
        self,
        model: OnPolicyAlgorithm,
        env: VecEnv,
        callback: BaseCallback,
        end_step: Callable[[Observations, np.ndarray, Infos], None],
        n_ranks: int,
    ) -> bool:
        """Take the rollout's steps, calling ``callback`` as SB3 does. False if it asked to stop.

        :param end_step: Gets each step's observations, dones and infos, after the callback.
        :param n_ranks: The number of processes whose steps ``num_timesteps`` counts.
        """
        callback.update_locals({"self": model, "env": env, "callback": callback, "n_rollout_steps": self._n_steps})
        with_scores = needs_scores(callback)
        self._with_scores = with_scores
        router = self.router
        starts = self._starts
        step_env = checked_step(env)
        n_envs_in_job = env.num_envs * n_ranks
        for step in range(self._n_steps):
            if model.use_sde and _is_noise_due(step, model.n_steps, model.sde_sample_freq):
                self._reset_noise(model, env.num_envs)
            shared = router.share(self._obs)
            waiting = router.waiting()
            observations = []
            decisions = []
            actions = []
            for index, learner in enumerate(self.learners):
                observation = learner.observe(shared, starts[index])
                decision = learner.backend.act(observation, step, starts[index], with_scores)
                observations.append(observation)
                decisions.append(decision)
                actions.append(learner.to_env(decision.actions))
            clipped_actions = router.env_actions(actions, shared)
            new_obs, rewards, dones, infos = step_env(clipped_actions)
            model.num_timesteps += n_envs_in_job
            outcomes = router.read(env, rewards, dones, infos)
            self._check_step(new_obs, outcomes, model.num_timesteps)
            ends = dones
            if self._has_reset_steps:
                outcomes = _without_reset_steps(outcomes, infos)
                ends = episode_ends(dones, infos)

            step_locals = {"n_steps": step, "new_obs": new_obs, "rewards": rewards, "dones": ends, "infos": infos}
            if with_scores:
                step_locals.update(self._scores(decisions, model.device), clipped_actions=clipped_actions)
            callback.update_locals(step_locals)
            continue_training = callback.on_step()

            # The step is stored even when stopping: the env has moved, and a later learn() continues from here.
            self._obs = new_obs
            end_step(new_obs, dones, infos)
            for index, learner in enumerate(self.learners):
                own_rewards, ended, acted = outcomes[index]
                if waiting is not None:
                    learner.note_waiting(waiting[index])
                if True in ended.tolist():
                    learning = acted if waiting is None else acted | waiting[index]
                    own_ends = ended if learning is None else ended & learning
                    own_rewards = own_rewards + self._bootstrap(model, learner, own_ends, dones, infos)
                learner.record(observations[index], decisions[index], own_rewards, starts[index], acted)
                starts[index] = ended
            if not continue_training:
                return False
        return True

    def finish(self, callback: BaseCallback, device: th.device) -> None:
        """Compute the advantages and returns of the full buffers."""
        shared = self.router.share(self._obs)
        last_obs = {each: each.observe(shared, ended) for each, ended in zip(self.learners, self._starts, strict=True)}
        waiting = self.router.waiting()
        for index, learner in enumerate(self.learners):
            learner.finish_rollout(last_obs[learner], self._starts[index], None if waiting is None else waiting[index])
        if self._with_scores:  # As in SB3, on_rollout_end sees the values of the last observation.
            per_learner = [learner.backend.predict_values(obs) for learner, obs in last_obs.items()]
            values = np.stack(self.router.per_agent(per_learner), axis=1)
            callback.update_locals({"values": th.as_tensor(values, device=device), "n_steps": self.learners[0].buffer.pos})

    def _reset_noise(self, model: OnPolicyAlgorithm, n_envs: int) -> None:
        tuned = [learner.backend for learner in self.learners if isinstance(learner.backend, TunedBackend)]
        if len(tuned) < len(self.learners):
            model.policy.reset_noise(n_envs)
            return
        for backend in tuned:
            backend.reset_noise()

    def _check_step(self, obs: Observations, outcomes: list[Outcome], timesteps: int) -> None:
        if not is_finite(obs):
            shared = self.router.share(obs)
            affected = [learner for learner in self.learners if not is_finite(learner.group.observe(shared))]
            raise _non_finite_error("an observation", affected, timesteps)
        checked = None
        for outcome in outcomes:
            if outcome.rewards is checked:  # Agents may share one array.
                continue
            checked = outcome.rewards
            if not is_finite(checked):
                affected = [each for each, own in zip(self.learners, outcomes, strict=True) if not is_finite(own.rewards)]
                raise _non_finite_error("a reward", affected, timesteps)

    def _scores(self, decisions: list[Decision], device: th.device) -> dict[str, object]:
        """The callback locals that are computed only for users' callbacks. In a team, ``values`` has a column per agent."""
        actions, values, log_probs = zip(*decisions, strict=True)
        agent_values = self.router.per_agent(values)
        agent_log_probs = self.router.per_agent(log_probs)
        is_team = len(agent_values) > 1
        return {
            "obs_tensor": obs_as_tensor(self._obs, device),
            "actions": self.router.join(actions),
            "values": th.cat([*agent_values], dim=1) if is_team else agent_values[0],
            "log_probs": sum(agent_log_probs) if is_team else agent_log_probs[0],
            "agent_rewards": self.router.agent_rewards(),
        }

    def _bootstrap(
        self, model: OnPolicyAlgorithm, learner: Learner, ended: np.ndarray, dones: np.ndarray, infos: Infos
    ) -> np.ndarray:
        """The discounted value of the agent's last observation wherever a time limit ended its episode, and 0 elsewhere."""
        bootstraps = np.zeros(len(ended), np.float32)
        gamma = model.gamma if learner.own_gamma is None else learner.own_gamma
        shared_ends: dict[bytes, Shared] = {}  # A group's agents mostly end together.
        for member, agent in enumerate(learner.group.agents):
            first_column = member * len(dones)
            cut = cut_short(agent, ended[first_column : first_column + len(dones)].nonzero()[0], infos)
            if not len(cut):
                continue
            for envs in self._last_batches(learner, cut, dones, infos):
                if envs.tobytes() not in shared_ends:
                    # If the env goes on without the agent, the current observation holds the agent's last one.
                    last_obs = last_observations_at(infos, envs) if dones[envs[0]] else rows_of(self._obs, envs)
                    shared_ends = {envs.tobytes(): self.router.share_last(last_obs, envs)}
                columns = first_column + envs
                observation = learner.observe_end(shared_ends[envs.tobytes()], member, columns)
                if not is_finite(observation):
                    raise _non_finite_error("a last observation", [learner], model.num_timesteps)
                bootstraps[columns] = gamma * learner.backend.predict_values(observation, columns)
        return bootstraps

    def _last_batches(self, learner: Learner, envs: np.ndarray, dones: np.ndarray, infos: Infos) -> list[np.ndarray]:
        """Batch the ``envs`` whose last observations are known. No batch mixes running envs with finished ones."""
        is_vector = type(infos) is VectorInfos
        going_on = envs[~dones[envs]]
        finished = envs[dones[envs]]
        if not is_vector:
            finished = finished[is_given(values_at(infos, LAST_OBSERVATION_KEY, finished))]
        # On kernels a row's value does not depend on its batch. In torch it does, and SB3 takes one at a time.
        is_batched = isinstance(learner.backend, TunedBackend) or (is_vector and len(envs) > _MAX_UNBATCHED_BOOTSTRAPS)
        return _batches(going_on, is_batched) + _batches(finished, is_batched)

    def state_dict(self) -> dict[str, Any]:
        """What carries over from one rollout to the next, under the keys of released files."""
        state: dict[str, Any] = {
            "outcomes": self.router.state_dict(),
            "sessions": [each.state.state_dict() for each in self.learners],
        }
        for learner, own_state in zip(self.learners, state["sessions"], strict=True):
            if learner.open_moves is not None:
                own_state["open_moves"] = learner.open_moves._asdict()
            if learner.return_moments.count:
                own_state["return_moments"] = asdict(learner.return_moments)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``."""
        self.router.load_state_dict(state["outcomes"])
        for learner, own_state in zip(self.learners, state.get("sessions", ()), strict=False):
            learner.state.load_state_dict(own_state)
            learner.open_moves = OpenMoves(**own_state["open_moves"]) if "open_moves" in own_state else None
            learner.return_moments = ReturnMoments(**own_state.get("return_moments", {}))


def _without_reset_steps(outcomes: list[Outcome], infos: Infos) -> list[Outcome]:
    """Mark the steps that only reset an env as steps in which no agent acted."""
    reset_steps = reset_steps_of(infos)
    if reset_steps is None:
        return outcomes
    kept = []
    for outcome in outcomes:
        is_real = np.tile(~reset_steps, len(outcome.ended) // len(reset_steps))
        kept.append(outcome._replace(acted=is_real if outcome.acted is None else is_real & outcome.acted))
    return kept


def _batches(envs: np.ndarray, as_one: bool) -> list[np.ndarray]:
    return [envs] if as_one and len(envs) else list(envs[:, None])


def _is_noise_due(step: int, n_steps: int, frequency: int) -> bool:
    """Whether gSDE resamples its noise at ``step``. With ``n_rollouts``, a new rollout begins every ``n_steps``."""
    return step % n_steps % frequency == 0 if frequency > 0 else step > 0 and step % n_steps == 0


def _non_finite_error(what: str, affected: Sequence[Learner], timesteps: int) -> NonFiniteError:
    return NonFiniteError(
        f"At step {timesteps} the env returned {what} that is not finite (NaN or infinity), for "
        f"{' and '.join(map(str, affected)) or 'none of the agents'}. It has not reached the weights. Look for an unstable "
        "simulation or a division by zero in the env."
    )
