"""The implementations of `SandboxBackend`. Each is one package, and one line in `registry`.

- `registry`: the table of backends. It imports only the selected one.
- `bubblewrap`: namespaces on the server's host. This is the default.
- `kubernetes`: one pod for each sandbox.
"""
