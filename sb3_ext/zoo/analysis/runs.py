"""The runs that a command compares: run folders, the folders of SB3 scripts, and bare models."""

import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from sb3_ext.core.errors import InputError, nearest_path_hint
from sb3_ext.zoo.analysis.csv_log import env_id_in, monitor_files
from sb3_ext.zoo.run_folder import RunFolder, env_file_name
from sb3_ext.zoo.run_search import other_paths_below, run_paths_below
from sb3_ext.zoo.run_state import state_of

UNKNOWN_ENV = "unknown env"
# A seed in a folder's name, as in 3, seed_3 or run3. Any other number may be a setting, as in batch_64.
_SEED_IN_NAME = re.compile(r"^[-_ ]*\d+$|(^|[-_ ])(seed|run)[-_= ]?\d+(?=$|[-_ ])", re.IGNORECASE)


@dataclass(frozen=True)
class Run:
    """One run of a comparison.

    :param name: Its label, or else its algorithm or its folder's name.
    :param config: Runs with the same name, env and config are seeds of one variant.
    :param folder: The run folder, if ``train`` or RL Zoo made the run.
    :param state: The run's state, such as ``finished``, if that is known.
    """

    path: Path
    env: str
    name: str
    config: dict[str, object] = field(default_factory=dict)
    folder: RunFolder | None = None
    state: str | None = None

    @classmethod
    def of_folder(cls, folder: RunFolder, label: str | None) -> "Run":
        """A run of ``train`` or of RL Zoo. Its name is ``label``, or else its own label, or else its algorithm."""
        settings = folder.settings
        algo = settings.algo
        if folder.zoo_arguments is not None:
            algo += " (RL Zoo)"
        elif settings.stock:
            algo += " (stock)"
        if settings.trained_agent or (folder.zoo_arguments or {}).get("trained_agent"):
            algo += " (continued)"
        own_label = {} if settings.label is None else {"label": settings.label}
        restart = {"schedules": "restarted"} if settings.restart_schedules else {}
        config = {**own_label, "algo": algo, **restart, **folder.written_config()}
        return cls(folder.path, settings.env, label or settings.label or algo, config, folder, state_of(folder))

    @classmethod
    def of_script(cls, path: Path, label: str | None) -> "Run":
        """A folder with Monitor files. Without a label, it is named for the nearest folder that is more than env and seed."""
        env = env_id_in(monitor_files(path)[0]) or UNKNOWN_ENV
        if label is not None:
            return cls(path, env, label)
        resolved = path.resolve()
        for each in (resolved, *resolved.parents):
            name = _SEED_IN_NAME.sub("", each.name.replace(env_file_name(env), "")).strip("-_ ")
            if name:
                return cls(path, env, name, {"in": os.path.relpath(each.parent)})
        return cls(path, env, str(path))

    @property
    def seed(self) -> int | None:
        """The run's seed, if that is known."""
        return None if self.folder is None else self.folder.settings.seed

    @property
    def is_unfinished(self) -> bool:
        """Whether the run is known not to have finished."""
        return self.state not in (None, "finished")


Finder = Callable[[Path, str | None], list[Run]]
"""Takes a path and its label, and returns the runs that the path holds."""


def trained_runs(path: Path, label: str | None) -> list[Run]:
    """The run folders in and below ``path``. Any other folder with models or logs is skipped with a warning."""
    return _found_runs(path, label, with_scripts=False)


def logged_runs(path: Path, label: str | None) -> list[Run]:
    """The same runs as ``trained_runs``, and also the other folders that hold Monitor files."""
    return _found_runs(path, label, with_scripts=True)


def _found_runs(path: Path, label: str | None, with_scripts: bool) -> list[Run]:
    runs = []
    for each in run_paths_below(path):
        try:
            runs.append(Run.of_folder(RunFolder.open(each), label))
        except InputError as error:
            if each == path:
                raise
            warnings.warn(f"{each} is skipped: {error}", stacklevel=1)
    for each in other_paths_below(path):
        if with_scripts and monitor_files(each):
            runs.append(Run.of_script(each, label))
        elif each != path:
            warnings.warn(f"{each} is no run folder, so it is skipped.", stacklevel=1)
    return runs


def collect_runs(paths: Sequence[Path], labels: Sequence[str] | None, finder: Finder, advice: str) -> list[Run]:
    """The runs in ``paths``, each once, with the label of the first path that holds it.

    :param advice: The end of the error message for paths that hold no run, which says what to pass instead.
    """
    if labels is not None and len(labels) != len(paths):
        raise InputError(f"--labels takes one label for each path, but there are {len(labels)} for {len(paths)}.")
    runs: dict[Path, Run] = {}
    empty = []
    for index, path in enumerate(paths):
        found = finder(path, None if labels is None else labels[index])
        if not found and not path.exists():
            raise InputError(f"{path} holds no run, since it does not exist. {nearest_path_hint(path) or advice}")
        if not found:
            empty.append(path)
        for run in found:
            runs.setdefault(run.path.resolve(), run)
    if not runs:
        raise InputError(f"{', '.join(map(str, empty))} {'holds' if len(empty) == 1 else 'hold'} no run. {advice}")
    for path in empty:
        warnings.warn(f"{path} holds no run, so it is skipped.", stacklevel=1)
    return _with_guessed_envs(list(runs.values()))


def _with_guessed_envs(runs: list[Run]) -> list[Run]:
    """If all runs that name their env share one, assign it to the others too. A Monitor file may not name its env."""
    known = {run.env for run in runs} - {UNKNOWN_ENV}
    if len(known) != 1:
        return runs
    (env,) = known
    return [replace(run, env=env) for run in runs]
