"""Writing the checkpoint files of one run, and deleting those that can no longer be used."""

import glob
import os
import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_ext.persistence.checkpoint_names import checkpoint_path, companion_path, list_checkpoints, steps_of
from sb3_ext.persistence.checkpoints import checksum
from sb3_ext.persistence.model_file import save_model
from sb3_ext.persistence.replay_files import remove_unused_blocks, write_buffer
from sb3_ext.persistence.run_lock import run_lock
from sb3_ext.system.atomic import atomic_file, remove_partial_files
from sb3_ext.system.disk import TrackedFolder, sync_folder

_COMPANIONS = ("replay_buffer", "vecnormalize")
_STANDBY = ".standby"


class CheckpointFolder:
    """The checkpoints with one prefix in a folder.

    A checkpoint is a model's zip and its companions: the pickles of the replay buffer and of ``VecNormalize``. The files of a
    standby checkpoint (see ``callbacks.standby``) have the extra suffix ``.standby``.
    """

    def __init__(self, path: str | os.PathLike[str], prefix: str) -> None:
        self._folder = TrackedFolder(path)
        self._prefix = prefix
        self._known_blocks: set[str] = set()
        self._standby_steps: int | None = None

    @property
    def path(self) -> Path:
        """The folder's current path, which follows a rename."""
        return self._folder.path

    @property
    def _blocks(self) -> Path:
        return self.path / f"{self._prefix}_replay_blocks"

    def _files(self, steps: int, suffix: str = "") -> dict[str, Path]:
        """A checkpoint's paths, in the order of writing. The zip is last, so its presence means that all are complete."""
        zip_path = checkpoint_path(self.path, self._prefix, steps)
        paths = {kind: companion_path(zip_path, kind) for kind in _COMPANIONS} | {"model": zip_path}
        return {kind: Path(f"{path}{suffix}") for kind, path in paths.items()}

    def _named(self, pattern: str) -> list[Path]:
        return list(self.path.glob(f"{glob.escape(self._prefix)}_{pattern}"))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder as its only writer, and delete what a killed writer left behind."""
        self._folder.create()
        with run_lock(self.path, self._prefix):
            remove_partial_files(self.path, f"{self._prefix}_")
            self._remove_leftovers()
            yield
            # Not in a finally block: a failed run may be garbage-collected much later. The next claim cleans up after it.
            self.drop_standby()

    def _remove_leftovers(self) -> None:
        """Delete standby files, and companions newer than every zip, which belong to an interrupted save."""
        newest = max(map(steps_of, list_checkpoints(self.path, self._prefix)), default=-1)
        own_name = re.compile(rf"{re.escape(self._prefix)}_(?:(?:{'|'.join(_COMPANIONS)})_)?(\d+)_steps\..*")
        for path in (*self._named("*_steps.pkl"), *self._named(f"*{_STANDBY}")):
            match = own_name.fullmatch(path.name)
            if match and (path.suffix == _STANDBY or int(match[1]) > newest):
                path.unlink(missing_ok=True)
        self.remove_unused_blocks()

    def has_checkpoints(self) -> bool:
        """Whether the folder holds any checkpoint with this prefix."""
        return bool(list_checkpoints(self.path, self._prefix))

    def write(
        self, model: BaseAlgorithm, companions: dict[str, Any], training: dict[str, Any] | None, *, is_standby: bool = False
    ) -> Path:
        """Write the checkpoint of the model's current step, and delete any earlier standby checkpoint.

        :param companions: What to pickle beside the zip, by kind.
        :param training: The state of the run, or ``None`` to save only the model.
        :return: The path of the zip.
        """
        files = self._files(model.num_timesteps, _STANDBY if is_standby else "")
        try:
            for kind, companion in companions.items():
                self._write_companion(model, kind, companion, files[kind])
            if training is not None:
                has_buffer = "replay_buffer" in companions
                training["replay_buffer_checksum"] = checksum(files["replay_buffer"]) if has_buffer else None
            save_model(model, files["model"], training=training)
        except OSError:
            if not files["model"].exists():  # Companions without their zip would only keep a full disk full.
                self._remove(files)
                self.remove_unused_blocks()
            raise
        if not is_standby or self._standby_steps != model.num_timesteps:
            self.drop_standby()
        self._standby_steps = model.num_timesteps if is_standby else None
        return files["model"]

    def _write_companion(self, model: BaseAlgorithm, kind: str, companion: object, path: Path) -> None:
        if kind == "replay_buffer" and getattr(model, "_saves_buffer_in_blocks", False):
            write_buffer(companion, path, self._blocks, self._known_blocks)
            return
        with atomic_file(path) as file:
            pickle.dump(companion, file, pickle.HIGHEST_PROTOCOL)

    def promote_standby(self) -> None:
        """Turn the standby checkpoint, if there is one, into a regular checkpoint."""
        if self._standby_steps is None:
            return
        real = self._files(self._standby_steps)
        for kind, path in self._files(self._standby_steps, _STANDBY).items():
            if path.exists():
                path.replace(real[kind])
        sync_folder(self.path)
        self._standby_steps = None

    def drop_standby(self) -> None:
        """Delete the standby checkpoint, if there is one."""
        if self._standby_steps is not None:
            self._remove(self._files(self._standby_steps, _STANDBY))
            self._standby_steps = None
            self.remove_unused_blocks()

    def remove(self, steps: int) -> None:
        """Delete a checkpoint, but not its replay blocks."""
        self._remove(self._files(steps))

    @staticmethod
    def _remove(files: dict[str, Path]) -> None:
        for path in reversed(files.values()):
            path.unlink(missing_ok=True)

    def remove_unused_blocks(self) -> None:
        """Delete the replay blocks that no checkpoint lists."""
        if self._blocks.is_dir():
            beside = self._blocks.parent
            remove_unused_blocks(self._blocks, [*beside.glob("*.pkl"), *beside.glob(f"*.pkl{_STANDBY}")])
