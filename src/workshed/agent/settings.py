"""The `[agent]` section of the settings."""

from typing import Annotated

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=1)]


class AgentSettings(Struct, forbid_unknown_fields=True):
    """`[agent]` limits the loop that produces a response, and the number of background responses."""

    max_steps: Count = 1000
    """The maximum number of model calls in one response. The response then ends as `incomplete`, with the reason
    `max_messages`."""
    max_mistakes: Count = 4
    """The number of consecutive steps without an answer or a valid tool call after which a response fails."""
    max_background: Count = 64
    """The number of background responses that one server runs at once. Projects share these slots."""
    max_queued: Annotated[int, Meta(ge=0)] = 1000
    """The number of further background responses that may wait for a slot. A request beyond that gets a 429."""
    outage_seconds: Annotated[float, Meta(ge=0)] = 600
    """How long a background response retries a model backend that is down or overloaded, before it fails."""
    drain_seconds: Annotated[float, Meta(ge=0)] = 20
    """How long running responses may continue after SIGTERM. Foreground responses then fail, and background
    responses resume after the restart."""
