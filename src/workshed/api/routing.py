"""Typed routes. A route declares its request and reply types once, for both parsing and the OpenAPI document."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from msgspec import Struct
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from workshed.api.auth import check_rate, require_role
from workshed.api.multipart import FormType
from workshed.api.replies import JsonResponse, build_chunked_response
from workshed.api.requests import ApiRequest, parse_struct
from workshed.limits.threads import CHUNK_BYTES, run_transfer
from workshed.store.replicas import NotOwnerError


class ApiRoute(Route):
    """A route of the project API. It checks the key's role and the rate limit, parses the request and calls `handler`.

    `handler` gets the request, and as keyword arguments the path parameters, `query` and `body`. Its result is sent as
    JSON, unless it is a Starlette response. If it raises `NotOwnerError`, the request is forwarded to the owner.

    Args:
        reply: The type of the JSON reply, or the media type of any other. None if the route only streams `events`.
        query: The type of the query string. Without it, the route accepts no parameter.
        body: The type of the JSON body. If the request is a `form` instead, the handler gets None.
        parse: Is called with `body` and the body's bytes. A route that accepts short forms has its own.
        form: The multipart body. The handler reads it, because a request cannot be forwarded once that has begun.
        raw_body: The media types of any other body, which the handler reads too.
        events: The base class of the server-sent events that the route can send.
    """

    def __init__(
        self,
        method: str,
        path: str,
        handler: Callable[..., Awaitable[object]],
        reply: type | str | None,
        *,
        query: type[Struct] | None = None,
        body: type[Struct] | None = None,
        parse: Callable[[Any, bytes], Struct] = parse_struct,
        form: FormType[Any] | None = None,
        raw_body: tuple[str, ...] = (),
        events: type[Struct] | None = None,
    ) -> None:
        super().__init__(path, handler, methods=[method])
        self.app = self._serve_request
        self.method = method
        self.reply = reply
        self.query = query
        self.body = body
        self.form = form
        self.raw_body = raw_body
        self.events = events
        self._parse = partial(parse, body) if body else None

    async def _serve_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        result = await self._call_handler(ApiRequest(scope, receive, send))
        if not isinstance(result, Response):
            result = JsonResponse(result)
            if self.method == "GET" and len(result.body) > CHUNK_BYTES:
                result = build_chunked_response(result)
        await result(scope, receive, send)

    async def _call_handler(self, request: ApiRequest) -> object:
        require_role(request, "member", "operator")
        await check_rate(request)

        async def call_locally() -> object:
            # Each attempt parses again, because a handler modifies the body's items, for example by assigning ids.
            return await self.endpoint(request, **request.path_params, **await self._parse_arguments(request))

        return await request.forwarder.dispatch_request(call_locally, partial(_forward_request, request))

    async def _parse_arguments(self, request: ApiRequest) -> dict[str, Struct | None]:
        arguments: dict[str, Struct | None] = {}
        if self.query:
            arguments["query"] = request.parse_query(self.query)
        else:
            request.reject_query()
        if self._parse and self.form and request.is_multipart:
            arguments["body"] = None
        elif self._parse:
            body = await request.read_body()
            # In a thread, a large body lets the event loop run between its items.
            arguments["body"] = self._parse(body) if len(body) <= CHUNK_BYTES else await run_transfer(self._parse, body)
        return arguments


class ServerRoute(ApiRoute):
    """A route about this server process. It belongs to no project, so it is neither rate-limited nor forwarded."""

    async def _call_handler(self, request: ApiRequest) -> object:
        return await self.endpoint(request)


async def _forward_request(request: ApiRequest, owner: NotOwnerError) -> Response | None:
    """Send `request` to the replica that `owner` names, and relay its reply. Return None if that is unreachable."""
    has_body = "content-length" in request.headers or "transfer-encoding" in request.headers
    body = request.scope.get("body", request.stream() if has_body else None)
    target = f"{request.scope['raw_path'].decode()}?{request.url.query}"
    reply = await request.forwarder.send_request(owner, request.method, target, request.forwarding_headers, body)
    return request.forwarder.relay_response(owner, reply) if reply else None
