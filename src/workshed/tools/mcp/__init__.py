"""The `mcp` tool: functions on remote MCP servers.

- `tool_type`: how its items are rendered, truncated and streamed, and which calls the history has approved.
- `session`: one declared server for the duration of a run, with its functions.
- `credentials`: the secrets in a declaration, and their redaction.
- `connection`, `transport`: the client, on the `mcp` library, which is an optional extra and imported on first use.
"""
