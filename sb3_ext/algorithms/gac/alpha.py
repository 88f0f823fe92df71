"""The weight of the regulariser, and the rule that adapts it."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from sb3_ext.core.errors import nearest_hint

ALPHA_BANDS = {"energy": (1.0, 1.8), "gaussian": (2.0, 3.6), "mean_action": (1.0, 1.8)}
"""For each kernel, where alpha is steered to by default."""
_BLOCK = 50
_BETA_STEP = 0.01
_LOWEST_BETA = 0.3
_HIGHEST_BETA = 4.0
_LARGEST_LOG_ALPHA = 5.0


@dataclass
class _State:
    log_alpha: float
    beta: float = _LOWEST_BETA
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
        """Take new settings. An automatic alpha goes on from where it is."""
        if kernel not in ALPHA_BANDS:
            raise ValueError(f"Unknown kernel {kernel!r}. {nearest_hint(kernel, ALPHA_BANDS)}")
        low, high = ALPHA_BANDS[kernel]
        self.band = low, high = low if lowest is None else lowest, high if highest is None else highest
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
        """Alpha."""
        return math.exp(self._state.log_alpha) if self.is_adaptive else self._start

    @property
    def beta(self) -> float:
        """The MMD at which alpha would rest."""
        return self._state.beta

    def update(self, mmd: float, lr: float) -> None:
        """One Adam step on ``log(alpha) * (beta - mmd)``, and after every 50 of them one step of beta."""
        if not self.is_adaptive:
            return
        state = self._state
        gradient = math.copysign(1, state.log_alpha) if abs(state.log_alpha) > _LARGEST_LOG_ALPHA else state.beta - mmd
        # On one number, torch's Adam would take as long as a small network's whole update.
        state.n_steps += 1
        state.mean += 0.1 * (gradient - state.mean)
        state.square += 0.001 * (gradient**2 - state.square)
        mean = state.mean / (1 - 0.9**state.n_steps)
        square = state.square / (1 - 0.999**state.n_steps)
        state.log_alpha -= lr * mean / (math.sqrt(square) + 1e-8)
        if state.n_steps % _BLOCK == 0:
            direction = (self.value > self.band[1]) - (self.value < self.band[0])
            state.beta = min(max(state.beta + direction * _BETA_STEP, _LOWEST_BETA), _HIGHEST_BETA)

    def state_dict(self) -> dict[str, Any]:
        """The logarithm of alpha, its Adam moments, beta, and the count that places them in the block of 50."""
        return asdict(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``."""
        self._state = _State(**state)
