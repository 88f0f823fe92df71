"""Printing where a run's config comes from, so that no untuned default is used silently."""

import shlex
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from sb3_ext.core.errors import InputError
from sb3_ext.zoo.config import STOCK_SECTION, Config, is_other_version, shipped_config
from sb3_ext.zoo.yaml_file import read_mapping


def announce_origin(config: Config, algo: str, env_id: str) -> None:
    """Print the config's file and section. For an untuned default, also point to RL Zoo's section for the env, if any."""
    print(f"{algo} on {env_id} takes {_origin(config, algo, env_id)}", flush=True)


def _origin(config: Config, algo: str, env_id: str) -> str:
    if config.file is None:
        return str(config.source)
    is_shipped = config.file.parent == shipped_config(algo).parent
    file = f"the shipped {config.file.name}" if is_shipped else str(config.file)
    if config.section is None:
        return file
    section = f"the section {config.section!r} of {file}"
    if config.section not in ("default", STOCK_SECTION) or not is_shipped:
        return section
    return f"{section}, which is untuned for this env. {_rl_zoo_hint(algo, env_id)}".rstrip()


def _rl_zoo_hint(algo: str, env_id: str) -> str:
    path = _rl_zoo_config(algo)
    if path is None:
        return ""
    with suppress(InputError):
        sections = [str(name) for name in read_mapping(path)]
        if env_id in sections:
            return f"RL Zoo has a section for it: pass -conf {shlex.quote(str(path))}"
        others = [name for name in sections if is_other_version(name, env_id)]
        if others:
            return f"RL Zoo has a section for {others[-1]} that you could copy, in {path}"
    return ""


def _rl_zoo_config(algo: str) -> Path | None:
    """The installed RL Zoo's config for ``algo``. RL Zoo is not imported, since that would patch Gymnasium."""
    spec = find_spec("rl_zoo3")
    if spec is None or spec.origin is None:
        return None
    package = Path(spec.origin).parent
    # A wheel carries the folder inside the package, and a checkout beside it.
    paths = (folder / "hyperparams" / f"{algo}.yml" for folder in (package, package.parent))
    return next((path for path in paths if path.is_file()), None)
