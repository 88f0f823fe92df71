"""Sending a run's logs to Weights & Biases."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from numbers import Real
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import KVWriter

from sb3_ext.callbacks import CheckpointCallback
from sb3_ext.core.overrides import trusted
from sb3_ext.envs.catalog import install_hint
from sb3_ext.system.atomic import write_atomically
from sb3_ext.zoo.config import Config
from sb3_ext.zoo.run_folder import RunFolder

_STEP = "global_step"  # As in RL Zoo, so that its W&B charts work for our runs.


class _Writer(KVWriter):
    _reopens_itself = True

    def __init__(self, run: Any) -> None:
        self._run = run

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        self._run.log({_STEP: step, **{key: value for key, value in key_values.items() if isinstance(value, Real)}})

    def close(self) -> None:
        pass  # Only the callback knows how the run ended.


@trusted
class TrackingCallback(BaseCallback):
    """Adds W&B to the model's logger. A resumed run continues the same W&B run."""

    _is_stateless = True

    def __init__(self, folder: RunFolder, config: Config) -> None:
        super().__init__()
        try:
            import wandb
        except ImportError as error:
            raise ImportError(f"--track needs wandb, which cannot be imported ({error}). {install_hint('wandb')}") from error
        settings = folder.settings
        id_file = folder.config.with_name("wandb_id.txt")
        if not id_file.exists():
            write_atomically(id_file, secrets.token_hex(8).encode())
        try:
            self._run = wandb.init(
                id=id_file.read_text(errors="replace").strip(),
                resume="allow",
                name=f"{settings.env}__{settings.algo}__{settings.seed}",
                project=settings.wandb_project_name,
                entity=settings.wandb_entity,
                group=settings.wandb_group or settings.label,
                tags=settings.wandb_tags,
                config={**asdict(settings), "saved_hyperparams": config.written},
                dir=str(folder.path),
            )
        except wandb.Error as error:
            raise RuntimeError(f"W&B did not start: {error} Run `wandb login`, or set WANDB_MODE=offline.") from error
        self._run.define_metric("*", step_metric=_STEP)

    @contextmanager
    def finishing(self, checkpoints: CheckpointCallback) -> Iterator[None]:
        """End the W&B run when the block does: as failed if it raises, and as preempted if a signal stopped training."""
        exit_code = 1
        try:
            yield
            exit_code = 0 if checkpoints.stop_signal is None else 128 + checkpoints.stop_signal
        finally:
            if checkpoints.stop_signal is not None:
                self._run.mark_preempting()
            self._run.finish(exit_code=exit_code)

    def _on_training_start(self) -> None:
        self.logger.output_formats.append(_Writer(self._run))

    def _on_step(self) -> bool:
        return True
