"""Connection settings for SQLite and PostgreSQL."""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from sqlalchemy import URL, Dialect, Engine, create_engine, event, make_url
from sqlalchemy.engine import ExceptionContext

from workshed.store import driver, readers
from workshed.store.sqlite_file import BUSY_TIMEOUT_MS

SQLITE_PRAGMAS = (f"busy_timeout={BUSY_TIMEOUT_MS}", "journal_mode=WAL", "synchronous=FULL", "secure_delete=ON")
# Defaults, which the URL's query overrides. None sets session state, so all of them work through a pooler.
POSTGRESQL_PARAMETERS = {
    "application_name": "workshed",
    "connect_timeout": 5,
    "target_session_attrs": "read-write",
    # A primary that vanishes without closing its connections is detected in about 10 seconds.
    "keepalives_idle": 4,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    "tcp_user_timeout": 10_000,
}

_postgresql_connections: WeakSet[Any] = WeakSet()


def create_database_engine(location: str | Path) -> Engine:
    """Create the engine for a SQLite file or a URL. No connection is opened yet."""
    url = make_url(location) if isinstance(location, str) else URL.create("sqlite", database=str(location))
    options: dict[str, Any] = {"pool_size": readers.THREAD_COUNT + 1, "hide_parameters": True}
    if url.get_backend_name() not in ("postgresql", "postgres"):
        engine = create_engine(url, paramstyle="named", **options)
        event.listen(engine, "connect", _set_pragmas)
        return engine
    engine = create_engine(
        url.set(drivername="postgresql+psycopg"),
        connect_args={name: value for name, value in POSTGRESQL_PARAMETERS.items() if name not in url.query},
        # A read is one statement, and writes begin their own transactions. The driver's would cost round trips.
        isolation_level="AUTOCOMMIT",
        **options,
    )
    event.listen(engine, "do_connect", _connect_to_primary)
    event.listen(engine, "handle_error", _disconnect_if_read_only)
    return engine


def abort_connections(engine: Engine) -> None:
    """Shut down this process's sockets to PostgreSQL, so that a thread that is blocked on one gets an error."""
    for connection in list(_postgresql_connections):
        with (
            suppress(OSError, engine.dialect.loaded_dbapi.Error),
            socket.socket(fileno=os.dup(connection.fileno())) as duplicate,
        ):
            duplicate.shutdown(socket.SHUT_RDWR)


def _set_pragmas(connection: Any, _: Any) -> None:
    for pragma in SQLITE_PRAGMAS:
        connection.execute(f"PRAGMA {pragma}")


def _connect_to_primary(dialect: Dialect, _: Any, arguments: Any, parameters: dict[str, Any]) -> Any:
    """Connect to a writable PostgreSQL server, and disable prepared statements behind a pooler."""
    dbapi = dialect.loaded_dbapi
    try:
        connection = dbapi.connect(*arguments, **parameters)
        _postgresql_connections.add(connection)
    except dbapi.OperationalError as error:
        if "session is read-only" not in str(error):
            raise
        # PgBouncer still reports a standby after its promotion, so only a query is reliable.
        connection = dbapi.connect(*arguments, **parameters | {"target_session_attrs": "any"})
        _postgresql_connections.add(connection)
        if connection.execute("SHOW transaction_read_only").fetchone()[0] == "on":
            connection.close()
            raise
    # Prepared statements belong to a server session. A pooler switches sessions, and so reports a pid of its own.
    if connection.execute("SELECT pg_backend_pid()").fetchone()[0] != connection.info.backend_pid:
        connection.prepare_threshold = None
    connection.rollback()
    return connection


def _disconnect_if_read_only(context: ExceptionContext) -> None:
    if driver.is_read_only(context.original_exception):
        context.is_disconnect = True
