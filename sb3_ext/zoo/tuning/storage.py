"""Where a study and its results are kept."""

import json
import os
import re
import sqlite3
import warnings
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import filelock
import optuna
from optuna.storages.journal import JournalFileBackend
from sqlalchemy.exc import SQLAlchemyError

from sb3_ext.core.errors import InputError
from sb3_ext.system.passwords import without_password
from sb3_ext.zoo.run_folder import RunSettings, env_file_name
from sb3_ext.zoo.tuning import postgres

HEARTBEAT_SECONDS = 10
GRACE_SECONDS = 60
"""A trial whose heartbeat is this old is dead."""

_SQLITE = re.compile(r"sqlite(\+\w+)?:///")
_LONGEST_NAME = 100


@dataclass(frozen=True)
class StudyPlace:
    """A study's name, the folder for its results, and its storage: a file, or a server's URL."""

    name: str
    folder: Path
    storage: Path | str

    @classmethod
    def of(cls, log_folder: Path, settings: RunSettings, name: str | None, storage: str | None) -> "StudyPlace":
        """The study that the flags name. Any name, however odd, gets its own folder inside ``log_folder``."""
        name = name or env_file_name(settings.env)
        file_name = env_file_name(name)[:_LONGEST_NAME]
        if file_name != name:
            file_name += f"-{zlib.crc32(name.encode(errors='replace')):08x}"
        folder = log_folder / settings.algo / f"study_{file_name}"
        if storage is None:
            return cls(name, folder, folder / "study.db")
        if match := _SQLITE.match(storage):
            return cls(name, folder, Path(storage[match.end() :]))
        if re.match(r"(?i)postgres[\w+]*:(?!//)", storage):
            raise InputError("--storage must begin with postgresql:// to name a server. Add the slashes.")
        return cls(name, folder, storage if "://" in storage else Path(storage))

    def __str__(self) -> str:
        return f"the study {self.name!r} in {without_password(str(self.storage))}"

    @property
    def report(self) -> Path:
        """The path of the CSV table of all trials, which is where RL Zoo puts it."""
        return self.folder.with_name(f"report_{self.folder.name.removeprefix('study_')}.csv")

    def lock(self) -> AbstractContextManager[object]:
        """The lock to hold while counting trials and starting one, so that several commands keep to one budget."""
        if postgres.is_postgres(self.storage):
            return postgres.AdvisoryLock(str(self.storage))
        path = Path(f"{self.storage}.turn") if isinstance(self.storage, Path) else self.folder / ".turn"
        return filelock.FileLock(path)

    def check_storage(self) -> None:
        """Refuse an existing file that is not a database or a journal, before anything is written to it or beside it."""
        if not isinstance(self.storage, Path) or not self.storage.exists():
            return
        kind, magic = ("an Optuna journal", b'{"op_code"') if self.storage.suffix == ".log" else ("a database", b"SQLite")
        with self.storage.open("rb") as file:
            if not magic.startswith(file.read(len(magic))):
                raise InputError(f"{self.storage} is not {kind}. Pass another --storage.")

    def repair_journal(self) -> None:
        """Drop a journal's last record if a kill left it half written. The caller must hold the lock."""
        if isinstance(self.storage, Path) and self.storage.suffix == ".log" and self.storage.exists():
            content = self.storage.read_bytes()
            if not content.endswith(b"\n"):
                os.truncate(self.storage, content.rfind(b"\n") + 1)

    def open(self) -> optuna.storages.BaseStorage:
        """Connect, and create the storage if it is new."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
        warnings.filterwarnings("ignore", "Heartbeat of storage is supposed")  # Study.keep_alive records them.
        database = partial(optuna.storages.RDBStorage, heartbeat_interval=HEARTBEAT_SECONDS, grace_period=GRACE_SECONDS)
        if postgres.is_postgres(self.storage):
            return database(*postgres.engine_arguments(str(self.storage)))
        if isinstance(self.storage, str):
            return database(self.storage, engine_kwargs={"pool_pre_ping": True})
        self.storage.parent.mkdir(parents=True, exist_ok=True)
        if self.storage.suffix == ".log":
            return optuna.storages.JournalStorage(JournalFileBackend(str(self.storage)))
        # The path is not put into the URL, where a ? or a % in it would be misread.
        connect = partial(sqlite3.connect, self.storage.absolute(), timeout=GRACE_SECONDS, check_same_thread=False)
        return database("sqlite:///study", engine_kwargs={"creator": connect})

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """Turn the storage's own errors into a one-line ``InputError``."""
        try:
            yield
        except (SQLAlchemyError, optuna.exceptions.StorageInternalError, json.JSONDecodeError) as error:
            cause = getattr(error, "orig", None) or getattr(error.__cause__, "orig", None) or error
            raise InputError(f"Cannot use {self}: {without_password(str(cause).splitlines()[0])}. Check --storage.") from None
