"""The file names of checkpoints, which are the same as SB3's."""

import re
from pathlib import Path

from sb3_ext.core.errors import InputError

_NAME = re.compile(r"(?P<prefix>.*)_(?P<steps>\d+)_steps\.zip")


def checkpoint_path(folder: Path, prefix: str, steps: int) -> Path:
    """Where the checkpoint after ``steps`` goes."""
    return folder / f"{prefix}_{steps}_steps.zip"


def companion_path(checkpoint: Path, kind: str) -> Path:
    """Where a checkpoint's ``replay_buffer`` or ``vecnormalize`` pickle goes."""
    return checkpoint.with_name(re.sub(r"(_\d+_steps)?\.zip$", rf"_{kind}\1.pkl", checkpoint.name))


def prefix_of(checkpoint: Path) -> str:
    """The ``name_prefix`` that a checkpoint was saved with."""
    match = _NAME.fullmatch(checkpoint.name)
    return match["prefix"] if match else checkpoint.stem


def steps_of(checkpoint: Path) -> int:
    """The step count in the name of a path that ``list_checkpoints`` returned."""
    return int(checkpoint.name.split("_")[-2])


def list_checkpoints(folder: Path, prefix: str | None = None) -> list[Path]:
    """The checkpoints in ``folder``, newest first."""
    matches = [match for path in folder.glob("*.zip") if (match := _NAME.fullmatch(path.name))]
    prefixes = sorted({match["prefix"] for match in matches})
    if prefix is None and len(prefixes) > 1:
        raise InputError(
            f"{folder} holds the checkpoints of several runs: {', '.join(prefixes)}. Pass the file to resume from."
        )
    ordered = sorted(matches, key=lambda match: -int(match["steps"]))
    return [folder / match[0] for match in ordered if prefix in (None, match["prefix"])]
