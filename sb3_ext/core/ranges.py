"""The numbers that a setting may take."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from sb3_ext.core.checks import MOST_ENVS


@dataclass(frozen=True)
class Range:
    """The numbers from ``low`` to ``high``, both included. Test a value with ``in``.

    :param is_whole: Allow only integers.
    :param excludes_low: Exclude ``low`` itself.
    :param is_finite: Exclude infinity, even without an upper bound.
    :param is_optional: Allow ``None`` too.
    :param why: A sentence for the error message, where the bound would surprise.
    """

    low: float
    high: float = math.inf
    is_whole: bool = False
    excludes_low: bool = False
    is_finite: bool = False
    is_optional: bool = False
    why: str = ""

    def __contains__(self, value: object) -> bool:
        if value is None:
            return self.is_optional
        if self.is_whole and (isinstance(value, bool) or not isinstance(value, Integral)):
            return False
        if not isinstance(value, Real):
            return False
        number = float(value)
        if self.excludes_low and number == self.low:
            return False
        if self.is_finite and math.isinf(number):
            return False
        return self.low <= number <= self.high

    def __str__(self) -> str:
        kind = "a whole number" if self.is_whole else "a number"
        if self.excludes_low and self.low == 0 and self.high == math.inf:
            return "positive and whole" if self.is_whole else "positive"
        if not (self.is_whole or self.excludes_low or math.isinf(self.low) or math.isinf(self.high)):
            return f"between {self.low} and {self.high}"
        start = "above" if self.excludes_low else "from"
        lower = "" if self.low == -math.inf else f" {start} {self.low}"
        if self.high == math.inf:
            return f"{kind}{lower}"
        return f"{kind}{lower} to {self.high}" if lower else f"{kind} up to {self.high}"

    def complaint(self, value: object) -> str:
        """The error message for ``value``. The caller puts the setting's name before it."""
        is_infinite = self.is_finite and isinstance(value, Real) and math.isinf(value)
        return f"must be {'finite' if is_infinite else self}, not {value!r}. {self.why}".strip()


_FRACTIONS = """gamma gae_lambda tau exploration_fraction exploration_initial_eps exploration_final_eps noise_decay
    prioritized_replay_alpha prioritized_replay_beta0"""
_COUNTS = """n_timesteps n_steps n_epochs batch_size buffer_size train_freq target_update_interval policy_delay n_delta n_top
    n_rollouts n_sampled_envs sequence_length stats_window_size"""
_NON_NEGATIVE = """learning_rate clip_range clip_range_vf max_grad_norm vf_coef noise_std learning_starts target_kl delta_std
    target_policy_noise target_noise_clip clip_obs clip_reward critic_learning_rate desired_kl"""

CONFIG_RANGES = {
    **dict.fromkeys(_FRACTIONS.split(), Range(0, 1)),
    **dict.fromkeys(_COUNTS.split(), Range(1)),
    **dict.fromkeys(_NON_NEGATIVE.split(), Range(0)),
    "gradient_steps": Range(-1),
    # Beyond these, building the run would use up the memory before anything could say why.
    "n_envs": Range(1, MOST_ENVS),
    "frame_stack": Range(1, 10_000),
    "n_workers": Range(1, 10_000),
}
"""The ranges for any algorithm's config. Constructors do not enforce them, since a drop-in takes whatever SB3 takes."""
