"""Sandboxes as Kubernetes pods. The server's directories are authoritative, and are synchronised around each run.

- `backend`: creates and claims pods, from the warm `pool` if possible.
- `cluster`, `manifest`: the Kubernetes API calls, and the pod's specification.
- `pod`: the connections to a pod, and the check of its network isolation.
- `sandbox`: a claimed pod as a `Sandbox`.
- `transfer`, `events`: the server's ends of the sidecar's control and event connections.
- `settings`: the `[kubernetes]` section.
"""
