"""SB3's hindsight experience replay as arrays, at a cost that does not grow with the buffer."""

from copy import deepcopy

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from sb3_ext.envs.vec.normalization import normalized_batch
from sb3_ext.nn.kernels.replay import count_open_rows
from sb3_ext.training.off_policy.reading import Rows, read_rows


def read_with_hindsight(buffer: HerReplayBuffer, batch_size: int, normalizer: VecNormalize | None, gamma: float) -> Rows:
    """What ``buffer.sample`` gives, from the same random numbers: real transitions, and then those with new goals."""
    drawn = _draw_finished(buffer, batch_size)
    n_relabelled = int(buffer.her_ratio * batch_size)
    rows = read_rows(buffer, np.concatenate([drawn[n_relabelled:], drawn[:n_relabelled]]), None, 1, gamma)
    assert isinstance(rows.obs, dict)
    assert isinstance(rows.next_obs, dict)
    if buffer.env is None:
        raise ValueError("HER has no env to compute rewards with. Give the model one with set_env().")
    positions, envs = np.divmod(drawn[:n_relabelled], buffer.n_envs)
    goals = buffer._sample_goals(positions, envs)
    infos: object = deepcopy(buffer.infos[positions, envs]) if buffer.copy_info_dict else [{} for _ in range(n_relabelled)]
    relabelled = slice(batch_size - n_relabelled, None)
    achieved = rows.next_obs["achieved_goal"][relabelled]
    rewards = np.reshape(buffer.env.env_method("compute_reward", achieved, goals, infos, indices=[0]), -1)
    if len(rewards) != n_relabelled:
        raise ValueError(
            f"compute_reward gave {len(rewards)} reward(s) for {n_relabelled} goals. HER passes it a row for each goal, so "
            "reduce over the last axis alone, as in np.linalg.norm(..., axis=-1)."
        )
    rows.rewards[relabelled] = rewards
    rows.obs["desired_goal"][relabelled] = goals
    rows.next_obs["desired_goal"][relabelled] = goals
    return rows._replace(
        obs=normalized_batch(normalizer, rows.obs),
        next_obs=normalized_batch(normalizer, rows.next_obs),
        rewards=buffer._normalize_reward(rows.rewards, normalizer),
    )


def _draw_finished(buffer: HerReplayBuffer, batch_size: int) -> np.ndarray:
    """Draw transitions of finished episodes, as indices ``position * n_envs + env``.

    SB3 lists all of them for each batch. This lists the few others: each env's present episode, and what is left of the
    one that it overwrites.
    """
    size = buffer.size()
    counts = np.empty(buffer.n_envs, np.int64)
    count_open_rows(buffer.ep_length[:size], buffer._current_ep_start, counts)
    envs = np.arange(buffer.n_envs).repeat(counts)
    offsets = np.arange(len(envs)) - (counts.cumsum() - counts)[envs]
    n_finished = size * buffer.n_envs - len(envs)
    if n_finished == 0:
        raise RuntimeError("HER cannot sample before an episode has ended. Raise learning_starts above an episode's steps.")
    skipped = np.sort((buffer._current_ep_start[envs] + offsets) % size * buffer.n_envs + envs)
    ranks = np.random.randint(0, n_finished, batch_size)
    return ranks + (skipped - np.arange(len(skipped))).searchsorted(ranks, side="right")
