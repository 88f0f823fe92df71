"""What DDPG, TD3, SAC and TQC share."""

from typing import TypeVar

import torch as th
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import update_learning_rate

from sb3_ext.core.checks import checked_learning_rate
from sb3_ext.nn.critics import Critics
from sb3_ext.training.off_policy.base import OffPolicyBase
from sb3_ext.training.off_policy.networked import Networks

_Setting = TypeVar("_Setting")


class ActorCritic(OffPolicyBase[Networks]):
    """An off-policy actor-critic, whose critics may have their own learning rate."""

    # It may be a function, so it is saved where SB3 saves its own schedules.
    critic_learning_rate: float | Schedule | None = None

    def _make_critics(self) -> Critics:
        critic = self._part("critic")
        return Critics(critic, critic.optimizer, self._part("critic_target"), "the critics")

    def _now(self, setting: _Setting | Schedule) -> _Setting | float:
        return setting(self._current_progress_remaining) if callable(setting) else setting

    def _configure_optimizers(self) -> None:
        super()._configure_optimizers()
        rate = self._now(self.critic_learning_rate)
        if rate is not None:
            self.logger.record("train/critic_learning_rate", checked_learning_rate(rate, self.num_timesteps))
            for optimizer in self._critic_optimizers():
                update_learning_rate(optimizer, float(rate))

    def _critic_optimizers(self) -> list[th.optim.Optimizer]:
        return [self._part("critic").optimizer]
