"""The HTTP transport of the MCP library."""

import ssl
from collections.abc import AsyncIterator, Awaitable
from contextvars import ContextVar

import httpx2

from workshed.egress.routes import BlockedError, Route, RouteResolver
from workshed.tools.mcp.errors import McpError

MAX_REPLY_BYTES = 8 * 2**20
# The protocol's `http_error` needs a status, even if the server sent none.
BAD_GATEWAY = 502

# The library reports all HTTP failures with one message. It preserves the caller's context, so causes go here.
http_errors: ContextVar[list[McpError]] = ContextVar("http_errors")


class CheckedTransport(httpx2.AsyncBaseTransport):
    """Connects only to addresses that `routes` has checked, and limits the size of each reply."""

    def __init__(self, routes: RouteResolver) -> None:
        self._routes = routes
        self._pools: dict[str, tuple[Route, httpx2.AsyncHTTPTransport]] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        # A small compressed body could decompress to any size.
        request.headers["accept-encoding"] = "identity"
        try:
            response = await self._send_request(request)
        except BlockedError as error:
            raise _record_error(f"{error}.") from None
        except (OSError, httpx2.TransportError) as error:
            is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error) or isinstance(error, ssl.SSLCertVerificationError)
            reason = "has a certificate that is not trusted" if is_untrusted else "cannot be reached, or hung up"
            raise _record_error(f"{request.url.host} {reason}.") from None
        if response.headers.get("content-encoding", "identity") != "identity":
            await response.aclose()
            raise _record_error("The server compressed its reply, though it was asked not to.")
        if response.status_code >= 400:
            _record_error(f"Http status code: {response.status_code}.", response.status_code)
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        response.stream = _BoundedStream(response.stream)
        return response

    async def aclose(self) -> None:
        for _, pool in self._pools.values():
            await pool.aclose()

    async def _send_request(self, request: httpx2.Request) -> httpx2.Response:
        url, host = request.url, request.url.raw_host.decode()
        route, pool = await self._get_pool(host, url.port or (443 if url.scheme == "https" else 80))
        if route.parent:
            return await pool.handle_async_request(request)

        def send_to_address(address: str, port: int) -> Awaitable[httpx2.Response]:
            # The host name stays in the Host header and the TLS handshake.
            extensions = {**request.extensions, "sni_hostname": host}
            target = url.copy_with(host=address, port=port)
            return pool.handle_async_request(
                httpx2.Request(
                    request.method, target, headers=request.headers, stream=request.stream, extensions=extensions
                )
            )

        return await route.dial(send_to_address, (httpx2.ConnectError, httpx2.ConnectTimeout))

    async def _get_pool(self, host: str, port: int) -> tuple[Route, httpx2.AsyncHTTPTransport]:
        key = f"{host}:{port}"
        if key not in self._pools:
            route, tls_context = await self._routes.resolve(host, port), await self._routes.get_tls_context()
            proxy = httpx2.Proxy(route.parent.url, headers=route.parent.headers) if route.parent else None
            self._pools.setdefault(
                key, (route, httpx2.AsyncHTTPTransport(verify=tls_context, trust_env=False, proxy=proxy))
            )
        return self._pools[key]


class _BoundedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[bytes]:
        remaining_bytes = MAX_REPLY_BYTES
        async for chunk in self._stream:
            remaining_bytes -= len(chunk)
            if remaining_bytes < 0:
                raise _record_error(f"The server's reply is larger than {MAX_REPLY_BYTES // 2**20} MiB.")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


def _record_error(message: str, status: int = BAD_GATEWAY) -> httpx2.TransportError:
    """Append an error to `http_errors`, and return an exception that the library handles."""
    http_errors.get([]).append(McpError("http_error", status, message))
    return httpx2.TransportError(message)
