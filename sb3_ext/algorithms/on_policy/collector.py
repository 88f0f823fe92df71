"""The one on-policy rollout loop. A single policy is a team of one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.algorithms.on_policy.guards import non_finite_error
from sb3_ext.algorithms.on_policy.learner import Learner
from sb3_ext.algorithms.on_policy.seating import Outcome, Seating
from sb3_ext.base.batches import map_entries, rows_of
from sb3_ext.base.finite import is_finite
from sb3_ext.base.presence import ENDED_KEY
from sb3_ext.common.callback_tree import needs_scores
from sb3_ext.envs.checked_steps import checked_step


class Collector:
    """Steps an env with every learner's policy, and fills their buffers."""

    def __init__(self, learners: Sequence[Learner], seating: Seating) -> None:
        self.learners = learners
        self.seating = seating

    def collect(self, model: Any, env: VecEnv, callback: BaseCallback, n_steps: int) -> bool:
        """Take ``n_steps`` in every env, calling ``callback`` as SB3 does. False if it asked to stop."""
        starts = self.seating.start_rollout(env, model._last_episode_starts, model.get_vec_normalize_env())
        self._check_step(model._last_obs, [], model.num_timesteps)
        for learner in self.learners:
            learner.start_rollout(n_steps)
        callback.update_locals({"self": model, "env": env, "callback": callback, "n_rollout_steps": n_steps})
        with_scores = needs_scores(callback)
        model._start_steps()
        if not model._finish_steps(self._take_steps(model, env, callback, n_steps, starts, with_scores)):
            return False
        self._finish(model, callback, starts, with_scores)
        return True

    def _take_steps(
        self, model: Any, env: VecEnv, callback: BaseCallback, n_steps: int, starts: list[np.ndarray], with_scores: bool
    ) -> bool:
        learners, seating = self.learners, self.seating
        n_envs_in_job = env.num_envs * (1 if model._ranks is None else model._ranks.size)
        step_env = checked_step(env)
        for step in range(n_steps):
            if model.use_sde and _is_noise_due(step, model.n_steps, model.sde_sample_freq):
                model.policy.reset_noise(env.num_envs)
            obs, views, decisions, env_actions = model._last_obs, [], [], []
            moment = seating.moment(obs)
            for index, learner in enumerate(learners):
                views.append(view := learner.observe(moment, starts[index]))
                decisions.append(decision := learner.backend.act(view, step, starts[index], with_scores))
                env_actions.append(learner.to_env(decision.actions))
            clipped_actions = seating.env_actions(env_actions, moment)
            new_obs, rewards, dones, infos = step_env(clipped_actions)
            model.num_timesteps += n_envs_in_job
            outcomes = seating.read(env, rewards, dones, infos)
            self._check_step(new_obs, outcomes, model.num_timesteps)

            step_locals = {"n_steps": step, "new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos}
            if with_scores:
                step_locals.update(self._scores(obs, decisions, model.device), clipped_actions=clipped_actions)
            callback.update_locals(step_locals)
            go_on = callback.on_step()

            # Also when stopping: the env has moved, and a later learn() continues from here.
            model._update_info_buffer(infos, dones)
            for index, learner in enumerate(learners):
                own_rewards, ended, present = outcome = outcomes[index]
                if True in ended.tolist():
                    own_rewards = own_rewards + self._bootstrap(model, learner, outcome, new_obs, dones, infos)
                learner.record(views[index], decisions[index], own_rewards, starts[index], present)
                starts[index] = ended
            model._last_obs, model._last_episode_starts = new_obs, dones
            if not go_on:
                return False
        return True

    def _finish(self, model: OnPolicyAlgorithm, callback: BaseCallback, ended: list[np.ndarray], with_scores: bool) -> None:
        self.seating.finish_rollout([each.buffer for each in self.learners])
        moment = self.seating.moment(model._last_obs)
        views = {each: each.observe(moment, own) for each, own in zip(self.learners, ended, strict=True)}
        for learner, own_ended in zip(self.learners, ended, strict=True):
            learner.finish_rollout(views[learner], own_ended)
        if with_scores:  # As in SB3, on_rollout_end sees the values of the last observation.
            values = np.stack(
                self.seating.per_agent([each.backend.predict_values(view) for each, view in views.items()]), axis=1
            )
            n_steps = self.learners[0].buffer.pos
            callback.update_locals({"values": th.as_tensor(values, device=model.device), "n_steps": n_steps})

    def _check_step(self, obs: Any, outcomes: list[Outcome], timesteps: int) -> None:
        if not is_finite(obs):
            moment = self.seating.moment(obs)
            raise non_finite_error("an observation", [each.take(moment) for each in self.learners], self.learners, timesteps)
        for outcome in outcomes:
            if not is_finite(outcome.rewards):
                raise non_finite_error("a reward", [each.rewards for each in outcomes], self.learners, timesteps)

    def _scores(self, obs: Any, decisions: list[Any], device: th.device) -> dict[str, Any]:
        """The locals that only unknown callbacks pay for. With several agents, ``values`` has a column for each."""
        actions, *scores = zip(*decisions, strict=True)
        values, log_probs = map(self.seating.per_agent, scores)
        return {
            "obs_tensor": obs_as_tensor(obs, device),
            "actions": self.seating.join(actions),
            "values": th.cat([*values], dim=1) if len(values) > 1 else values[0],
            "log_probs": sum(log_probs) if len(values) > 1 else log_probs[0],
            "agent_rewards": self.seating.agent_rewards(),
        }

    def _bootstrap(
        self, model: OnPolicyAlgorithm, learner: Learner, outcome: Outcome, new_obs: Any, dones: np.ndarray, infos: list[Any]
    ) -> np.ndarray:
        """The discounted value of the agent's last observation wherever a time limit ended its episode, and 0 elsewhere."""
        bonus = np.zeros(len(outcome.ended), np.float32)
        for column in (outcome.ended if outcome.present is None else outcome.ended & outcome.present).nonzero()[0].tolist():
            member, env = divmod(column, len(dones))
            info = infos[env]
            if not info.get(ENDED_KEY, {}).get(learner.agents[member], info.get("TimeLimit.truncated", False)):
                continue
            if not dones[env]:  # The agent left alone, and its last observation is still in its place.
                last_obs = rows_of(new_obs, slice(env, env + 1))
            elif (terminal_obs := info.get("terminal_observation")) is not None:
                last_obs = map_entries(lambda value: np.array(value)[None], terminal_obs)
            else:
                continue
            if not is_finite(view := learner.observe_end(self.seating.last_moment(last_obs, env), member, column)):
                raise non_finite_error("a last observation", [view], [learner], model.num_timesteps)
            bonus[column] = model.gamma * learner.backend.predict_values(view, column)[0]
        return bonus

    def state_dict(self) -> dict[str, Any]:
        """What carries over from one rollout to the next."""
        return {"outcomes": self.seating.state_dict(), "sessions": [each.state.state_dict() for each in self.learners]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``."""
        self.seating.load_state_dict(state["outcomes"])
        for learner, session in zip(self.learners, state.get("sessions", ()), strict=False):
            learner.state.load_state_dict(session)


def _is_noise_due(step: int, n_steps: int, frequency: int) -> bool:
    """Whether gSDE draws anew. With ``n_rollouts``, a new rollout begins every ``n_steps``."""
    return step % n_steps % frequency == 0 if frequency > 0 else step > 0 and step % n_steps == 0
