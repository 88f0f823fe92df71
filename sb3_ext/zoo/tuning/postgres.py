"""What a study on a PostgreSQL server needs beyond Optuna's storage: a driver, and a lock that holds across hosts."""

import re
from types import TracebackType
from typing import Any
from urllib.parse import quote, unquote

import sqlalchemy

from sb3_ext.core.errors import InputError
from sb3_ext.envs.catalog import install_hint

_SCHEME = re.compile(r"postgres(ql)?(?P<driver>\+\w+)?://")
_LOCK_KEY = int.from_bytes(b"sb3_ext")
_LOCK_TIMEOUT = "120s"
# Give up on an unreachable server after about a minute. The operating system's own timeouts are hours.
_CONNECTION = {"connect_timeout": 10, "keepalives_idle": 20, "keepalives_interval": 10, "tcp_user_timeout": 60_000}


def is_postgres(storage: object) -> bool:
    """Whether ``storage`` is the URL of a PostgreSQL server."""
    return isinstance(storage, str) and _SCHEME.match(storage) is not None


def _quoted(login: re.Match[str]) -> str:
    return ":".join(quote(unquote(part), safe="") for part in login.groups()) + "@"


def engine_arguments(url: str) -> tuple[str, dict[str, Any]]:
    """The URL as SQLAlchemy takes it, and the arguments of its engine."""
    scheme: Any = _SCHEME.match(url)
    if scheme["driver"] in (None, "+psycopg"):
        try:
            import psycopg  # noqa: F401
        except ImportError as error:
            raise InputError(f"A PostgreSQL storage needs psycopg ({error}). {install_hint('postgres')}") from None
    # Unquoted, the part of a password after an @ would pass for the host, and appear in errors.
    rest = re.sub(r"([?&]\w*password=)([^&]*)", lambda found: found[1] + found[2].replace("@", "%40"), url[scheme.end() :])
    rest = re.sub(r"^([^:/]*):(.*)@", _quoted, rest)
    unset = {name: value for name, value in _CONNECTION.items() if f"{name}=" not in rest}
    driver = scheme["driver"] or "+psycopg"
    is_libpq = driver.startswith("+psycopg")
    return f"postgresql{driver}://{rest}", {"pool_pre_ping": True, "connect_args": unset if is_libpq else {}}


class AdvisoryLock:
    """A lock on the whole database, since it also guards the creation of Optuna's tables. It is freed if its holder dies."""

    def __init__(self, url: str) -> None:
        url, arguments = engine_arguments(url)
        self._engine = sqlalchemy.create_engine(url, **arguments)

    def __enter__(self) -> None:
        self._connection = self._engine.connect()
        # The server also ends a holder that hangs, so no host waits for ever.
        self._connection.execute(sqlalchemy.text(f"SET LOCAL idle_in_transaction_session_timeout = '{_LOCK_TIMEOUT}'"))
        self._connection.execute(sqlalchemy.select(sqlalchemy.func.pg_advisory_xact_lock(_LOCK_KEY)))

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        self._connection.close()
