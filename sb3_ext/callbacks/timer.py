"""Where a run's time goes."""

import time
from typing import Any

import torch as th
from stable_baselines3.common import callbacks as stock

from sb3_ext.callbacks.checkpoint import CheckpointCallback
from sb3_ext.core.overrides import trusted
from sb3_ext.training.callback_tree import walk


@trusted
class PhaseTimerCallback(stock.BaseCallback):
    """Adds up the time spent in each phase of training in ``seconds``, and logs it as ``time/<phase>_seconds``.

    ``sample`` is the time in rollouts, and ``train`` the time between them. ``eval`` and ``save`` are the time inside any
    ``EvalCallback`` and ``CheckpointCallback``, ours or SB3's, which counts towards neither ``sample`` nor ``train``.
    """

    def __init__(self) -> None:
        super().__init__()
        self.seconds = dict.fromkeys(("sample", "train", "eval", "save"), 0.0)
        self._phase = "sample"
        self._since = 0.0
        self._is_on_cuda = False
        self._timed: list[tuple[stock.BaseCallback, str]] = []

    def _switch(self, phase: str) -> str:
        """Charge the time since the last switch to the phase that ends, and return that phase."""
        if self._is_on_cuda:
            th.cuda.synchronize(self.model.device)
        now = time.perf_counter()
        ended = self._phase
        self.seconds[ended] += now - self._since
        self._phase = phase
        self._since = now
        return ended

    def _time(self, callback: stock.BaseCallback, method_name: str, phase: str, every: str | None = None) -> None:
        method = getattr(callback, method_name)

        @trusted
        def timed(*args: Any) -> Any:
            if every is not None and callback.n_calls % (getattr(callback, every) or 1):
                return method(*args)  # The callback is not due, and timing the call would cost more than the call.
            interrupted = self._switch(phase)
            try:
                return method(*args)
            finally:
                self._switch(interrupted)
                self._record()

        vars(callback)[method_name] = timed
        self._timed.append((callback, method_name))

    def _stop_timing(self) -> None:
        for callback, method_name in self._timed:
            vars(callback).pop(method_name, None)
        self._timed = []

    def _on_training_start(self) -> None:
        self._stop_timing()
        self._is_on_cuda = self.model.device.type == "cuda"
        self._phase = "sample"
        self._since = time.perf_counter()
        for callback in walk(self.locals.get("callback")):
            if isinstance(callback, stock.EvalCallback):
                self._time(callback, "_on_step", "eval", every="eval_freq")
            elif isinstance(callback, CheckpointCallback):
                self._time(callback, "_save", "save")
                self._time(callback, "_save_standby", "save")
            elif isinstance(callback, stock.CheckpointCallback):
                self._time(callback, "_on_step", "save", every="save_freq")

    def _on_rollout_start(self) -> None:
        self._switch("sample")

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        self._switch("train")
        self._record()

    def _on_training_end(self) -> None:
        self._switch("train")
        self._stop_timing()

    def _record(self) -> None:
        for phase, seconds in self.seconds.items():
            self.logger.record(f"time/{phase}_seconds", seconds)

    def state_dict(self) -> dict[str, Any]:
        """The seconds so far."""
        return dict(self.seconds)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``."""
        self.seconds = dict(state)
