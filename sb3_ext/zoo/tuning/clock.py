"""Training for a budget of seconds instead of steps (``--trial-seconds``)."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from numba.core import event
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_ext.core.errors import InputError
from sb3_ext.core.overrides import trusted
from sb3_ext.persistence.stored_schedules import unwrapped_schedules
from sb3_ext.training.algorithm import Algorithm

ENDLESS_STEPS = 10**12
"""The ``n_timesteps`` of a training that only the clock ends."""


@trusted
class TrainingClock(BaseCallback):
    """Stops training after ``budget`` seconds, and makes the model's schedules follow the clock instead of the steps.

    Compiling and evaluating do not count. They say nothing about the settings, and only a worker's first trials compile.
    """

    _is_stateless = True

    def __init__(self, budget: float) -> None:
        super().__init__()
        self._budget = budget
        self._compiling = event.TimingListener()
        self._started_at = 0.0
        self._most_steps = 0
        self.seconds_at_end = 0.0

    @property
    def seconds(self) -> float:
        """The training time so far."""
        return time.perf_counter() - self._started_at - (self._compiling.duration if self._compiling.done else 0)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Measure Numba's compile time within the block, which must enclose the training."""
        with event.install_listener("numba:compiler_lock", self._compiling):
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock within the block."""
        before = self.seconds
        try:
            yield
        finally:
            self._started_at += self.seconds - before

    def _on_training_start(self) -> None:
        model = self.model
        has_own_loop = isinstance(model, OnPolicyAlgorithm) and not isinstance(model, Algorithm)
        if has_own_loop and any(map(callable, unwrapped_schedules(model).values())):
            raise InputError(
                f"The schedules of SB3's {type(model).__name__} cannot follow the clock. Make them constant, or pass -n in "
                "place of --trial-seconds."
            )
        self._most_steps = model._total_timesteps
        self._started_at += self.seconds

    def _on_step(self) -> bool:
        share = self.seconds / self._budget
        if share >= 1:
            return False
        if share > 0:  # Schedules follow num_timesteps / _total_timesteps, so make that ratio equal the share.
            self.model._total_timesteps = min(math.ceil(self.model.num_timesteps / share), self._most_steps)
        return True

    def _on_training_end(self) -> None:
        self.seconds_at_end = self.seconds
