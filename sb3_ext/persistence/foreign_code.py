"""Keeping another Python's bytecode from running.

SB3 pickles a lambda, or a class of the main script, with its bytecode. Another minor version of Python reads the same bytes as
other instructions, so it may crash or return a wrong value.
"""

import base64
import io
import re
import sys
import zipfile
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import NoReturn

from sb3_ext.core.errors import InputError
from sb3_ext.core.trust import UntrustedFileError
from sb3_ext.persistence.model_file import ModelFile
from sb3_ext.persistence.old_files import SERIALIZED, is_pickled
from sb3_ext.persistence.placeholder import Placeholder
from sb3_ext.persistence.stored_schedules import FUNCTION_PREFIX
from sb3_ext.persistence.vetting import SYSTEM_INFO, attribute_of

_THIS_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_NEEDED_TO_ACT = ("policy_class", "policy_kwargs", "agent_kwargs", "observation_space", "action_space")


class _ForeignCode(Placeholder):
    """Stands for another Python's function, and refuses to be called or saved."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.is_loading = False

    def __call__(self, *_: object, **__: object) -> float:
        if self.is_loading:  # Building an optimiser asks for a learning rate, which its saved state then replaces.
            return 0.0
        raise InputError(self._message)

    def __reduce__(self) -> NoReturn:
        raise InputError(self._message)


def _python_of(file: ModelFile) -> str | None:
    with zipfile.ZipFile(io.BytesIO(file.content)) as archive:
        system = archive.read(SYSTEM_INFO) if SYSTEM_INFO in archive.namelist() else b""
    found = re.search(rb"Python: (\d+\.\d+)", system)
    return None if found is None else found[1].decode()


def foreign_code_replacements(file: ModelFile, names: Container[str]) -> dict[str, object]:
    """``custom_objects`` for those of the entries ``names`` that hold another Python's bytecode."""
    python = _python_of(file)
    if python in (None, _THIS_PYTHON):
        return {}
    replacements = {}
    for name, entry in file.stock_data().items():
        if name not in names or not is_pickled(entry) or b"CodeType" not in base64.b64decode(entry[SERIALIZED]):
            continue
        try:
            replacements[name] = attribute_of(file.name, name, entry)  # It knows the classes that exported agents carry.
        except UntrustedFileError:
            setting = name.removeprefix(FUNCTION_PREFIX)
            message = (
                f"The {setting} of {file.name} holds code that Python {python} compiled, which Python {_THIS_PYTHON} cannot "
                f"run. Use Python {python}, or replace the entry: load(..., custom_objects={{{setting!r}: ...}})."
            )
            if name in _NEEDED_TO_ACT:
                raise InputError(message) from None
            replacements[name] = _ForeignCode(message)
    return replacements


@contextmanager
def placeholders_loading(replacements: Mapping[str, object]) -> Iterator[None]:
    """Within the block, a placeholder of a learning rate may be called, so that a model can be built to act."""
    placeholder = replacements.get("learning_rate")
    if not isinstance(placeholder, _ForeignCode):
        yield
        return
    placeholder.is_loading = True
    try:
        yield
    finally:
        placeholder.is_loading = False
