"""Safe mode's check of a file: its pickles are read without running code, and SB3 gets a copy that is written from them."""

import base64
import io
import json
import pickle
import re
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch as th

from sb3_ext.core.errors import DamagedFileError, InputError
from sb3_ext.core.trust import UntrustedFileError, is_safe_mode
from sb3_ext.persistence.old_files import (
    FUNCTION_TYPE,
    SERIALIZED,
    as_gymnasium_space,
    is_old_schedule,
    is_pickled,
    modern_attributes,
)
from sb3_ext.persistence.safe_unpickling import repickle, unpickle_safely
from sb3_ext.persistence.stored_schedules import schedules_of_rl_zoo

SYSTEM_INFO = "system_info.txt"
_TEXT_MEMBERS = ("_stable_baselines3_version", SYSTEM_INFO)
_VARIABLES = ("pytorch_variables.pth", "tensors.pth")
# SB3 resolves a member's name as a dotted path of the model's attributes, so only a simple name is allowed, or the
# optimiser of one, or the optimiser of one of the policy's networks.
_WEIGHTS = re.compile(r"([a-z][a-z0-9_]*(\.optimizer)?|policy\.[a-z][a-z0-9_]*\.optimizer)\.pth")


class _Needs(list[str]):
    """Everything in a file that needs trust, collected so that one error can list it all."""

    @contextmanager
    def noting(self, where: str) -> Iterator[None]:
        try:
            yield
        except UntrustedFileError as error:
            self += [f"{need} (in {where})" for need in error.needs]


def attribute_of(name: str, key: str, entry: object) -> Any:
    """The value of the entry ``key`` of SB3's ``data``, read without running code. ``name`` is the file's, for errors."""
    if not is_pickled(entry):
        return entry
    content = base64.b64decode(entry[SERIALIZED])
    if entry.get(":type:") == FUNCTION_TYPE and is_old_schedule(content):
        rebuilt = modern_attributes({key: entry})  # It reads the numbers, and unpickles nothing.
        if key in rebuilt:
            return rebuilt[key]
    try:
        value = unpickle_safely(content, name)
    except UntrustedFileError as error:
        is_by_value = any(need.startswith("cloudpickle.") for need in error.needs)
        raise (UntrustedFileError(name, ["a pickled function"]) if is_by_value else error) from None
    return schedules_of_rl_zoo({key: entry}).get(key) or as_gymnasium_space(value)


def _vetted_entry(name: str, key: str, entry: object) -> object:
    # SB3 would hand an env's id to Gymnasium, which imports the module that it names.
    if key.startswith("__") or (key == "env" and entry is not None):
        raise UntrustedFileError(name, [f"the attribute {key}"])
    if not is_pickled(entry):
        return entry
    value = attribute_of(name, key, entry)
    # With the file's own label, the readers of old files would take the new pickle for an old one.
    label = {":type:": str(type(value)), "__module__": getattr(value, "__module__", None)}
    return label | {SERIALIZED: base64.b64encode(repickle(value, name)).decode()}


def _check_weights(name: str, member: str, content: bytes) -> None:
    if not _WEIGHTS.fullmatch(member):
        raise UntrustedFileError(name, ["weights for something other than a network or its optimiser"])
    try:
        weights = th.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        asked = re.findall(r"GLOBAL (\S+)", str(error))
        raise UntrustedFileError(name, asked or ["more than tensors"]) from None
    paths = [key for key in weights or () if not str(key).isidentifier() or str(key).startswith("__")]
    if member in _VARIABLES and paths:
        raise UntrustedFileError(name, [f"the attribute {path}" for path in paths])


def vetted_zip(name: str, content: bytes, plain_members: Collection[str], replaced: Collection[str] = ()) -> bytes:
    """A copy of a model's zip whose ``data`` is pickled anew, and whose weights are checked.

    :param plain_members: The members that the caller has read as plain data, which are copied unchanged.
    :param replaced: The entries of ``data`` that the user replaces, which are left unread.
    """
    needs = _Needs()
    copy = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as archive, zipfile.ZipFile(copy, "w") as vetted:
        data = {}
        # tensorboard_log may be a pickled Path, and a file must not choose where a later learn() writes.
        replaced = {*replaced, "tensorboard_log"}
        for key, entry in json.loads(archive.read("data")).items():
            with needs.noting(key):
                data[key] = None if key in replaced else _vetted_entry(name, key, entry)
        vetted.writestr("data", json.dumps(data))
        for member in dict.fromkeys(archive.namelist()):
            if member.endswith(".pth"):
                with needs.noting(member):
                    _check_weights(name, member, archive.read(member))
            if member.endswith(".pth") or member in (*_TEXT_MEMBERS, *plain_members):
                vetted.writestr(member, archive.read(member))
    if needs:
        raise UntrustedFileError(name, needs)
    return copy.getvalue()


def zips_within(value: object) -> Iterator[bytes]:
    """The model zips that are embedded in plain data, such as a team's partners."""
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 1:
        value = value.tobytes()
    if isinstance(value, bytes) and value.startswith(b"PK\x03\x04"):
        yield value
    elif isinstance(value, (dict, list, tuple)):
        for member in value.values() if isinstance(value, dict) else value:
            yield from zips_within(member)


def vetted_pickle(content: bytes, name: str) -> bytes:
    """``content``, or in safe mode its objects pickled anew."""
    if not is_safe_mode():
        return content
    try:
        return repickle(unpickle_safely(content, name), name)
    except InputError:
        raise
    except Exception as error:  # What pickle raises depends on which bytes are wrong.
        raise DamagedFileError(name, error) from error


def buffer_source(model: object, path: Path) -> str | Path | io.BufferedIOBase:
    """What to pass to the model's ``load_replay_buffer``. Our models vet the file, and need its path to find the blocks."""
    return path if hasattr(model, "_read_replay_buffer") else vetted_pickle_file(path)


def vetted_pickle_file(source: str | Path | io.BufferedIOBase) -> str | Path | io.BufferedIOBase:
    """Like ``vetted_pickle``, for a path or a file object as SB3's ``load_replay_buffer`` takes it."""
    if not is_safe_mode():
        return source
    if isinstance(source, io.IOBase):
        return io.BytesIO(vetted_pickle(source.read(), str(source)))
    path = Path(source) if Path(source).exists() else Path(f"{source}.pkl")
    return io.BytesIO(vetted_pickle(path.read_bytes(), str(path)))
