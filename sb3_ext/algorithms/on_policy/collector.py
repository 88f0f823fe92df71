"""The one on-policy rollout loop. A single policy is a team of one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import obs_as_tensor
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.algorithms.on_policy.guards import non_finite_error
from sb3_ext.algorithms.on_policy.learner import Learner
from sb3_ext.algorithms.on_policy.outcomes import Outcome, Outcomes
from sb3_ext.base.finite import is_finite
from sb3_ext.base.presence import ENDED_KEY
from sb3_ext.common.callback_tree import needs_scores


class Collector:
    """Steps an env with every agent's policy, and fills their buffers.

    :param join: Makes the env's actions from each agent's.
    """

    def __init__(
        self, learners: Sequence[Learner], join: Callable[[Sequence[np.ndarray]], np.ndarray], outcomes: Outcomes
    ) -> None:
        self.learners = learners
        self.outcomes = outcomes
        self._join = join

    def collect(self, model: OnPolicyAlgorithm, env: VecEnv, callback: BaseCallback, n_steps: int) -> bool:
        """Take ``n_steps`` in every env, calling ``callback`` as SB3 does. False if it asked to stop."""
        learners, normalizer = self.learners, model.get_vec_normalize_env()
        with_scores = needs_scores(callback)
        self._check_step(model._last_obs, [], model.num_timesteps)
        starts = self.outcomes.episode_starts(model._last_episode_starts)  # type: ignore[arg-type]
        for learner in learners:
            learner.start_rollout(n_steps)
        callback.update_locals({"self": model, "env": env, "callback": callback, "n_rollout_steps": n_steps})

        for step in range(n_steps):
            if model.use_sde and model.sde_sample_freq > 0 and step % model.sde_sample_freq == 0:
                model.policy.reset_noise(env.num_envs)
            obs, views, decisions, env_actions = model._last_obs, [], [], []
            for index, learner in enumerate(learners):
                views.append(view := learner.observe(obs, starts[index]))
                decisions.append(decision := learner.backend.act(view, step, with_scores))
                env_actions.append(learner.to_env(decision.actions))
            clipped_actions = self._join(env_actions)
            new_obs, rewards, dones, infos = env.step(clipped_actions)
            model.num_timesteps += env.num_envs
            outcomes = self.outcomes.read(env, normalizer, rewards, dones, infos)
            self._check_step(new_obs, outcomes, model.num_timesteps)

            step_locals = {"n_steps": step, "new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos}
            if with_scores:
                step_locals.update(self._scores(obs, decisions, outcomes, model.device), clipped_actions=clipped_actions)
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
            model._last_obs, model._last_episode_starts = new_obs, dones  # type: ignore[assignment]
            if not go_on:
                return False

        self._finish(model, callback, starts, with_scores)
        return True

    def _finish(self, model: OnPolicyAlgorithm, callback: BaseCallback, ended: list[np.ndarray], with_scores: bool) -> None:
        views = {each: each.observe(model._last_obs, own) for each, own in zip(self.learners, ended, strict=True)}
        for learner, own_ended in zip(self.learners, ended, strict=True):
            learner.finish_rollout(views[learner], own_ended)
        if with_scores:  # As in SB3, on_rollout_end sees the values of the last observation.
            values = np.stack([learner.backend.predict_values(view) for learner, view in views.items()], axis=1)
            n_steps = self.learners[0].buffer.pos
            callback.update_locals({"values": th.as_tensor(values, device=model.device), "n_steps": n_steps})

    def _check_step(self, obs: Any, outcomes: list[Outcome], timesteps: int) -> None:
        if not is_finite(obs):
            raise non_finite_error("an observation", [each.view.take(obs) for each in self.learners], self.learners, timesteps)
        for outcome in outcomes:
            if not is_finite(outcome.rewards):
                raise non_finite_error("a reward", [each.rewards for each in outcomes], self.learners, timesteps)

    def _scores(self, obs: Any, decisions: list[Any], outcomes: list[Outcome], device: th.device) -> dict[str, Any]:
        """The locals that only unknown callbacks pay for. With several agents, ``values`` has a column for each."""
        values, log_probs = decisions[0].values, decisions[0].log_probs
        if len(decisions) > 1:
            values, log_probs = th.cat([each.values for each in decisions], dim=1), sum(each.log_probs for each in decisions)
        return {
            "obs_tensor": obs_as_tensor(obs, device),
            "actions": self._join([each.actions for each in decisions]),
            "values": values,
            "log_probs": log_probs,
            "agent_rewards": {a.name: o.rewards for a, o in zip(self.learners, outcomes, strict=True) if a.name is not None},
        }

    @staticmethod
    def _bootstrap(
        model: OnPolicyAlgorithm, learner: Learner, outcome: Outcome, new_obs: Any, dones: np.ndarray, infos: list[Any]
    ) -> np.ndarray:
        """The discounted value of the agent's last observation wherever a time limit ended its episode, and 0 elsewhere."""
        bonus = np.zeros(len(dones), np.float32)
        for env in (outcome.ended if outcome.present is None else outcome.ended & outcome.present).nonzero()[0].tolist():
            info = infos[env]
            if not info.get(ENDED_KEY, {}).get(learner.name, info.get("TimeLimit.truncated", False)):
                continue
            if not dones[env]:  # The agent left alone, and its last observation is still in its place.
                last_obs = _map(new_obs, lambda batch, env=env: batch[env : env + 1])
            elif (terminal_obs := info.get("terminal_observation")) is not None:
                last_obs = _map(terminal_obs, lambda value: np.array(value)[None])
            else:
                continue
            if not is_finite(view := learner.observe_end(last_obs, env)):
                raise non_finite_error("a last observation", [view], [learner], model.num_timesteps)
            bonus[env] = model.gamma * learner.backend.predict_values(view)[0]
        return bonus

    def state_dict(self) -> dict[str, Any]:
        """What carries over from one rollout to the next."""
        return {"outcomes": self.outcomes.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``."""
        self.outcomes.load_state_dict(state["outcomes"])


def _map(obs: Any, function: Callable[..., np.ndarray]) -> Any:
    return {key: function(value) for key, value in obs.items()} if isinstance(obs, dict) else function(obs)
