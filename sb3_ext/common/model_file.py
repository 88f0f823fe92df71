"""The model zip: SB3's members as SB3 writes them, and beside them a manifest of plain data."""

import io
import json
import os
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.save_util import open_path

from sb3_ext.base.algorithms import algorithm_name
from sb3_ext.common import plain_data
from sb3_ext.common.atomic import write_atomically
from sb3_ext.envs.preprocessing import Preprocessing, preprocessing_of

FORMAT_VERSION = 1
MANIFEST, ARRAYS = "sb3_ext/manifest.json", "sb3_ext/arrays.npz"
SAVED_PREPROCESSING = "_saved_preprocessing"
"""The attribute in which a model keeps its file's preprocessing while it has no env."""

ZipPath = str | os.PathLike[str] | io.BufferedIOBase


def model_preprocessing(model: BaseAlgorithm) -> Preprocessing:
    """What the model's observations go through: its env's wrappers now, or else those in its file."""
    return getattr(model, SAVED_PREPROCESSING, {}) if model.env is None else preprocessing_of(model.env)


def save_model(
    model: BaseAlgorithm, path: ZipPath, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None
) -> None:
    """Write any SB3 model, ours or not, to one complete zip. The arguments are those of SB3's ``save``."""
    name, is_stock = algorithm_name(type(model))
    manifest = {
        "format": FORMAT_VERSION,
        "algorithm": name,
        "stock": is_stock,
        "options": getattr(model, "_options", dict)(),
        "preprocessing": model_preprocessing(model),
        "state": getattr(model, "_own_state", dict)(),
    }
    content = io.BytesIO()
    BaseAlgorithm.save(model, content, [*(exclude or ()), SAVED_PREPROCESSING], include)
    with zipfile.ZipFile(content, "a") as archive:
        for member, encoded in zip((MANIFEST, ARRAYS), plain_data.encode(manifest), strict=True):
            archive.writestr(member, encoded)
    if isinstance(path, (str, os.PathLike)):
        write_atomically(Path(path) if Path(path).suffix else Path(f"{Path(path)}.zip"), content.getvalue())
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
    def read(cls, path: ZipPath) -> "ModelFile":
        """Read ``path``, or ``path`` with ``.zip`` added."""
        if isinstance(path, (str, os.PathLike)):
            name = str(path) if Path(path).is_file() or Path(path).suffix == ".zip" else f"{Path(path)}.zip"
            content = Path(name).read_bytes()
        else:
            file = open_path(path, "r")
            file.seek(0)
            name, content = str(path), file.read()
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                if (member := archive.testzip()) is not None:
                    raise zipfile.BadZipFile(f"{member} fails its checksum")
                return cls(name, content, _read_manifest(name, archive))
        except (zipfile.BadZipFile, EOFError, KeyError) as error:
            raise ValueError(
                f"Error: the file {name} wasn't a zip-file, or is truncated or damaged ({error}). Use another copy."
            ) from error

    def stock_data(self) -> dict[str, Any]:
        """SB3's ``data`` member, with its pickled entries left as text."""
        with zipfile.ZipFile(io.BytesIO(self.content)) as archive:
            return json.loads(archive.read("data"))


def _read_manifest(name: str, archive: zipfile.ZipFile) -> dict[str, Any]:
    if "data" not in archive.namelist():
        raise ValueError(f"{name} is a zip file, but holds no SB3 model. Pass a file that model.save() wrote.")
    if MANIFEST not in archive.namelist():
        return {}
    text = archive.read(MANIFEST)
    if (version := json.loads(text)["format"]) > FORMAT_VERSION:
        raise ValueError(
            f"{name} has format {version}, but this sb3_ext reads up to format {FORMAT_VERSION}. Upgrade sb3_ext."
        )
    return plain_data.decode(text, archive.read(ARRAYS))
