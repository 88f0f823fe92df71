"""What a model's zip holds, read without running anything from it."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from gymnasium import spaces

from sb3_ext.core.errors import InputError
from sb3_ext.core.trust import UntrustedFileError
from sb3_ext.persistence.checkpoint_trust import checkpoint_needs
from sb3_ext.persistence.loading import algorithm_by_attributes, algorithm_in
from sb3_ext.persistence.model_file import SPACE_ATTRIBUTES, ModelFile, ZipPath
from sb3_ext.persistence.vetting import attribute_of, zips_within

_MAX_DEPTH = 8


def _attribute(file: ModelFile, key: str) -> Any:
    """A saved attribute of the model, or ``None`` if it is missing or needs trust."""
    with suppress(Exception):  # A crafted pickle can raise any type of error.
        return attribute_of(file.name, key, file.stock_data().get(key))
    return None


def _needs_of(file: ModelFile, depth: int) -> Iterator[str]:
    try:
        file.vetted()
    except UntrustedFileError as error:
        yield from error.needs
    yield from (f"{need} (to resume)" for need in checkpoint_needs(file.manifest.get("training") or {}))
    carriers = [file.manifest.get("state"), file.manifest.get("options"), _attribute(file, "options")]
    for content in dict.fromkeys(zips_within(carriers)):
        if depth == _MAX_DEPTH:
            raise InputError(f"{file.name} holds models within models, more than {_MAX_DEPTH} deep.")
        yield from (f"{need} of a model inside" for need in _needs_of(ModelFile.read(io.BytesIO(content)), depth + 1))


def _algorithm_of(file: ModelFile) -> str | None:
    if file.manifest:
        return file.manifest.get("algorithm") or file.manifest.get("class")
    data = file.stock_data()
    try:
        return algorithm_in(file.vetted())
    except UntrustedFileError:  # The policy's class may be what needs trust, so go by the attributes' names alone.
        return algorithm_by_attributes(data)


def inspect_file(path: ZipPath) -> dict[str, Any]:
    """Summarise a model's zip as plain data and Gymnasium spaces. ``needs_trust`` lists what safe mode would refuse."""
    file = ModelFile.read(path)
    manifest = file.manifest
    with zipfile.ZipFile(io.BytesIO(file.content)) as archive:
        has_version = "_stable_baselines3_version" in archive.namelist()
        versions = {"stable-baselines3": archive.read("_stable_baselines3_version").decode()} if has_version else {}
    found_spaces = {key: _attribute(file, key) for key in SPACE_ATTRIBUTES}
    return {
        "algorithm": _algorithm_of(file),
        "env": (manifest.get("env_recipe") or {}).get("id") or (manifest.get("env") or {}).get("id"),
        **{key: space if isinstance(space, spaces.Space) else None for key, space in found_spaces.items()},
        "agents": list(manifest.get("options", {}).get("agents") or ()),
        "preprocessing": list(manifest.get("preprocessing", ())),
        "timesteps": file.stock_data().get("num_timesteps"),
        "is_checkpoint": manifest.get("training") is not None,
        "versions": versions | manifest.get("versions", {}) | (manifest.get("simulators") or {}),
        "needs_trust": list(_needs_of(file, 0)),
    }
