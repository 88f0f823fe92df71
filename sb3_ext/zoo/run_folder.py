"""A run's folder, in RL Zoo's layout."""

import re
import secrets
import uuid
import warnings
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from sb3_ext.core.errors import DamagedFileError, InputError, nearest_path_hint
from sb3_ext.system.atomic import write_atomically
from sb3_ext.zoo.seeds import stream_seed
from sb3_ext.zoo.yaml_file import dump_yaml, plain, read_dumped, read_mapping

TRIAL_COMMAND = "sb3-ext tune"
"""The ``command.txt`` of a study's trial."""
MACHINE_SETTINGS = ("device", "num_threads", "env_workers", "env_python")
"""The ``RunSettings`` that may differ between the ranks of a run, and that may change when it is resumed."""


@dataclass(frozen=True)
class RunSettings:
    """What the command line says about a run, beside its config. The names are those of RL Zoo's ``args.yml``."""

    algo: str
    env: str
    seed: int
    independent_seed: bool = False
    """Whether ``stream_seed`` is derived from ``seed``. In runs of RL Zoo and of version 0.3.0, the two are equal."""
    label: str | None = None
    """The name of the variant that the run belongs to."""
    stock: bool = False
    vec_env: str = "dummy"
    env_python: str | None = None
    device: str = "auto"
    num_threads: int | Literal["auto"] = -1
    env_workers: int | Literal["auto"] | None = None
    n_jobs: int = 1
    """The number of runs that share this machine's cores."""
    gym_packages: list[str] = field(default_factory=list)
    tensorboard_log: str | None = None
    log_interval: int = -1
    eval_freq: int | None = None
    eval_episodes: int = 5
    n_eval_envs: int | None = None
    max_episode_steps: int | None = None
    save_freq: int | None = None
    keep_checkpoints: int | None = None
    deterministic_torch: bool = False
    trained_agent: str | None = None
    restart_schedules: bool = False
    save_replay_buffer: bool = False
    eval_env_kwargs: list[str] = field(default_factory=list)
    uuid: bool = False
    track: bool = False
    wandb_project_name: str = "sb3"
    wandb_entity: str | None = None
    wandb_group: str | None = None
    wandb_tags: list[str] = field(default_factory=list)

    @property
    def stream_seed(self) -> int:
        """The seed that the model and the envs get."""
        return stream_seed(self.seed) if self.independent_seed else self.seed

    @property
    def given_threads(self) -> int | None:
        """The number that ``--num-threads`` gives, or ``None`` if it is chosen automatically."""
        return self.num_threads if isinstance(self.num_threads, int) and self.num_threads > 0 else None


def env_file_name(env_id: str) -> str:
    """An env id as a safe file name."""
    return re.sub(r"[^\w.+-]", "-", env_id).lstrip(".")


def _numbered_runs(parent: Path, env_id: str) -> list[tuple[int, Path]]:
    pattern = rf"{re.escape(env_file_name(env_id))}_(\d+)(_[0-9a-f-]{{36}})?"
    return sorted((int(match[1]), path) for path in parent.glob("*") if (match := re.fullmatch(pattern, path.name)))


def runs_of(log_folder: Path, algo: str, env_id: str) -> list[Path]:
    """The folders of an algorithm's runs on an env, oldest first."""
    return [path for _, path in _numbered_runs(log_folder / algo, env_id)]


def find_run(log_folder: Path, algo: str, env_id: str, number: int) -> Path:
    """The run with this number. As in RL Zoo, 0 is the latest, and -1 is the algorithm's folder itself."""
    if number < 0:
        return log_folder / algo
    runs = _numbered_runs(log_folder / algo, env_id)
    matches = [path for each, path in runs if number in (0, each)]
    if not matches:
        others = f"Its runs are: {', '.join(str(each) for each, _ in runs)}." if runs else "Check -f, --algo and --env."
        raise InputError(f"{log_folder / algo} has no run {f'{number} ' if number else ''}of {env_id}. {others}")
    return matches[-1]


def is_run_folder(path: Path) -> bool:
    """Whether ``path`` is the folder of a run, ours or RL Zoo's."""
    return len(list(path.glob("*/args.yml"))) == 1


class RunFolder:
    """The paths of a run's files, in ``<log folder>/<algo>/<env>_<n>/``.

    :param zoo_arguments: The content of ``args.yml`` if RL Zoo wrote the folder, or else ``None``.
    """

    def __init__(self, path: Path, settings: RunSettings, zoo_arguments: dict[str, Any] | None = None) -> None:
        self.path = path
        self.settings = settings
        self.zoo_arguments = zoo_arguments
        name = env_file_name(settings.env)
        self.model = path / f"{name}.zip"
        self.best_model = path / "best_model.zip"
        self.config = path / name / "config.yml"
        self.normalizer = path / name / "vecnormalize.pkl"
        self.command = path / name / "command.txt"
        self.failure = path / name / "failure.txt"
        self.queue_ticket = path / name / "queued.json"
        self.job_mark = path / name / "job.txt"
        self.progress = path / "progress.csv"
        self.output = path / "output.txt"
        self.replay_buffer = path / "replay_buffer.pkl"

    @classmethod
    def create(cls, log_folder: Path, settings: RunSettings, config: dict[str, Any], command: str) -> "RunFolder":
        """Create the next numbered folder, with the run's config, command and settings.

        It is filled under a hidden name and then renamed, so it appears complete even when several runs start at once.
        """
        parent = log_folder / settings.algo
        name = env_file_name(settings.env)
        draft = cls(parent / f".{name}.{secrets.token_hex(4)}.partial", settings)
        write_atomically(draft.config, dump_yaml(config))
        write_atomically(draft.command, f"{command}\n".encode(errors="backslashreplace"))
        write_atomically(draft.config.with_name("args.yml"), dump_yaml(asdict(settings)))
        while True:
            number = max((number for number, _ in _numbered_runs(parent, settings.env)), default=0) + 1
            path = parent / (f"{name}_{number}_{uuid.uuid4()}" if settings.uuid else f"{name}_{number}")
            try:
                return cls(draft.path.rename(path), settings)
            except OSError:
                if not path.exists():
                    raise

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """Open the folder of an existing run, ours or RL Zoo's."""
        found = sorted(path.glob("*/args.yml"))
        if len(found) != 1:
            example = path.parent if any(path.parent.glob("*/args.yml")) else "logs/ppo/CartPole-v1_1"
            advice = nearest_path_hint(path) or f"Pass the one that train printed, such as {example}."
            raise InputError(f"{path} is not a run folder. {advice}")
        saved = read_dumped(found[0])
        if not (isinstance(saved.get("algo"), str) and isinstance(saved.get("env"), str) and "seed" in saved):
            raise InputError(f"{found[0]} does not name the run's algo, env and seed. Restore it from a copy.")
        if "stock" not in saved:
            settings = RunSettings(saved["algo"], saved["env"], saved["seed"], gym_packages=saved.get("gym_packages") or [])
            return cls(path, settings, saved)
        return cls(path, RunSettings(**{each.name: saved[each.name] for each in fields(RunSettings) if each.name in saved}))

    @classmethod
    def holding(cls, model: Path) -> "RunFolder | None":
        """The run in whose folder a zip lies, if any."""
        return cls.open(model.parent) if is_run_folder(model.parent) else None

    def moved_to(self, path: Path) -> "RunFolder":
        """The same run after its folder was renamed."""
        return RunFolder(path, self.settings, self.zoo_arguments)

    def written_config(self) -> dict[str, Any]:
        """The run's config as plain data, not validated. For a run of RL Zoo, ``env_kwargs`` is added from ``args.yml``."""
        written = plain(read_mapping(self.config, skip_objects=self.zoo_arguments is not None))
        if env_kwargs := (self.zoo_arguments or {}).get("env_kwargs"):
            written["env_kwargs"] = env_kwargs
        return written

    def is_finished(self) -> bool:
        """Whether the final model exists and is intact. A damaged one can be written again from the last checkpoint."""
        from sb3_ext.persistence.model_file import ModelFile  # Imported here, since listing runs must not import torch.

        try:
            return self.model.exists() and bool(ModelFile.read(self.model))
        except DamagedFileError:
            warnings.warn(f"{self.model} is truncated or damaged, so it will be written again.", stacklevel=1)
            return False

    def count_training_episodes(self) -> int:
        """The number of episodes in the Monitor files, each of which has two header lines."""
        return sum(max(len(path.read_bytes().splitlines()) - 2, 0) for path in self.path.glob("*.monitor.csv"))
