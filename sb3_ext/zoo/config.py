"""A run's config: one section of a YAML file, with overrides from the command line, validated."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sb3_ext.core.built_in import BUILT_IN
from sb3_ext.core.errors import InputError, nearest_hint
from sb3_ext.core.registry import algorithm_name, entry_named
from sb3_ext.envs.catalog import is_atari
from sb3_ext.zoo.schema import interpret_for, key_types
from sb3_ext.zoo.search_space import SEARCH_SPACE, parse_dimension
from sb3_ext.zoo.values import parse_value
from sb3_ext.zoo.yaml_file import Section, parse_yaml, plain, read_mapping

STOCK_SECTION = "stock"
"""In a shipped file whose ``default`` section is the fast recipe, the section with SB3's own settings."""
STOCK_HINDSIGHT_SECTION = "stock_hindsight"
"""Replaces ``STOCK_SECTION`` for the envs whose sections use HER."""

Entries = dict[Any, tuple[Any, str]]
"""Each key's value, and where it was written, such as ``file:line``, for error messages."""


@dataclass(frozen=True)
class Config:
    """A validated config. Nothing that it names has been imported or run."""

    written: dict[str, Any]
    """The values as the user wrote them: plain data, which trains the same run again."""
    values: dict[str, Any]
    """The Python values that they stand for, such as schedules and ``Import``s."""
    search_space: dict[str, Any] = field(default_factory=dict)
    """The config's changes to the search space of ``tune``. Training ignores them."""
    file: Path | None = None
    section: str | None = None
    """The section of ``file`` that was read, or ``None`` if the file has no sections."""
    source: str | None = None
    """A description of where the config comes from, if not from a file."""

    def with_whole_numbers(self) -> dict[str, Any]:
        """``written``, with ``100000`` for ``1e5`` where a count is meant."""
        return self.written | {key: value for key, value in self.values.items() if type(value) is int}


def shipped_config(algo: str) -> Path:
    """The path of the algorithm's YAML config that comes with the package."""
    package = Path(__file__).parents[1]
    # A wheel carries the folder inside the package, and a checkout beside it.
    folder = package / "zoo_configs" if (package / "zoo_configs").is_dir() else package.parent / "zoo_configs"
    return folder / f"{algo}.yml"


def config_path(given: Path | None, algo: str) -> Path | None:
    """The file that ``-conf`` names, or else the algorithm's own. ``None`` if its registry entry holds the config itself."""
    if given is not None:
        return given_config_path(given)
    config = entry_named(algo).config
    if config is None:
        return shipped_config(algo)
    return config if isinstance(config, Path) else None


def given_config_path(given: Path) -> Path:
    """The file that ``-conf`` names. A bare name that is not in the working folder may be that of a shipped variant."""
    shipped = shipped_config(given.stem).with_name(given.name) if given.name else given
    is_variant = len(given.parts) == 1 and given.stem not in BUILT_IN and shipped.exists()
    return shipped if is_variant and not given.exists() else given


def read_config(
    path: Path | None,
    algorithm: type,
    env_id: str,
    overrides: Mapping[str, Any] | None = None,
    *,
    can_normalize: bool = True,
) -> Config:
    """Read and validate the section for ``env_id``, or else that of its family, or else ``default``.

    :param path: A YAML file, or ``None`` for the config in the algorithm's registry entry. A file with ``n_timesteps`` at its
        top level, such as a run's ``config.yml``, is a single section.
    :param overrides: Values that replace the section's.
    :param can_normalize: False if the run continues from a model that was trained on raw observations.
    """
    if path is None:
        return _registered_config(algorithm, overrides or {})
    file = read_mapping(path)
    section = _choose_section(file, path, env_id)
    name, is_stock = algorithm_name(algorithm)
    if name and section and path == shipped_config(name):
        has_hindsight = file[section].get("replay_buffer_class") == "HerReplayBuffer"
        if is_stock and _mistakes_in_section(file[section], path, algorithm):
            section = "default"  # The env's own section needs our class.
        is_recipe = STOCK_SECTION in file and "normalize" in file[section]
        if is_recipe and (is_stock or not can_normalize or _rules_out_recipe(overrides or {})):
            section = STOCK_HINDSIGHT_SECTION if has_hindsight else STOCK_SECTION
    entries = _section_entries(file if section is None else file[section], path)
    config = _validated(entries | _data_entries(overrides or {}, "command line"), algorithm)
    if "n_timesteps" not in config.values:
        raise InputError(f"{path}: the section for {env_id} has no n_timesteps. Add it, or pass -n.")
    return replace(config, file=path, section=section)


def _rules_out_recipe(overrides: Mapping[str, Any]) -> bool:
    """The fast recipe normalises observations and has several envs, which rules out a CNN and a ``train_freq`` in episodes."""
    return "Cnn" in str(overrides.get("policy")) or "episode" in str(overrides.get("train_freq"))


def _registered_config(algorithm: type, overrides: Mapping[str, object]) -> Config:
    entry = entry_named(str(algorithm_name(algorithm)[0]))
    assert isinstance(entry.config, Mapping)
    entries = _data_entries(entry.config, f"the registered config of {entry.name}")
    config = _validated(entries | _data_entries(overrides, "command line"), algorithm)
    if "n_timesteps" not in config.values:
        raise InputError(f"{entry.name} is registered without an n_timesteps. Pass -n, or a config as -conf.")
    return replace(config, source="its registered config")


def read_env_settings(path: Path, env_id: str) -> dict[str, Any]:
    """The section that ``read_config`` would choose, as it is written and not yet validated."""
    file = read_mapping(path)
    section = _choose_section(file, path, env_id)
    return plain(file if section is None else file[section])


def config_from(written: Mapping[str, Any], algorithm: type, where: str) -> Config:
    """A config from plain data that no file holds. ``where`` names it in errors."""
    return replace(_validated(_data_entries(written, where), algorithm), source=where)


def mistakes_in(path: Path, algorithm: type) -> list[str]:
    """A message for each mistake in any section of a file. A mistake that sections share through an anchor is listed once."""
    file = read_mapping(path)
    mistakes = []
    for name, section in [(None, file)] if "n_timesteps" in file else file.items():
        if isinstance(section, Section):
            mistakes += _mistakes_in_section(section, path, algorithm)
        else:
            mistakes.append(_not_a_section(file, path, name))
    return list(dict.fromkeys(mistakes))


def _mistakes_in_section(section: Section, path: Path, algorithm: type) -> list[str]:
    _, mistakes = _interpreted(_section_entries(section, path), algorithm)
    return mistakes


def _section_entries(section: Section, path: Path) -> Entries:
    entries = {key: (value, f"{path}:{section.lines[key]}") for key, value in section.items()}
    space = section.get(SEARCH_SPACE)
    if isinstance(space, Section):  # Each dimension has a line of its own.
        del entries[SEARCH_SPACE]
        entries |= {(SEARCH_SPACE, name): entry for name, entry in _section_entries(space, path).items()}
    return entries


def _data_entries(written: Mapping[str, Any], where: str) -> Entries:
    entries: Entries = {key: (value, where) for key, value in written.items()}
    space = written.get(SEARCH_SPACE)
    if isinstance(space, dict):
        del entries[SEARCH_SPACE]
        entries |= {(SEARCH_SPACE, name): (dimension, where) for name, dimension in space.items()}
    return entries


def _validated(entries: Entries, algorithm: type) -> Config:
    config, mistakes = _interpreted(entries, algorithm)
    if mistakes:
        raise InputError(mistakes[0])
    return config


def _interpreted(entries: Entries, algorithm: type) -> tuple[Config, list[str]]:
    types = key_types(algorithm)
    config = Config({}, {})
    mistakes = []
    # The policy comes first, since it decides what policy_kwargs may hold.
    for key, (value, where) in sorted(entries.items(), key=lambda entry: entry[0] != "policy"):
        try:
            if isinstance(key, tuple):
                config.search_space[key[1]] = parse_dimension(key[1], plain(value), algorithm, config.values.get("policy"))
            elif key in types:
                config.values[key] = interpret_for(algorithm, key, value, config.values.get("policy"))
            elif key == SEARCH_SPACE:
                raise ValueError("needs indented `setting: [choices]` lines.")
            else:
                hint = nearest_hint(key, [*types, SEARCH_SPACE])
                mistakes.append(f"{where}: {algorithm.__name__} has no setting {key!r}. {hint}")
        except (TypeError, ValueError) as error:
            mistakes.append(f"{where}: {key[0] if isinstance(key, tuple) else key} {error}")
    if config.values.get("noise_type") and "noise_std" not in entries:
        mistakes.append(f"{entries['noise_type'][1]}: noise_type needs a noise_std. Add one, such as 0.1.")
    config.written.update({key: plain(value) for key, (value, _) in entries.items() if key in config.values})
    return config, mistakes


def _not_a_section(file: Section, path: Path, name: Any) -> str:
    return f"{path}:{file.lines[name]}: the section {name!r} needs indented `key: value` lines."


def _choose_section(file: Section, path: Path, env_id: str) -> str | None:
    """The section's name, or ``None`` if the whole file is one."""
    if "n_timesteps" in file:
        return None
    for name in () if env_id in file else file:
        if str(name).lower() == env_id.lower():
            raise InputError(f"{path}:{file.lines[name]}: the section {name!r} differs from {env_id!r} in case. Rename it.")
    families = ["atari"] if is_atari(env_id) else []
    if env_id.startswith("assistive_gym/"):
        families = ["assistive_gym"] if env_id.endswith("-v0") else ["assistive_gym-v1", "assistive_gym"]
    for name in (env_id, *families, "default"):
        if name not in file:
            continue
        if not isinstance(file[name], Section):
            raise InputError(_not_a_section(file, path, name))
        other = next((each for each in file if is_other_version(str(each), env_id)), None)
        if name == "default" and other:
            warnings.warn(f"{path} has a section for {other} but none for {env_id}, so 'default' is used.", stacklevel=1)
        return name
    raise InputError(f"{path}: has no section for {env_id!r}, and no 'default'. {nearest_hint(env_id, map(str, file))}")


def is_other_version(name: str, env_id: str) -> bool:
    """Whether a section's name differs from the env's id in its version alone."""
    return name != env_id and re.sub(r"-v\d+$", "", name) == re.sub(r"-v\d+$", "", env_id)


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
        except TypeError:  # The value holds classes, which are not plain data, so its text is kept.
            values[key] = text
        except ValueError as error:
            if "(" in text:
                raise InputError(f"command line: {key} {error}") from None
            values[key] = plain(parse_yaml(text, f"command line: {key}"))
    return values
