"""A run's folder, in RL Zoo's layout."""

import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from sb3_ext.base.errors import InputError
from sb3_ext.common.atomic import write_atomically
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


def env_file_name(env_id: str) -> str:
    """An env id as one harmless file name."""
    return re.sub(r"[^\w.+-]", "-", env_id).lstrip(".")


class RunFolder:
    """``<log folder>/<algo>/<env>_<n>/``."""

    def __init__(self, path: Path, settings: RunSettings) -> None:
        self.path, self.settings = path, settings
        name = env_file_name(settings.env)
        self.model = path / f"{name}.zip"
        self.config = path / name / "config.yml"
        self.normalizer = path / name / "vecnormalize.pkl"

    @classmethod
    def create(cls, log_folder: Path, settings: RunSettings, config: dict[str, Any], command: str) -> "RunFolder":
        """Make the next free folder, also when several runs start at once, and write down how the run was started."""
        parent, name = log_folder / settings.algo, env_file_name(settings.env)
        parent.mkdir(parents=True, exist_ok=True)
        taken = [int(match[1]) for path in parent.iterdir() if (match := re.fullmatch(rf"{re.escape(name)}_(\d+)", path.name))]
        number = max(taken, default=0) + 1
        while True:
            try:
                (parent / f"{name}_{number}").mkdir()
                break
            except FileExistsError:
                number += 1
        folder = cls(parent / f"{name}_{number}", settings)
        write_atomically(folder.config, dump_yaml(config))
        write_atomically(folder.config.with_name("command.txt"), f"{command}\n".encode())
        write_atomically(folder.config.with_name("args.yml"), dump_yaml(asdict(settings)))
        return folder

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """The folder of an earlier run."""
        found = sorted(path.glob("*/args.yml"))
        if len(found) != 1:
            raise InputError(f"{path} is not a run folder. Pass the one that train printed, such as logs/ppo/CartPole-v1_1.")
        saved = plain(read_mapping(found[0]))
        return cls(path, RunSettings(**{each.name: saved[each.name] for each in fields(RunSettings) if each.name in saved}))

    def count_training_episodes(self) -> int:
        """The episodes that the Monitor files list, below their two lines of header."""
        return sum(max(len(path.read_bytes().splitlines()) - 2, 0) for path in self.path.glob("*.monitor.csv"))
