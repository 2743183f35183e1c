"""The `[log]` section."""

from typing import Literal

from msgspec import Struct


class LogSettings(Struct, forbid_unknown_fields=True):
    """The server's log, which is written to standard error as JSON lines."""

    level: Literal["debug", "info", "warning", "error"] = "info"
    """The lowest level that is logged. At `info` and `debug`, each request is logged as one line."""
