"""Alpha, the weight of GAC's MMD penalty, and the rule that adapts it."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from sb3_ext.core.errors import nearest_hint

ALPHA_BANDS = {"energy": (1.0, 1.8), "gaussian": (2.0, 3.6), "mean_action": (1.0, 1.8)}
"""Each kernel's default ``(alpha_min, alpha_max)``."""
_BETA_INTERVAL = 50
_BETA_STEP = 0.01
_MIN_BETA = 0.3
_MAX_BETA = 4.0
_MAX_LOG_ALPHA = 5.0


@dataclass
class _State:
    log_alpha: float
    beta: float = _MIN_BETA
    n_steps: int = 0
    mean: float = 0.0
    square: float = 0.0


class Alpha:
    """Alpha rises while the MMD exceeds beta, and falls otherwise. Beta slowly moves so as to keep alpha in its band.

    :param setting: A fixed number, ``"auto"``, or ``"auto_"`` and the value to start from.
    """

    def __init__(self, setting: float | str, kernel: str, lowest: float | None, highest: float | None) -> None:
        self.configure(setting, kernel, lowest, highest)
        self._state = _State(math.log(self._start or 1.0))

    def configure(self, setting: float | str, kernel: str, lowest: float | None, highest: float | None) -> None:
        """Check and apply new settings. An adaptive alpha keeps its current value."""
        if kernel not in ALPHA_BANDS:
            raise ValueError(f"Unknown kernel {kernel!r}. {nearest_hint(kernel, ALPHA_BANDS)}")
        default_low, default_high = ALPHA_BANDS[kernel]
        low = default_low if lowest is None else lowest
        high = default_high if highest is None else highest
        self.band = low, high
        if not 0 < low <= high < math.inf:
            raise ValueError(f"alpha_min is {low} and alpha_max is {high}. Pass both, with 0 < alpha_min <= alpha_max.")
        self.is_adaptive = isinstance(setting, str) and setting.partition("_")[0] == "auto"
        try:
            self._start = math.sqrt(low * high) if setting == "auto" else float(str(setting).removeprefix("auto_"))
        except ValueError:
            self._start = math.nan
        if not (0 < self._start < math.inf or (self._start == 0 and not self.is_adaptive)):
            raise ValueError(f"alpha must be a number from 0, 'auto', or a start such as 'auto_1.2', not {setting!r}.")

    @property
    def value(self) -> float:
        """The current value of alpha."""
        return math.exp(self._state.log_alpha) if self.is_adaptive else self._start

    @property
    def beta(self) -> float:
        """The target MMD, at which alpha's gradient is zero."""
        return self._state.beta

    def update(self, mmd: float, lr: float) -> None:
        """One Adam step on ``log(alpha) * (beta - mmd)``, and after every 50 of them one step of beta."""
        if not self.is_adaptive:
            return
        state = self._state
        gradient = math.copysign(1, state.log_alpha) if abs(state.log_alpha) > _MAX_LOG_ALPHA else state.beta - mmd
        # Adam by hand: on this one number, torch's would take as long as a small network's whole update.
        state.n_steps += 1
        state.mean += 0.1 * (gradient - state.mean)
        state.square += 0.001 * (gradient**2 - state.square)
        mean = state.mean / (1 - 0.9**state.n_steps)
        square = state.square / (1 - 0.999**state.n_steps)
        state.log_alpha -= lr * mean / (math.sqrt(square) + 1e-8)
        if state.n_steps % _BETA_INTERVAL == 0:
            direction = (self.value > self.band[1]) - (self.value < self.band[0])
            state.beta = min(max(state.beta + direction * _BETA_STEP, _MIN_BETA), _MAX_BETA)

    def state_dict(self) -> dict[str, Any]:
        """The logarithm of alpha, its Adam moments, beta, and the step count, which also times beta's updates."""
        return asdict(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what ``state_dict`` returned."""
        self._state = _State(**state)
