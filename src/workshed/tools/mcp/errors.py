"""The error of a failed MCP request. It has its own module so that importing it does not import the `mcp` library."""

from typing import Literal


class McpError(Exception):
    """The server was unreachable, or its reply was invalid. `type` and `code` go in the call's `error`."""

    def __init__(self, type: Literal["http_error", "mcp_protocol_error"], code: int, message: str) -> None:
        super().__init__(message)
        self.type = type
        self.code = code
