"""A guard against zip bombs: a zip or an ``.npz`` that would unpack to far more than its own size."""

import io
import zipfile
from pathlib import Path

from sb3_ext.core.errors import InputError

ALWAYS_UNPACKED = 256_000_000
"""An archive may unpack to this many bytes, or to ``MOST_EXPANSION`` times its own size if that is more."""
MOST_EXPANSION = 200
_NESTED_ARCHIVES = (".npz", ".pth")


def check_unpacked_size(name: object, source: Path | bytes) -> None:
    """Raise an ``InputError`` if the archive would unpack to more than the limit.

    The sizes that the archive states can be trusted, since ``zipfile`` never unpacks more than those.

    :param name: The archive's name in the error message.
    """
    size = len(source) if isinstance(source, bytes) else source.stat().st_size
    limit = max(ALWAYS_UNPACKED, MOST_EXPANSION * size)
    with zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source) as archive:
        unpacked = _stated_size(archive)
        if unpacked <= limit:
            unpacked += _growth_of_nested(archive)
    if unpacked > limit:
        raise InputError(
            f"{name} would unpack from {size / 1e6:,.1f} MB to {unpacked / 1e6:,.0f} MB. The limit is "
            f"{ALWAYS_UNPACKED // 10**6} MB or {MOST_EXPANSION} times the file's size. If you trust it, "
            "store it without compression."
        )


def _stated_size(archive: zipfile.ZipFile) -> int:
    """The members' total unpacked size. An uncompressed member whose two sizes differ is damaged, and left to the reader."""
    members = archive.infolist()
    return sum(
        each.file_size for each in members if each.compress_type != zipfile.ZIP_STORED or each.file_size == each.compress_size
    )


def _growth_of_nested(archive: zipfile.ZipFile) -> int:
    growth = 0
    for member in archive.infolist():
        if not member.filename.endswith(_NESTED_ARCHIVES):
            continue
        content = io.BytesIO(archive.read(member))
        if zipfile.is_zipfile(content):
            with zipfile.ZipFile(content) as nested:
                growth += max(_stated_size(nested) - member.file_size, 0)
    return growth
