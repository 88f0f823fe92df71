"""A run's config: one section of a YAML file, with overrides from the command line, validated."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sb3_ext.base.errors import InputError, nearest_hint
from sb3_ext.envs.catalog import is_atari
from sb3_ext.zoo.schema import interpret, key_types
from sb3_ext.zoo.values import parse_value
from sb3_ext.zoo.yaml_file import Section, parse_yaml, plain, read_mapping


@dataclass(frozen=True)
class Config:
    """Every value is valid, and nothing has been imported or run."""

    written: dict[str, Any]
    """As the user wrote it: plain data, which trains the same run again."""
    values: dict[str, Any]
    """What that stands for."""


def shipped_config(algo: str) -> Path:
    """The file of configs that comes with the package."""
    package = Path(__file__).parents[1]
    # A wheel carries the folder inside the package, and a checkout beside it.
    folder = package / "zoo_configs" if (package / "zoo_configs").is_dir() else package.parent / "zoo_configs"
    return folder / f"{algo}.yml"


def read_config(path: Path, algorithm: type, env_id: str, overrides: Mapping[str, Any] | None = None) -> Config:
    """The section of ``path`` for ``env_id``, or else its ``atari`` or ``default`` one. A run's own config is one section."""
    section = _choose_section(read_mapping(path), path, env_id)
    entries = {key: (value, f"{path}:{section.lines[key]}") for key, value in section.items()}
    entries |= {key: (value, "command line") for key, value in (overrides or {}).items()}
    types, values = key_types(algorithm), {}
    for key, (value, where) in entries.items():
        if key not in types:
            raise InputError(f"{where}: {algorithm.__name__} has no setting {key!r}. {nearest_hint(key, types)}")
        try:
            values[key] = interpret(key, value, types[key])
        except (TypeError, ValueError) as error:
            raise InputError(f"{where}: {key} {error}") from None
    if "n_timesteps" not in values:
        raise InputError(f"{path}: the section for {env_id} has no n_timesteps. Add it, or pass -n.")
    if values.get("noise_type") and "noise_std" not in values:
        raise InputError(f"{entries['noise_type'][1]}: noise_type needs a noise_std. Add one, such as 0.1.")
    return Config({key: plain(value) for key, (value, _) in entries.items()}, values)


def _choose_section(file: Section, path: Path, env_id: str) -> Section:
    if "n_timesteps" in file:
        return file
    if env_id not in file:
        for name in file:
            if str(name).lower() == env_id.lower():
                raise InputError(
                    f"{path}:{file.lines[name]}: the section {name!r} differs from {env_id!r} in case. Rename it."
                )
    for name in (env_id, *(["atari"] if is_atari(env_id) else []), "default"):
        if name in file:
            if not isinstance(file[name], Section):
                raise InputError(f"{path}:{file.lines[name]}: the section {name!r} needs indented `key: value` lines.")
            return file[name]
    raise InputError(f"{path}: has no section for {env_id!r}, and no 'default'. {nearest_hint(env_id, map(str, file))}")


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Command-line ``key:value`` pairs as plain data. A value is Python-style or YAML, and a bare word is text."""
    values = {}
    for assignment in assignments:
        key, colon, text = assignment.partition(":")
        if not key or not colon:
            raise InputError(f"command line: {assignment!r} is not of the form key:value, as in learning_rate:3e-4.")
        try:
            values[key] = parse_value(text)
            json.dumps(values[key])
        except TypeError:  # It names classes, so it is kept as it was written.
            values[key] = text
        except ValueError as error:
            if "(" in text:
                raise InputError(f"command line: {key} {error}") from None
            values[key] = plain(parse_yaml(text, f"command line: {key}"))
    return values
