"""Sends batches of writes directly to the DBAPI driver, so that they can be pipelined.

SQLAlchemy still compiles each statement and converts its parameters, but it would wait for each statement's result.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Any

from sqlalchemy import Connection, Dialect, UpdateBase
from sqlalchemy.exc import DBAPIError

Rows = Sequence[dict[str, Any]]


def send_statements(connection: Connection, statements: Sequence[tuple[UpdateBase, Rows]], commits: bool) -> list[int]:
    """Begin a transaction, execute each statement once for each of its rows, and return the statements' row counts.

    On PostgreSQL this is one round trip, which includes the commit if `commits` is set.
    """
    driver: Any = connection.connection.driver_connection
    is_pipelined = connection.dialect.name == "postgresql"
    cursors = [driver.cursor() for _ in statements]
    with _translate_errors(connection), driver.pipeline() if is_pipelined else nullcontext():
        driver.execute("BEGIN" if is_pipelined else "BEGIN IMMEDIATE")
        if is_pipelined and not commits:
            # A replica that is paused within a transaction must not retain its locks.
            driver.execute("SET LOCAL idle_in_transaction_session_timeout = '10s'")
        for cursor, (statement, rows) in zip(cursors, statements, strict=True):
            sql, bind_row = _compile_statement(connection.dialect, statement, tuple(rows[0]))
            cursor.executemany(sql, [bind_row(row) for row in rows])
        if commits:
            driver.execute("COMMIT")
    return [cursor.rowcount for cursor in cursors]


def is_read_only(error: BaseException) -> bool:
    """Return True if PostgreSQL refused a write because the server is not the primary, as after a failover."""
    return getattr(error, "sqlstate", None) == "25006"


@lru_cache(maxsize=64)
def _compile_statement(
    dialect: Dialect, statement: UpdateBase, column_names: tuple[str, ...]
) -> tuple[str, Callable[[dict[str, Any]], Mapping[str, Any]]]:
    """Return the SQL, and a function that converts a row to its parameters with their types' bind processors.

    The cache key is the statement's identity, so a frequent statement should be built once.
    """
    compiled = statement.compile(dialect=dialect, column_keys=list(column_names))
    processors = {
        compiled.escaped_bind_names.get(name, name): processor
        for parameter, name in compiled.bind_names.items()
        if (processor := parameter.type.dialect_impl(dialect).bind_processor(dialect))
    }

    def bind_row(row: dict[str, Any]) -> Mapping[str, Any]:
        parameters = compiled.construct_params(row)
        for name, processor in processors.items():
            parameters[name] = processor(parameters[name])
        return parameters

    return compiled.string, bind_row


@contextmanager
def _translate_errors(connection: Connection) -> Iterator[None]:
    """Raise the driver's errors as SQLAlchemy would, and invalidate the connections after a disconnect."""
    dialect, driver = connection.dialect, connection.connection
    try:
        yield
    except dialect.loaded_dbapi.Error as error:
        if is_lost := dialect.is_disconnect(error, driver, None) or is_read_only(error):
            connection.invalidate()
            # The readers are connected to the same server, which may now be a standby with stale data.
            connection.engine.pool.dispose()
        raise DBAPIError.instance(
            None, None, error, dialect.loaded_dbapi.Error, connection_invalidated=is_lost
        ) from None
