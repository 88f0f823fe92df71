"""A run's folder, in RL Zoo's layout."""

import re
import secrets
import warnings
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from sb3_ext.base.errors import InputError
from sb3_ext.common.atomic import write_atomically
from sb3_ext.common.model_file import DamagedFileError, ModelFile
from sb3_ext.zoo.yaml_file import dump_yaml, plain, read_mapping


@dataclass(frozen=True)
class RunSettings:
    """What the command line says about a run, beside its config. The names are those of RL Zoo's ``args.yml``."""

    algo: str
    env: str
    seed: int
    stock: bool = False
    vec_env: str = "dummy"
    device: str = "auto"
    num_threads: int = -1
    gym_packages: list[str] = field(default_factory=list)
    tensorboard_log: str | None = None
    log_interval: int = -1
    eval_freq: int | None = None
    eval_episodes: int = 5
    n_eval_envs: int | None = None
    save_freq: int | None = None
    keep_checkpoints: int | None = None
    deterministic_torch: bool = False


def env_file_name(env_id: str) -> str:
    """An env id as one harmless file name."""
    return re.sub(r"[^\w.+-]", "-", env_id).lstrip(".")


class RunFolder:
    """``<log folder>/<algo>/<env>_<n>/``."""

    def __init__(self, path: Path, settings: RunSettings) -> None:
        self.path, self.settings = path, settings
        name = env_file_name(settings.env)
        self.model = path / f"{name}.zip"
        self.best_model = path / "best_model.zip"
        self.config = path / name / "config.yml"
        self.normalizer = path / name / "vecnormalize.pkl"

    @classmethod
    def create(cls, log_folder: Path, settings: RunSettings, config: dict[str, Any], command: str) -> "RunFolder":
        """Make the next free folder, with how the run was started. It appears whole, also when several runs start at once."""
        parent, name = log_folder / settings.algo, env_file_name(settings.env)
        draft = cls(parent / f".{name}.{secrets.token_hex(4)}.partial", settings)
        write_atomically(draft.config, dump_yaml(config))
        write_atomically(draft.config.with_name("command.txt"), f"{command}\n".encode(errors="backslashreplace"))
        write_atomically(draft.config.with_name("args.yml"), dump_yaml(asdict(settings)))
        while True:
            names = (re.fullmatch(rf"{re.escape(name)}_(\d+)", path.name) for path in parent.iterdir())
            path = parent / f"{name}_{max((int(match[1]) for match in names if match), default=0) + 1}"
            try:
                return cls(draft.path.rename(path), settings)
            except OSError:
                if not path.exists():
                    raise

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """The folder of an earlier run."""
        found = sorted(path.glob("*/args.yml"))
        if len(found) != 1:
            raise InputError(f"{path} is not a run folder. Pass the one that train printed, such as logs/ppo/CartPole-v1_1.")
        saved = plain(read_mapping(found[0]))
        return cls(path, RunSettings(**{each.name: saved[each.name] for each in fields(RunSettings) if each.name in saved}))

    def is_finished(self) -> bool:
        """Whether the final model is there and whole. A damaged one can be written again from the last checkpoint."""
        try:
            return self.model.exists() and bool(ModelFile.read(self.model))
        except DamagedFileError:
            warnings.warn(f"{self.model} is truncated or damaged, so it will be written again.", stacklevel=1)
            return False

    def count_training_episodes(self) -> int:
        """The episodes that the Monitor files list, below their two lines of header."""
        return sum(max(len(path.read_bytes().splitlines()) - 2, 0) for path in self.path.glob("*.monitor.csv"))
