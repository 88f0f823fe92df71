"""Pins the version that is imported, in ``tests/fixtures/release-<version>``. What is there already is never rewritten."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch as th

import sb3_ext
from tests.release import FIXTURES, api, commands, configs, models, outputs, unfinished, write_yaml


def in_scratch_folder(describe: Callable[[Path], Any]) -> Any:
    with TemporaryDirectory() as scratch:
        return describe(Path(scratch))


def attributes() -> dict[str, list[str]]:
    return {label: api.offered_attributes(label, example) for label, example in api.example_objects().items()}


def envs() -> dict[str, Any]:
    return {
        "built": {env_id: api.describe_env(env_id) for env_id in api.env_ids()},
        "without simulator": list(api.ABSENT_SIMULATORS),
    }


def log_keys() -> dict[str, list[str]]:
    return {name: in_scratch_folder(partial(outputs.log_keys, name)) for name in outputs.RUNS}


DESCRIPTIONS = {
    "names.yml": partial(api.describe_names, api.offered_members),
    "attributes.yml": attributes,
    "envs.yml": envs,
    "commands.yml": commands.describe_commands,
    "package.yml": commands.describe_package,
    "log_keys.yml": log_keys,
    "json.yml": partial(in_scratch_folder, outputs.describe_json),
    "run_files.yml": partial(in_scratch_folder, outputs.describe_run_files),
    "study_files.yml": partial(in_scratch_folder, outputs.describe_study_files),
}
FOLDERS = {
    "configs": configs.write_configs,
    "embedding": models.write_embedding_files,
    "exported": models.write_exported_agents,
    "unfinished": unfinished.write_unfinished_runs,
}


def pin_release() -> None:
    th.set_num_threads(1)
    release = FIXTURES / f"release-{sb3_ext.__version__}"
    release.mkdir(exist_ok=True)
    for name, describe in DESCRIPTIONS.items():
        if not (release / name).exists():
            write_yaml(release / name, describe())
    for name, write in FOLDERS.items():
        if not (release / name).exists():
            write(release / name)
    print(f"Pinned {Path(sb3_ext.__file__).parent} in {release}")


if __name__ == "__main__":
    pin_release()
