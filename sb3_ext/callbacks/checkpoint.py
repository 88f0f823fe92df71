"""Checkpoints from which a run continues exactly."""

import os
import signal
import time
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch as th
from stable_baselines3.common import callbacks as stock

from sb3_ext.callbacks.rank_state import rank_state
from sb3_ext.callbacks.standby import EvaluationForecast
from sb3_ext.callbacks.state import CallbackStates
from sb3_ext.core import plain_data
from sb3_ext.core.overrides import trusted
from sb3_ext.distributed.ranks import is_leader, ranks_of
from sb3_ext.envs.restoring import env_state, shield_workers, start_recording, vec_wrapper_names
from sb3_ext.persistence.checkpoint_folder import CheckpointFolder
from sb3_ext.persistence.log_files import logger_state, outlast_full_disk
from sb3_ext.persistence.loop_state import loop_state
from sb3_ext.persistence.model_settings import settings_of_model
from sb3_ext.system.disk import warning_if_unwritten
from sb3_ext.system.signals import STOP_SIGNALS, StopSignals
from sb3_ext.training.callback_tree import run_before_rollouts, walk

_MIN_TRAIN_TO_SAVE_RATIO = 50  # Timed saves are spread out, so that training takes this many times as long as saving.
_QUICK_SAVE_SECONDS = 0.5  # Standby saves that take longer than this are spread out in the same way.


def use_deterministic_torch() -> None:
    """Make CUDA's results reproducible, at some cost in speed."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    th.use_deterministic_algorithms(True)
    th.backends.cudnn.benchmark = False


def arithmetic_of(model: Any) -> dict[str, Any]:
    """The settings, beside library versions, that decide how a model's sums are rounded."""
    backend = getattr(model, "active_backend", "torch")
    n_threads = th.get_num_threads() if model.device.type == "cpu" and backend == "torch" else None
    return {"the device": model.device.type, "the back end": backend, "the number of torch threads": n_threads}


@trusted
class CheckpointCallback(stock.CheckpointCallback):
    """Saves checkpoints from which ``sb3_ext.resume`` continues a run exactly.

    It saves between an update and the next rollout, and at the end of the run. On SIGTERM, SIGINT or SIGUSR1 it saves before
    the next rollout and stops the run, and ``stop_signal`` holds the signal. A signal also interrupts our ``EvalCallback``;
    the checkpoint is then from the start of the current rollout. If a periodic checkpoint or a log cannot be written, training
    goes on with a warning. The positional arguments are those of SB3's ``CheckpointCallback``.

    :param save_freq: The number of callback calls between saves. A call is one step of every env.
    :param save_seconds: The number of seconds between saves. The interval grows if saving is slow.
    :param keep_last: Keep only this many of the run's newest checkpoints. With two or more, ``resume`` can fall back on an
        older one if the newest is damaged.
    :param deterministic_torch: Turn on torch's deterministic algorithms, without which CUDA does not resume exactly.
    :param config: Plain data that describes the run. ``resume`` refuses a callback whose ``config`` differs.
    """

    _is_collective = True
    _not_state = (
        "_folder",
        "_due_at",
        "_standby_allowed_at",
        "_cleanup",
        "_signals",
        "_states",
        "_forecast",
        "_is_between_rollouts",
    )

    def __init__(
        self,
        save_freq: int | None = None,
        save_path: str | os.PathLike[str] = "checkpoints",
        name_prefix: str = "rl_model",
        save_replay_buffer: bool = False,
        save_vecnormalize: bool = False,
        verbose: int = 0,
        *,
        save_seconds: float | None = None,
        keep_last: int | None = None,
        deterministic_torch: bool = False,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        for name, value in {"save_freq": save_freq, "save_seconds": save_seconds, "keep_last": keep_last}.items():
            if value is not None and not value > 0:
                raise ValueError(f"{name} must be positive, not {value!r}. Pass None to do without it.")
        if not plain_data.is_plain(dict(config or {})):
            raise TypeError(
                f"config must hold only numbers, strings, lists and dicts, not {config!r}. Convert the rest to text."
            )
        super().__init__(save_freq or 0, os.fspath(save_path), name_prefix, save_replay_buffer, save_vecnormalize, verbose)
        self.save_seconds = save_seconds
        self.keep_last = keep_last
        self.deterministic_torch = deterministic_torch
        self.config = dict(config or {})
        self.stop_signal: signal.Signals | None = None
        self._folder = CheckpointFolder(save_path, name_prefix)
        self._calls_at_save = 0
        self._kept: list[int] = []
        self._cleanup = ExitStack()

    def _init_callback(self) -> None:
        if is_leader(self.model):
            super()._init_callback()
        if self.parent is None and self.model.env is not None and self.model._last_obs is not None:
            start_recording(self.training_env, is_reset=True)  # Before any callback can change the envs.

    def _on_training_start(self) -> None:
        if self.parent is not None:
            return
        self._cleanup.close()  # An earlier learn() may have raised.
        if self.deterministic_torch:
            use_deterministic_torch()
        if is_leader(self.model):
            self._claim_folder()
        if getattr(self.model, "_saves_buffer_in_blocks", False) and not self.save_replay_buffer:
            warnings.warn("A resumed run will have an empty replay buffer. Pass save_replay_buffer=True.", stacklevel=1)
        if not start_recording(self.training_env, is_reset=True):
            warnings.warn(
                f"The envs of a {type(self.training_env.unwrapped).__name__} cannot be recorded, so a resumed run will "
                "start new episodes. Build them with sb3_ext.make_vec_env to resume exactly.",
                stacklevel=1,
            )
        outlast_full_disk(self.logger)
        self.stop_signal = None
        self._is_between_rollouts = False
        self._due_at = time.monotonic() + (self.save_seconds or float("inf"))
        self._standby_allowed_at = 0.0
        root = self.locals["callback"]
        self._states = CallbackStates.of_run(self.locals)
        self._forecast = EvaluationForecast(root, self.model)
        self._cleanup.callback(run_before_rollouts(root, self._save_if_due))
        self._listen_for_signals(root)

    def _claim_folder(self) -> None:
        self._cleanup.enter_context(self._folder.claimed())
        if self.num_timesteps == 0 and not self.locals.get("is_resumed") and self._folder.has_checkpoints():
            warnings.warn(
                f"{self.save_path} holds checkpoints of another run, which resume() cannot tell from this one's. "
                "Give each run its own save_path.",
                stacklevel=1,
            )

    def _listen_for_signals(self, root: stock.BaseCallback) -> None:
        # A run's callbacks share their locals, so one handler serves every CheckpointCallback.
        if "stop_signals" not in self.locals:
            self.locals["stop_signals"] = StopSignals(self.model)
        self._signals = self.locals["stop_signals"]
        self._cleanup.callback(self._signals.release)
        for env in (self.training_env, *(each.eval_env for each in walk(root) if isinstance(each, stock.EvalCallback))):
            shield_workers(env, STOP_SIGNALS)

    def _save_if_due(self) -> None:
        is_step_due = self.save_freq and self.n_calls // self.save_freq > self._calls_at_save // self.save_freq
        now = time.monotonic()
        is_due = is_step_due or now >= self._due_at
        needs_standby = self._forecast.is_near() and now >= self._standby_allowed_at
        received = self._signals.received
        has_interrupted = self._signals.has_interrupted
        ranks = ranks_of(self.model)
        if ranks is not None:  # A signal to any rank stops them all. The leader decides when to save, and alone evaluates.
            reports = ranks.gather((received, is_due, needs_standby, has_interrupted))
            received = next((report[0] for report in reports if report[0]), None)
            _, is_due, needs_standby, has_interrupted = reports[0]
        if received is not None:
            if not has_interrupted:
                self._save()
            self.stop_signal = received
        elif is_due:
            self._save_or_warn()
        elif needs_standby:
            self._save_standby()
        self._is_between_rollouts = False

    def _on_step(self) -> bool:
        if self.parent is None:
            return self.stop_signal is None and not self._signals.has_interrupted
        if self.save_freq and self.n_calls % self.save_freq == 0 and is_leader(self.model):
            # The child of an EventCallback gets no on_rollout_start, so save only the model, at once, as SB3 does.
            self._write(None)
        return True

    def _on_rollout_end(self) -> None:
        self._is_between_rollouts = True

    def _on_training_end(self) -> None:
        with self._cleanup:
            if self._signals.has_interrupted:
                self._folder.promote_standby()
                self.stop_signal = self._signals.received
            elif self._is_between_rollouts and self.stop_signal is None:
                self._save_or_warn()

    def _on_env_crash(self) -> None:
        """Called by ``report_env_crash``. The episodes are not saved, since replaying them would repeat the crash."""
        with self._cleanup:
            if self.parent is None:
                self._save_or_warn(has_crashed=True)

    def _save_or_warn(self, has_crashed: bool = False) -> None:
        try:
            self._save(has_crashed)
        except OSError as error:
            sequel = "" if has_crashed else ", and training goes on"
            warnings.warn(f"No checkpoint was saved: {error}. The earlier ones are whole{sequel}.", stacklevel=1)

    def _training_state(self, has_crashed: bool) -> dict[str, Any]:
        model = self.model
        loop = loop_state(self.model)
        return {
            "total_timesteps": model._total_timesteps,
            "learn_arguments": {key: self.locals[key] for key in ("log_interval", "tb_log_name") if key in self.locals},
            "config": self.config,
            "stack": {"n_envs": model.n_envs, "VecEnv wrappers": vec_wrapper_names(self.training_env)},
            "arithmetic": arithmetic_of(model),
            "deterministic_torch": th.are_deterministic_algorithms_enabled(),
            "settings": settings_of_model(model),
            "loop": loop,
            "env": env_state(self.training_env, loop["seconds"] if has_crashed else None),
            "logger": logger_state(self.logger, self._folder.path),
            "callbacks": self._states.capture(),
        }

    def _with_other_ranks(self, training: dict[str, Any]) -> dict[str, Any] | None:
        """``training`` with every rank's own state, or ``None`` on a rank that does not write."""
        ranks = ranks_of(self.model)
        if ranks is None:
            return training
        states = ranks.gather_at_leader(None if ranks.is_leader else plain_data.encode(rank_state(self.model, training)))
        return None if states is None else {**training, "ranks": [plain_data.decode(*each) for each in states[1:]]}

    def _save(self, has_crashed: bool = False) -> None:
        started = time.monotonic()
        self._calls_at_save = self.n_calls
        kept_before = self._kept
        self._kept = self._kept_with_this_step()
        try:
            training = self._with_other_ranks(self._training_state(has_crashed))
            if training is None:
                return
            self._write(training)
        except OSError:
            self._kept = kept_before
            raise
        finally:
            now = time.monotonic()
            self._due_at = now + max(self.save_seconds or float("inf"), _MIN_TRAIN_TO_SAVE_RATIO * (now - started))
        if self.keep_last is not None:
            while len(self._kept) > self.keep_last:
                self._folder.remove(self._kept.pop(0))
            self._folder.remove_unused_blocks()

    def _save_standby(self) -> None:
        """Save the checkpoint that is kept only if a signal interrupts this rollout's evaluation. See ``standby.py``."""
        started = time.monotonic()
        kept_before = self._kept
        self._kept = self._kept_with_this_step()
        with warning_if_unwritten("The checkpoint for an interrupted evaluation"):
            training = self._with_other_ranks(self._training_state(has_crashed=False))
            if training is not None:
                self._folder.write(self.model, self._companions(), training, is_standby=True)
        self._kept = kept_before
        now = time.monotonic()
        self._standby_allowed_at = now + _MIN_TRAIN_TO_SAVE_RATIO * (now - started - _QUICK_SAVE_SECONDS)

    def _kept_with_this_step(self) -> list[int]:
        steps = self.model.num_timesteps
        return self._kept if self.keep_last is None else [*(each for each in self._kept if each != steps), steps]

    def _companions(self) -> dict[str, Any]:
        companions = {
            "replay_buffer": getattr(self.model, "replay_buffer", None) if self.save_replay_buffer else None,
            "vecnormalize": self.model.get_vec_normalize_env() if self.save_vecnormalize else None,
        }
        return {kind: companion for kind, companion in companions.items() if companion is not None}

    def _write(self, training: dict[str, Any] | None) -> None:
        path = self._folder.write(self.model, self._companions(), training)
        if self.verbose >= 2:
            print(f"Saving model checkpoint to {path}")

    def state_dict(self) -> dict[str, Any]:
        """The call count at the last save, and the steps of the checkpoints that ``keep_last`` may delete."""
        return {"calls_at_save": self._calls_at_save, "kept": list(self._kept)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from a ``state_dict``."""
        self._calls_at_save = state["calls_at_save"]
        self._kept = list(state["kept"])
