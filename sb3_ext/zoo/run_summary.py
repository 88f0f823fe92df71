"""How far a run has come, and how well it does. Only the ends of its files are read, and torch is not imported."""

import csv
import json
import math
import time
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal

from sb3_ext.core.errors import InputError
from sb3_ext.persistence.checkpoint_names import list_checkpoints, steps_of
from sb3_ext.zoo.run_folder import RunFolder
from sb3_ext.zoo.run_state import State, failure_of, state_of
from sb3_ext.zoo.yaml_file import read_dumped

_STEPS = "time/total_timesteps"
_EVALUATION = "eval/mean_reward"
_TRAINING = "rollout/ep_rew_mean"
_BLOCK_BYTES = 2**14
_MOST_DATA_BYTES = 2**28


@dataclass(frozen=True)
class RunSummary:
    """A row of ``sb3-ext runs``."""

    folder: str
    algo: str
    env: str
    seed: int
    label: str | None
    state: State
    timesteps: int
    total_timesteps: int | None
    score: float | None
    """The mean return of the latest evaluation, or if there is none, of the last training episodes."""
    score_from: Literal["evaluation", "training"] | None
    age_seconds: float
    """The time since the run last wrote anything."""
    failure: str | None


def summarize(folder: RunFolder) -> RunSummary:
    """Summarise a run from its folder. A missing or damaged file leaves values unknown, and raises no error."""
    state = state_of(folder)
    logged = _latest_logged(folder.progress)
    if folder.zoo_arguments is not None:
        logged |= _latest_evaluation(folder.path / "evaluations.npz")
    timesteps, total = _progress(folder, state, int(logged.get(_STEPS, 0)))
    settings = folder.settings
    return RunSummary(
        folder=str(folder.path),
        algo=settings.algo,
        env=settings.env,
        seed=settings.seed,
        label=settings.label,
        state=state,
        timesteps=timesteps,
        total_timesteps=total,
        score=logged.get(_EVALUATION, logged.get(_TRAINING)),
        score_from="evaluation" if _EVALUATION in logged else "training" if _TRAINING in logged else None,
        age_seconds=round(max(time.time() - _last_change(folder), 0), 1),
        failure=failure_of(folder) if state == "failed" else None,
    )


def _progress(folder: RunFolder, state: State, logged_steps: int) -> tuple[int, int | None]:
    """The steps so far, and the total at which the run ends, if that is known."""
    if state == "finished":
        return _counts_in(folder.model) or (logged_steps, None)
    checkpoints = list_checkpoints(folder.path, "rl_model")
    timesteps = max(logged_steps, steps_of(checkpoints[0]) if checkpoints else 0)
    if folder.settings.trained_agent:  # The step count continues from the model's, so the config has no total.
        counts = _counts_in(checkpoints[0]) if checkpoints else None
        return timesteps, counts and counts[1]
    with suppress(InputError, LookupError, TypeError, ValueError):
        return timesteps, int(float(read_dumped(folder.config)["n_timesteps"]))
    return timesteps, None


def _counts_in(model: Path) -> tuple[int, int] | None:
    # What zipfile and zlib raise depends on which bytes are wrong.
    with suppress(Exception), zipfile.ZipFile(model) as archive, archive.open("data") as file:
        data = json.loads(file.read(_MOST_DATA_BYTES))
        return int(data["num_timesteps"]), int(data["_total_timesteps"])
    return None


def _last_change(folder: RunFolder) -> float:
    times = [0.0]
    for path in (folder.path, folder.progress):  # A folder's time changes whenever a model is saved in it.
        with suppress(OSError):
            times.append(path.stat().st_mtime)
    return max(times)


def _latest_logged(path: Path) -> dict[str, float]:
    """The last finite values of the step count and of both mean returns in ``progress.csv``, by key."""
    latest: dict[str, float] = {}
    with suppress(OSError, csv.Error), path.open("rb") as file:
        header = file.readline().decode(errors="replace").strip().split(",")
        columns = {key: header.index(key) for key in (_STEPS, _EVALUATION, _TRAINING) if key in header}
        for row in csv.reader(_lines_from_the_end(file)):
            for key, column in columns.items():
                if key not in latest and len(row) == len(header) and _is_finite(row[column]):
                    latest[key] = float(row[column])
            if len(latest) == len(columns):
                break
    return latest


def _is_finite(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


def _lines_from_the_end(file: BinaryIO) -> Iterator[str]:
    """The lines in reverse, from the end back to the current position. An unterminated last line is left out."""
    start = file.tell()
    position = file.seek(0, 2)
    head = b""
    is_last = True
    while position > start:
        size = min(_BLOCK_BYTES, position - start)
        position = file.seek(position - size)
        lines = (file.read(size) + head).split(b"\n")
        head = lines.pop(0) if position > start else b""
        for line in reversed(lines):
            if not is_last:
                yield line.decode(errors="replace").strip()
            is_last = False


def _latest_evaluation(path: Path) -> dict[str, float]:
    """The steps and the mean return of the last entry of ``evaluations.npz``, since RL Zoo writes no ``progress.csv``."""
    from sb3_ext.evaluation.history import read_evaluations  # Imported here, since it imports NumPy.

    with suppress(InputError, IndexError):
        saved = read_evaluations(path)
        score = float(saved["results"][-1].mean())
        return {_STEPS: float(saved["timesteps"][-1])} | ({_EVALUATION: score} if math.isfinite(score) else {})
    return {}
