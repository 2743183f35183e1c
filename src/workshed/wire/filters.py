"""The query of `GET /v1/responses`."""

from typing import Annotated

from msgspec import Meta, field, json

from workshed.wire.resources import PageQuery
from workshed.wire.response import Response, Status


class ResponsesQuery(PageQuery, kw_only=True):
    brief: Annotated[bool, Meta(description="Send a `title` in place of each response's output.")] = False
    status: Status | None = None
    model: str | None = None
    conversation: str | None = None
    safety_identifier: str | None = None
    metadata: Annotated[dict[str, str], Meta(max_length=16)] = field(default_factory=dict)

    def matches(self, response: Response) -> bool:
        return (
            self.status in (None, response.status)
            and self.model in (None, response.model)
            and self.conversation in (None, response.conversation.id if response.conversation else None)
            and self.safety_identifier in (None, response.safety_identifier)
            and self.metadata.items() <= response.metadata.items()
        )

    def list_json_fragments(self) -> list[bytes]:
        """Return byte strings that the JSON of every matching response contains. Other responses may contain them."""
        fields = {
            "status": self.status,
            "model": self.model,
            "id": self.conversation,
            "safety_identifier": self.safety_identifier,
        }
        pairs = (*fields.items(), *self.metadata.items())
        return [json.encode({name: value})[1:-1] for name, value in pairs if value is not None]
