"""The model zip: SB3's members as SB3 writes them, and beside them a manifest of plain data."""

import copy
import io
import json
import os
import warnings
import zipfile
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import open_path

from sb3_ext.core import plain_data
from sb3_ext.core.checks import check_format
from sb3_ext.core.errors import DamagedFileError, InputError
from sb3_ext.core.registry import algorithm_name, entry_of
from sb3_ext.core.trust import is_safe_mode
from sb3_ext.core.versions import LIBRARIES, simulator_versions, versions_of
from sb3_ext.distributed.ranks import is_leader
from sb3_ext.envs.factory import recipe_of
from sb3_ext.envs.restoring import describe_env
from sb3_ext.envs.vec.preprocessing import Preprocessing, preprocessing_of
from sb3_ext.persistence.aliases import aliased_attributes
from sb3_ext.persistence.stored_schedules import (
    REPLACED_LR_SCHEDULE,
    replaced_lr_schedule,
    schedules_from_data,
    stored_schedules,
    with_agent_rates,
)
from sb3_ext.persistence.vetting import vetted_zip
from sb3_ext.system.archives import check_unpacked_size
from sb3_ext.system.atomic import write_atomically

FORMAT_VERSION = 1
MANIFEST = "sb3_ext/manifest.json"
ARRAYS = "sb3_ext/arrays.npz"
SAVED_ENV = "_saved_env"
"""The attribute in which a model that was loaded without an env keeps its file's ``ENV_ENTRIES``."""
ENV_ENTRIES = ("preprocessing", "env", "env_recipe", "simulators")
SPACE_ATTRIBUTES = ("observation_space", "action_space")

ZipPath = str | os.PathLike[str] | io.BufferedIOBase


def with_zip_suffix(path: Path) -> Path:
    """``path``, with ``.zip`` added if it has no suffix, as in SB3's ``save``."""
    return path if path.suffix else Path(f"{path}.zip")


def model_preprocessing(model: BaseAlgorithm) -> Preprocessing:
    """The preprocessing of the model's observations: by its env's wrappers, or without an env, as saved in its file."""
    return getattr(model, SAVED_ENV, {}).get("preprocessing", {}) if model.env is None else preprocessing_of(model.env)


def env_entries(model: BaseAlgorithm) -> dict[str, Any]:
    """The manifest's ``ENV_ENTRIES``, which describe the model's env."""
    if model.env is None:
        return getattr(model, SAVED_ENV, {entry: {} for entry in ENV_ENTRIES})
    description = describe_env(model.env)
    if "NormalizeObservation" in description.get("wrappers", ()):
        warnings.warn(
            "The statistics of Gymnasium's NormalizeObservation are not saved with a model. Use normalize=True instead.",
            stacklevel=1,
        )
    simulators = simulator_versions(description.get("package"))
    return {
        "preprocessing": preprocessing_of(model.env),
        "env": description,
        "env_recipe": recipe_of(model.env),
        "simulators": simulators,
    }


def save_model(
    model: BaseAlgorithm,
    path: ZipPath,
    exclude: Iterable[str] | None = None,
    include: Iterable[str] | None = None,
    *,
    training: dict[str, Any] | None = None,
) -> None:
    """Write any SB3 model, ours or not, to one complete zip. The arguments are those of SB3's ``save``.

    :param training: The state of the run, which makes the file a checkpoint.
    """
    if not is_leader(model) and isinstance(path, (str, os.PathLike)):
        return
    name, is_stock = algorithm_name(type(model))
    exclude = set(exclude or ())
    schedules = stored_schedules(model, exclude)
    aliased = aliased_attributes(model)
    manifest = {
        "format": FORMAT_VERSION,
        "algorithm": name,
        "stock": is_stock,
        "class": type(model).__name__,
        "adapts_spaces": not is_stock,
        "versions": versions_of(LIBRARIES),
        "options": getattr(model, "_options", dict)(),
        **schedules.manifest,
        "aliased": list(aliased),
        **env_entries(model),
        "state": getattr(model, "_own_state", dict)(),
        "training": training,
    }
    entry = entry_of(type(model))
    if entry is not None and entry.outside_module is not None:
        manifest["module"] = entry.outside_module  # Only to tell the user. Nothing is imported because a file names it.
    # Save a copy with unwrapped schedules and aliased classes. SB3's load() wraps the schedules again.
    stand_in = copy.copy(model)
    vars(stand_in).update(schedules.attributes, **aliased)
    if manifest["agent_schedules"]:
        of_agents = schedules_from_data(manifest["agent_schedules"])
        rates = {agent: schedule(model._current_progress_remaining) for agent, schedule in of_agents.items()}
        vars(stand_in)["agent_kwargs"] = with_agent_rates(vars(stand_in)["agent_kwargs"], rates)
    replacement = None if training is None else replaced_lr_schedule(model)
    if replacement is not None:
        vars(stand_in)[REPLACED_LR_SCHEDULE] = replacement
    content = io.BytesIO()
    BaseAlgorithm.save(stand_in, content, [*exclude, SAVED_ENV, "lr_schedule"], include)
    with zipfile.ZipFile(content, "a") as archive:
        manifest["members"] = archive.namelist()
        for member, encoded in zip((MANIFEST, ARRAYS), plain_data.encode(manifest), strict=True):
            archive.writestr(member, encoded)
    if isinstance(path, (str, os.PathLike)):
        write_atomically(with_zip_suffix(Path(path)), content.getvalue())
    else:
        open_path(path, "w").write(content.getvalue())


@dataclass(frozen=True)
class ModelFile:
    """A model zip in memory, checked for damage. Nothing in it has been unpickled yet."""

    name: str
    content: bytes
    manifest: dict[str, Any]
    """Empty if SB3 wrote the file."""

    @classmethod
    def read(cls, path: ZipPath, replaced: Collection[str] = ()) -> "ModelFile":
        """Read ``path``, or ``path`` with ``.zip`` added. In safe mode the result is ``vetted(replaced)``."""
        if isinstance(path, (str, os.PathLike)):
            name = str(path) if Path(path).is_file() or Path(path).suffix == ".zip" else f"{Path(path)}.zip"
            content = Path(name).read_bytes()
        else:
            file = open_path(path, "r")
            file.seek(0)
            name = str(path)
            content = file.read()
        try:
            check_unpacked_size(name, content)
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                _check_members(archive)
                model_file = cls(name, content, _read_manifest(name, archive, content))
        except InputError:
            raise
        except Exception as error:  # What zipfile raises depends on which bytes are wrong.
            raise DamagedFileError(name, error) from error
        return model_file.vetted(replaced) if is_safe_mode() else model_file

    def vetted(self, replaced: Collection[str] = ()) -> "ModelFile":
        """A copy of the file that SB3 can load without running any code from the original.

        :param replaced: Entries of SB3's ``data`` that are left unread, since the user replaces them.
        """
        try:
            return ModelFile(self.name, vetted_zip(self.name, self.content, (MANIFEST, ARRAYS), replaced), self.manifest)
        except InputError:
            raise
        except Exception as error:  # What pickle raises depends on which bytes are wrong.
            raise DamagedFileError(self.name, error) from error

    def stock_data(self) -> dict[str, Any]:
        """SB3's ``data`` member, with its pickled entries left as text."""
        with zipfile.ZipFile(io.BytesIO(self.content)) as archive:
            return json.loads(archive.read("data"))


def _check_members(archive: zipfile.ZipFile) -> None:
    for member in archive.infolist():
        # Reading checks the checksum, which does not cover the listed size. Torch seeks by that size.
        if len(archive.read(member)) != member.file_size:
            raise zipfile.BadZipFile(f"{member.filename} is shorter than listed")


def _read_manifest(name: str, archive: zipfile.ZipFile, content: bytes) -> dict[str, Any]:
    if MANIFEST not in archive.namelist() and MANIFEST.encode() in content:
        raise zipfile.BadZipFile(f"{MANIFEST} is missing")
    if "data" not in archive.namelist():
        # A file that was cut short can pass for one of the zips that torch stores inside it.
        raise zipfile.BadZipFile("it holds no SB3 model")
    if not isinstance(json.loads(archive.read("data")), dict):
        raise zipfile.BadZipFile("its member 'data' is not SB3's")
    if MANIFEST not in archive.namelist():
        return {}
    text = archive.read(MANIFEST)
    check_format(name, json.loads(text)["format"], FORMAT_VERSION)
    manifest = plain_data.decode(text, archive.read(ARRAYS))
    missing = set(manifest["members"]) - set(archive.namelist())  # Checksums do not cover the list of members.
    if missing:
        raise zipfile.BadZipFile(f"{min(missing)} is missing")
    return manifest
