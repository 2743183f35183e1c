"""Logs as JSON lines, each with the id of the request that caused it."""

import logging
import sys
import time
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from msgspec import json

from workshed.telemetry.settings import LogSettings

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

_logger = logging.getLogger("workshed")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        # The message may contain a path that is not valid UTF-8.
        message = record.getMessage().encode(errors="replace").decode()
        return _format_line(record.levelname.lower(), message, fields)


def configure_logging(settings: LogSettings) -> None:
    """Install the JSON formatter. Libraries log only warnings and errors, since some log payloads at lower levels."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    _logger.setLevel(settings.level.upper())


def log_event(message: str, **fields: Any) -> None:
    """Write an info line directly. This is for frequent events, where a log record would cost ten times as much."""
    if _logger.isEnabledFor(logging.INFO):
        # The log may be on a full disk.
        with suppress(OSError):
            sys.stderr.write(_format_line("info", message, fields) + "\n")


def _format_line(level: str, message: str, fields: dict[str, Any]) -> str:
    common_fields = {"time": round(time.time(), 3), "level": level, "message": message, "request_id": request_id.get()}
    return json.encode(common_fields | fields).decode()
