"""Collecting off-policy steps: acting, guarding against what is not finite, and storing transitions."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv

from sb3_ext.core.errors import NonFiniteError
from sb3_ext.core.finite import is_finite
from sb3_ext.core.log_keys import record_return_spread
from sb3_ext.envs.vec.checked_steps import Step, checked_results
from sb3_ext.envs.vec.infos import (
    LAST_OBSERVATION_KEY,
    Infos,
    Observations,
    VectorInfos,
    episode_ends,
    last_observations_at,
    timeouts_at,
)
from sb3_ext.envs.vec.reset_steps import expect_reset_steps
from sb3_ext.nn.actors import GaussianActor
from sb3_ext.nn.features import flat_features
from sb3_ext.spaces.batches import entries_of, map_entries
from sb3_ext.spaces.policy_spaces import has_start
from sb3_ext.training.off_policy.buffered import Buffered
from sb3_ext.training.off_policy.exploration import random_actions
from sb3_ext.training.off_policy.networked import Networked, Networks
from sb3_ext.training.off_policy.replay import (
    add_plain_step,
    takes_plain_steps,
    try_to_add_usual_step,
)
from sb3_ext.training.off_policy.vector_steps import Backlog, Transitions, add_transitions, check_takes_reset_steps, infos_for


class _AdaptingBuffer:
    """Wraps a replay buffer's ``add``, and converts each step to the policy's spaces."""

    def __init__(self, buffer: ReplayBuffer, model: Buffered) -> None:
        self._buffer = buffer
        self._model = model

    def add(
        self,
        obs: Observations,
        next_obs: Observations,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: Infos,
    ) -> None:
        model = self._model
        own_action = model._policy_actions(action) if has_start(model.action_space) else action  # A Box's is scaled already.
        self._buffer.add(model._policy_obs(obs), model._policy_obs(next_obs), own_action, reward, done, infos)


class Collecting(Networked[Networks]):
    """SB3's collecting loop, with short cuts where no code of the user's can notice them."""

    random_steps = 0
    _plain_buffer: ReplayBuffer | None = None
    """The replay buffer, if it ``is_plain`` and no step needs converting. Cached for one ``learn``, as the check is slow."""
    _is_env_trusted = False
    _backlog: Backlog | None = None
    """Set if the env spends a step on each reset."""
    _batched_noise: Callable[[], np.ndarray] | None = None
    """A vectorised replacement for ``action_noise``, until ``learn`` ends."""
    _stepping_from: int | None = None
    """``num_timesteps`` before the latest env step, or at a non-finite result. If it is still current, the env failed."""

    def _prepare_to_collect(self, has_reset_env: bool) -> None:
        if self.env is None or self.replay_buffer is None or not expect_reset_steps(self.env):
            self._backlog = None
            return
        check_takes_reset_steps(self.replay_buffer)
        if has_reset_env or self._backlog is None:
            self._backlog = Backlog()

    def _stepper(self, env: VecEnv) -> Callable[[np.ndarray], Step] | None:
        """A replacement for ``env.step`` in the coming rollout, or ``None``."""
        return None

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        """Collect the same transitions as SB3's loop. The locals keep SB3's names, since callbacks read them."""
        assert train_freq.frequency > 0, "train_freq must be at least 1."
        assert env.num_envs == 1 or train_freq.unit is TrainFrequencyUnit.STEP, "Training by episodes takes only one env."
        # Setting every module's mode takes as long as an update on kernels, which ignore the mode.
        if self._checked_for != "learn" or self._acting_network is None:
            self.policy.set_training_mode(False)
        num_collected_steps = 0
        num_collected_episodes = 0
        continue_training = True
        callback.on_rollout_start()
        self._is_collecting = True
        try:
            # SB3 draws before on_rollout_start. A run resumes from that call, so it would miss an earlier draw.
            if self.use_sde:
                self._redraw_noise(env.num_envs)
            stepper = self._stepper(env)
            while should_collect_more_steps(train_freq, num_collected_steps, num_collected_episodes):
                if self.use_sde and self.sde_sample_freq > 0 and num_collected_steps % self.sde_sample_freq == 0:
                    self._redraw_noise(env.num_envs)
                actions, buffer_actions = self._sample_action(learning_starts, action_noise, env.num_envs)
                new_obs, rewards, dones, infos = env.step(actions) if stepper is None else stepper(actions)
                if self._backlog is not None:
                    dones = episode_ends(dones, infos)
                self.num_timesteps += env.num_envs
                num_collected_steps += 1
                # Trusted callbacks read only these four, and listing every name takes as long as acting.
                step = {"new_obs": new_obs, "rewards": rewards, "dones": dones, "infos": infos}
                callback.update_locals(step if self._is_undisturbed else locals())
                if not callback.on_step():
                    return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, continue_training=False)
                self._update_info_buffer(infos, dones)
                self._store_transition(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)  # type: ignore[arg-type]
                self._update_current_progress_remaining(self.num_timesteps, self._total_timesteps)
                self._on_step()
                if type(infos) is VectorInfos:
                    num_collected_episodes += self._end_episodes(dones, infos, action_noise, log_interval)
                    continue
                for index in np.asarray(dones).nonzero()[0].tolist():
                    num_collected_episodes += 1
                    self._end_episode(index, action_noise, log_interval)
        finally:
            self._is_collecting = False
            if self._checked_for == "rollout":
                self._checked_for = None
        callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, continue_training)

    def _redraw_noise(self, n_envs: int) -> None:
        actor = self._kernel_actor()
        if isinstance(actor, GaussianActor):
            actor.redraw_noise(n_envs)
        else:
            self._part("actor").reset_noise(n_envs)

    def dump_logs(self) -> None:
        record_return_spread(self.logger, self.ep_info_buffer)
        super().dump_logs()

    def _end_episode(self, env: int, action_noise: ActionNoise | None, log_interval: int | None) -> None:
        self._episode_num += 1
        if action_noise is not None:
            action_noise.reset(**({"indices": [env]} if self.n_envs > 1 else {}))
        if log_interval is not None and self._episode_num % log_interval == 0:
            self.dump_logs()

    def _end_episodes(
        self, dones: np.ndarray, infos: VectorInfos, action_noise: ActionNoise | None, log_interval: int | None
    ) -> int:
        """``_end_episode`` for all episodes that a vector env has ended, with at most one log dump. Return their number."""
        before = self._episode_num
        n_ended = int(dones.sum())
        self._episode_num += n_ended
        if action_noise is not None and self._batched_noise is None and len(infos.ended):
            action_noise.reset(**({"indices": infos.ended.tolist()} if self.n_envs > 1 else {}))
        if log_interval is not None and self._episode_num // log_interval > before // log_interval:
            self.dump_logs()
        return n_ended

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        actions, buffer_actions = self._choose_action(learning_starts, action_noise, n_envs)
        if actions is buffer_actions:
            actions = actions.copy()  # An env may edit its action.
        elif self._actions is not None:  # The env gets whole numbers, and the critics learn the value of those.
            actions = self._actions.to_env(actions)
            buffer_actions = self.policy.scale_action(actions)
        self._stepping_from = self.num_timesteps
        return actions, buffer_actions

    def _update_info_buffer(self, infos: Sequence[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        if dones is None or len(dones) == len(infos):  # On a mismatch, storing the step raises a clearer error.
            super()._update_info_buffer(infos, dones)

    def _choose_action(
        self, learning_starts: int, action_noise: ActionNoise | None, n_envs: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The actions for the env, and for the buffer."""
        random_steps = max(learning_starts, self.random_steps)
        is_random = self.num_timesteps < random_steps and not (self.use_sde and self.use_sde_at_warmup)
        noise = None if action_noise is None else self._batched_noise or action_noise
        if is_random:
            actions = random_actions(self.action_space, n_envs)
            if not isinstance(self.action_space, spaces.Box):
                return actions, actions
            actions = self.policy.scale_action(actions)
        else:
            actor = self._kernel_actor()
            if actor is None:
                return super()._sample_action(random_steps, cast(ActionNoise | None, noise), n_envs)
            actions = actor.act(self._last_features(n_envs)).reshape(n_envs, *self.action_space.shape or ())
        if noise is not None:
            actions = np.clip(actions + noise(), -1, 1)
        return self.policy.unscale_action(actions), actions

    def _last_features(self, n_envs: int) -> np.ndarray:
        return flat_features(self._policy_obs(self._last_obs), self.policy.observation_space, n_envs)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Observations,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: Infos,
    ) -> None:
        if not self._is_env_trusted and self.env is not None:
            new_obs, reward, dones, infos = checked_results(self.env, new_obs, reward, dones, infos)
        elif (
            replay_buffer is self._plain_buffer
            and type(infos) is list
            and try_to_add_usual_step(replay_buffer, self._last_obs, new_obs, buffer_action, reward, dones, infos)  # type: ignore[arg-type]
        ):
            self._last_original_obs = self._last_obs
            self._last_obs = new_obs
            return
        self._check_finite("an observation", new_obs)
        self._check_finite("a reward", reward)
        # With a normaliser, SB3's method fails on a last observation that is a single number.
        are_numbers = self._vec_normalize_env is not None and type(new_obs) is np.ndarray and new_obs.ndim == 1
        if type(infos) is VectorInfos or are_numbers:
            self._store_vector_step(replay_buffer, buffer_action, new_obs, reward, dones, infos)
            return
        if self._observations is not None or self._actions is not None:
            replay_buffer = _AdaptingBuffer(replay_buffer, self)  # type: ignore[assignment]
        for info in infos:
            last = info.get(LAST_OBSERVATION_KEY)
            if last is not None:
                self._check_finite("a last observation", map_entries(np.asarray, last))
        is_raw_array = self._vec_normalize_env is None and type(new_obs) is np.ndarray
        if is_raw_array and takes_plain_steps(replay_buffer):
            add_plain_step(replay_buffer, self._last_obs, new_obs, buffer_action, reward, dones, infos)  # type: ignore[arg-type]
            self._last_original_obs = self._last_obs
            self._last_obs = new_obs
        else:
            super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)

    def _store_vector_step(
        self,
        buffer: ReplayBuffer,
        actions: np.ndarray,
        new_obs: Observations,
        rewards: np.ndarray,
        dones: np.ndarray,
        infos: Infos | VectorInfos,
    ) -> None:
        """What SB3's ``_store_transition`` does, for all envs at once."""
        normalizer = self._vec_normalize_env
        if normalizer is None:
            self._last_original_obs = self._last_obs
        raw_obs = new_obs if normalizer is None else normalizer.get_original_obs()
        next_obs = map_entries(np.copy, raw_obs)
        ended = dones.nonzero()[0]
        timeouts = np.zeros(len(dones), bool)
        if len(ended):
            timeouts[ended] = timeouts_at(infos, ended)
            last_obs = last_observations_at(infos, ended)
            self._check_finite("a last observation", last_obs)
            raw_last_obs = entries_of(last_obs if normalizer is None else normalizer.unnormalize_obs(last_obs))
            for key, batch in entries_of(next_obs).items():
                batch[ended] = raw_last_obs[key]
        step = Transitions(
            self._policy_obs(self._last_original_obs),
            self._policy_obs(next_obs),
            self._policy_actions(actions) if has_start(self.action_space) else actions,
            rewards if normalizer is None else normalizer.get_original_reward(),
            dones,
            timeouts,
            infos_for(buffer, infos),
        )
        if self._backlog is None or not isinstance(infos, VectorInfos) or infos.reset_steps is None:
            add_transitions(buffer, step)
        else:
            self._backlog.add(buffer, step, ~infos.reset_steps)
        self._last_obs = new_obs
        if normalizer is not None:
            self._last_original_obs = raw_obs

    def _check_finite(self, what: str, batch: object) -> None:
        if not is_finite(batch):
            self._stepping_from = self.num_timesteps
            raise NonFiniteError(
                f"At step {self.num_timesteps} the env returned {what} that is not finite (NaN or infinity). It has not "
                "reached the replay buffer. Look for an unstable simulation or a division by zero in the env."
            )
