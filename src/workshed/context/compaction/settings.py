"""The `[compaction]` section."""

from msgspec import Struct


class CompactionSettings(Struct, forbid_unknown_fields=True):
    """How a history that outgrows the context window is summarised."""

    model: str | None = None
    """The model that writes the summaries. If unset, each response's own model does."""
    guidance: str = ""
    """Text that is appended to the summariser's instructions, for example `Keep every ticket number.`"""
