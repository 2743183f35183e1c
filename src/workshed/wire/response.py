"""The Response object."""

import time
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

from workshed.wire.ids import generate_id
from workshed.wire.request import ConversationReference, CreateRequest, ReasoningOptions, TextOptions
from workshed.wire.tools import ContainerReference, Tool, ToolChoice

Status = Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]
IncompleteReason = Literal["max_output_tokens", "max_messages", "content_filter"]


class InputTokensDetails(Struct):
    cached_tokens: int = 0
    cache_write_tokens: int = 0


class OutputTokensDetails(Struct):
    reasoning_tokens: int = 0


class Usage(Struct):
    input_tokens: int = 0
    output_tokens: int = 0
    total_tokens: int = 0
    input_tokens_details: InputTokensDetails = field(default_factory=InputTokensDetails)
    output_tokens_details: OutputTokensDetails = field(default_factory=OutputTokensDetails)

    @classmethod
    def from_counts(
        cls,
        input_tokens: int,
        output_tokens: int,
        *,
        cached_tokens: int = 0,
        cache_write_tokens: int = 0,
        reasoning_tokens: int = 0,
    ) -> Usage:
        return cls(
            input_tokens,
            output_tokens,
            input_tokens + output_tokens,
            InputTokensDetails(cached_tokens, cache_write_tokens),
            OutputTokensDetails(reasoning_tokens),
        )

    def __add__(self, other: Usage) -> Usage:
        return Usage.from_counts(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            cached_tokens=self.input_tokens_details.cached_tokens + other.input_tokens_details.cached_tokens,
            cache_write_tokens=self.input_tokens_details.cache_write_tokens
            + other.input_tokens_details.cache_write_tokens,
            reasoning_tokens=self.output_tokens_details.reasoning_tokens + other.output_tokens_details.reasoning_tokens,
        )


class ResponseError(Struct):
    code: str
    message: str


class IncompleteDetails(Struct):
    reason: IncompleteReason


class ResponseWarning(Struct):
    """A condition that did not fail the response, but that the client may have to act on."""

    code: Literal[
        "container_replaced", "container_shared", "file_not_cited", "secrets_unavailable", "snapshot_not_saved"
    ]
    message: str


class Response(Struct, kw_only=True):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    completed_at: int | None = None
    status: Status = "in_progress"
    error: ResponseError | None = None
    incomplete_details: IncompleteDetails | None = None
    model: str
    # Items. They are stored in the log and not with the response, so this field is never decoded as such.
    output: list[Any] = field(default_factory=list)
    usage: Usage | None = None
    previous_response_id: str | None
    conversation: ConversationReference | UnsetType = UNSET
    instructions: str | None
    tools: list[Tool]
    tool_choice: ToolChoice
    parallel_tool_calls: bool
    max_tool_calls: int | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    presence_penalty: float
    frequency_penalty: float
    top_logprobs: int = 0
    text: TextOptions
    reasoning: ReasoningOptions
    truncation: Literal["auto", "disabled"]
    store: bool
    background: bool
    service_tier: Literal["default"] = "default"
    metadata: dict[str, str]
    safety_identifier: str | None
    prompt_cache_key: str | None
    user: str | None
    title: Annotated[str, Meta(description="The start of the input. Only in a `brief` list.")] | UnsetType = UNSET
    warnings: list[ResponseWarning] | UnsetType = UNSET

    @classmethod
    def from_request(cls, request: CreateRequest, model: str) -> Response:
        """Return a new response. Its `tools` is empty: a declaration may contain secrets, so each tool adds its own."""
        return cls(
            id=generate_id("resp_"),
            created_at=int(time.time()),
            model=model,
            previous_response_id=request.previous_response_id,
            conversation=request.conversation or UNSET,
            instructions=request.instructions,
            tools=[],
            tool_choice=request.tool_choice,
            parallel_tool_calls=request.parallel_tool_calls,
            max_tool_calls=request.max_tool_calls,
            max_output_tokens=request.max_output_tokens,
            temperature=1.0 if request.temperature is None else request.temperature,
            top_p=1.0 if request.top_p is None else request.top_p,
            presence_penalty=request.presence_penalty or 0.0,
            frequency_penalty=request.frequency_penalty or 0.0,
            text=request.text,
            reasoning=request.reasoning,
            truncation=request.truncation,
            store=request.store,
            background=request.background,
            metadata=request.metadata,
            safety_identifier=request.safety_identifier,
            prompt_cache_key=request.prompt_cache_key,
            user=request.user,
        )

    @property
    def is_running(self) -> bool:
        return self.status in ("queued", "in_progress")

    @property
    def container_id(self) -> str | None:
        """The id of the container that the hosted tools run in."""
        for tool in self.tools:
            if isinstance(reference := tool.container_requirement, ContainerReference):
                return reference.container_id
        return None
