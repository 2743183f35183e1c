"""The intercepting HTTP proxy that is a container's only route to the network.

- `gateway` accepts one container's connections and answers its `dns` queries. All gateways share one `context`.
- `connection` finds the target (CONNECT, `sni`, `Host`), checks it, and terminates TLS with `certificates`.
- `exchange` relays one request and its response, inserting and redacting secrets.
- `body_decoding` and `ranges` keep redaction effective under compression, WebSocket framing and byte ranges.
- `messages` parses and encodes HTTP/1.1 on top of `streams`.
"""
