"""Checkpoint files under SB3's names, and finding the newest one that is whole."""

import re
import warnings
from pathlib import Path

from sb3_ext.base.errors import InputError
from sb3_ext.common.model_file import DamagedFileError, ModelFile

_NAME = re.compile(r"(?P<prefix>.*)_(?P<steps>\d+)_steps\.zip")


def checkpoint_path(folder: Path, prefix: str, steps: int) -> Path:
    """Where the checkpoint after ``steps`` goes."""
    return folder / f"{prefix}_{steps}_steps.zip"


def companion_path(checkpoint: Path, kind: str) -> Path:
    """Where a checkpoint's ``replay_buffer`` or ``vecnormalize`` pickle goes."""
    return checkpoint.with_name(re.sub(r"(_\d+_steps)?\.zip$", rf"_{kind}\1.pkl", checkpoint.name))


def list_checkpoints(folder: Path, prefix: str | None = None) -> list[Path]:
    """The checkpoints in ``folder``, newest first."""
    matches = [match for path in folder.glob("*.zip") if (match := _NAME.fullmatch(path.name))]
    if prefix is None and len(prefixes := sorted({match["prefix"] for match in matches})) > 1:
        raise InputError(
            f"{folder} holds the checkpoints of several runs: {', '.join(prefixes)}. Pass the file to resume from."
        )
    ordered = sorted(matches, key=lambda match: -int(match["steps"]))
    return [folder / match[0] for match in ordered if prefix in (None, match["prefix"])]


def newest_checkpoint(folder: Path, prefix: str | None = None) -> ModelFile:
    """The newest checkpoint that is whole. Each damaged one that is passed over gives a warning."""
    paths = list_checkpoints(folder, prefix)
    for path in paths:
        try:
            return ModelFile.read(path)
        except DamagedFileError as error:
            warnings.warn(
                f"{path} is truncated or damaged ({error.__cause__}). Trying the checkpoint before it.", stacklevel=1
            )
    if paths:
        names = ", ".join(path.name for path in paths)
        raise InputError(f"Every checkpoint in {folder} is damaged: {names}. Restore one, or remove them to start again.")
    raise InputError(f"{folder} holds no checkpoint. Pass the save_path of the run's CheckpointCallback.")
