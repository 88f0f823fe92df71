"""Finding the runs in and below a folder."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from sb3_ext.core.errors import InputError, nearest_path_hint
from sb3_ext.zoo.run_folder import RunFolder

_RUN_FILES = re.compile(r".*(\.zip|monitor\.csv)|progress\.csv")


def _natural_order(path: Path) -> list[list[str | int]]:
    """A sort key by which run 2 comes before run 10."""
    return [[int(text) if index % 2 else text for index, text in enumerate(re.split(r"(\d+)", part))] for part in path.parts]


def _walk(top: Path) -> Iterator[tuple[Path, bool]]:
    """Each folder that is a run or holds models or logs, and whether it is a run. Links are followed, but none twice."""
    seen = set()
    for folder, subfolders, files in os.walk(top, followlinks=True):
        status = os.stat(folder)
        is_seen = (status.st_dev, status.st_ino) in seen
        seen.add((status.st_dev, status.st_ino))
        # A hidden folder may be a run that is still being created. The subfolder with a run's args.yml is never hidden.
        subfolders[:] = [] if is_seen else sorted(name for name in subfolders if not name.startswith("."))
        if is_seen:
            continue
        if any(os.path.isfile(os.path.join(folder, name, "args.yml")) for name in subfolders):
            subfolders.clear()
            yield Path(folder), True
        elif any(map(_RUN_FILES.fullmatch, files)):
            yield Path(folder), False


def run_paths_below(path: Path) -> list[Path]:
    """The run folders in and below ``path``, in natural order."""
    return sorted((folder for folder, is_run in _walk(path) if is_run), key=_natural_order)


def is_above_runs(path: Path) -> bool:
    """Whether ``path`` has runs below it, as opposed to being a run itself or holding none."""
    return run_paths_below(path) not in ([], [path])


def other_paths_below(path: Path) -> list[Path]:
    """The folders in and below ``path`` that hold models or logs but are no runs, in natural order."""
    return sorted((folder for folder, is_run in _walk(path) if not is_run), key=_natural_order)


def _skip(reason: str) -> None:
    warnings.warn(f"{reason} It is skipped.", stacklevel=1)


def runs_below(path: Path) -> list[RunFolder]:
    """The runs in and below ``path``, in natural order. A warning names each folder that only looks like one."""
    runs = []
    for folder, is_run in sorted(_walk(path), key=lambda found: _natural_order(found[0])):
        if not is_run:
            _skip(f"{folder} is no run, since it has no <env>/args.yml.")
            continue
        try:
            runs.append(RunFolder.open(folder))
        except InputError as error:
            _skip(str(error))
    return runs


def find_runs(paths: Sequence[Path]) -> list[RunFolder]:
    """The runs in and below ``paths``, each once. A path without runs is skipped with a warning, unless all are empty."""
    advice = "Pass run folders, or a folder above them such as logs."
    for path in paths:
        if not path.exists():
            raise InputError(f"There is no {path}. {nearest_path_hint(path) or advice}")
    found = {path: runs_below(path) for path in paths}
    if not any(found.values()):
        raise InputError(f"{', '.join(map(str, found))} holds no run. {advice}")
    unique: dict[Path, RunFolder] = {}
    for path, runs in found.items():
        if not runs:
            _skip(f"{path} holds no run.")
        for run in runs:
            unique.setdefault(run.path.resolve() if len(found) > 1 else run.path, run)
    return list(unique.values())
