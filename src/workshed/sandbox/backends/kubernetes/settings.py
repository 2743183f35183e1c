"""The `[kubernetes]` section."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

PositiveInt = Annotated[int, Meta(ge=1)]


class KubernetesSettings(Struct, forbid_unknown_fields=True, kw_only=True):
    """Runs each container as a pod. This section selects the `kubernetes` backend, unless `sandbox.backend` is set."""

    image: Annotated[str, Meta(min_length=1)]
    """The pods' image. It needs `/bin/bash`, and Python 3.11 or later as `python3`."""
    namespace: str | None = None
    """The pods' namespace. If unset, it is the server's own, or that of its kubeconfig."""
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] = "IfNotPresent"
    """The `imagePullPolicy` of each pod's containers."""
    image_pull_secrets: list[str] = []
    """The names of the Secrets with which the images are pulled."""
    runtime_class: str | None = None
    """The `runtimeClassName` of each pod, for gVisor or Kata. Without one, pods share their node's kernel."""
    node_selector: dict[str, str] = {}
    """The `nodeSelector` of each pod."""
    tolerations: list[dict[str, Any]] = []
    """The `tolerations` of each pod."""
    labels: dict[str, str] = {}
    """More labels for each pod."""
    firewall_image: str | None = None
    """An image with iptables. Set it if the cluster enforces no NetworkPolicy: each pod then blocks its own egress."""
    warm_pods: Annotated[int, Meta(ge=0)] = 2
    """How many pods each replica starts in advance. They serve containers that have the default memory limit."""
    cpu_limit: PositiveInt = 2
    """The number of cores that a pod's commands can use."""
    cpu_request_millis: PositiveInt = 20
    """The CPU request of a pod's workload container. Its sidecar requests 5 more."""
    memory_request_mib: PositiveInt = 64
    """The memory request of a pod's workload container. Its sidecar requests 16 more."""
    max_files: PositiveInt = 200_000
    """The maximum number of files, directories and links in one container. One that exceeds it is stopped."""
    start_seconds: PositiveInt = 120
    """How long a pod can take to start before the call fails."""
