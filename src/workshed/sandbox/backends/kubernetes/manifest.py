"""Builds the manifest of a sandbox's pod."""

import hashlib
import inspect
import os
import random
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from workshed.sandbox.backends.kubernetes.settings import KubernetesSettings
from workshed.sandbox.base import RESERVED_UIDS, WORKSPACE, SandboxSpec
from workshed.sandbox.environment import HOSTNAME
from workshed.sandbox.guest.common import pod_boot
from workshed.sandbox.guest.sidecar.protocol import VOLUME

SANDBOX_LABEL = "app.kubernetes.io/name", "workshed-sandbox"
CONTAINER_LABEL = "workshed/container"
# Below the ephemeral range, and unlikely to collide with a workload's own ports.
SIDECAR_PORT, SUPERVISOR_PORT = 28701, 28702
# Replicas of other releases find the sidecar by this name when they reap pods.
SIDECAR_NAME = "porter"
# Time to fetch the files of a pod that is evicted.
GRACE_SECONDS = 30

# Mount points are created first, because the kubelet would create them all as directories that root owns.
CREATE_MOUNT_POINTS_SCRIPT = """
for path; do
    if [[ $path == */ ]]; then mkdir -p "$0$path"; continue; fi
    mkdir -p "$0${path%/*}" && : >"$0$path"
done
"""
# Allows only loopback, and replies from the two ports. The rules are stateless, so they need no connection tracking.
FIREWALL_SCRIPT = f"""
for tables in iptables $([ -s /proc/net/if_inet6 ] && echo ip6tables); do
    $tables -P OUTPUT DROP
    $tables -A OUTPUT -o lo -j ACCEPT
    $tables -A OUTPUT -p tcp --sport {SIDECAR_PORT}:{SUPERVISOR_PORT} ! --syn -j ACCEPT
    [ $tables = iptables ] || for kind in 135 136; do $tables -A OUTPUT -p icmpv6 --icmpv6-type $kind -j ACCEPT; done
    $tables -A OUTPUT -j REJECT
done
"""


class PodShape(NamedTuple):
    """The properties of a sandbox that cannot change once its pod exists."""

    memory_bytes: int
    writable_paths: frozenset[str]
    read_only_paths: frozenset[str]
    file_paths: frozenset[str]

    def extend_for(self, spec: SandboxSpec) -> PodShape:
        """Return this shape with what `spec` needs. A path in a read-only directory needs no mount of its own."""

        def filter_uncovered(paths: set[str]) -> set[str]:
            return {path for path in paths if not any(map(PurePosixPath(path).is_relative_to, self.read_only_paths))}

        writable_targets = {mount.target for mount in spec.mounts if mount.is_writable}
        read_only_targets = {mount.target for mount in spec.mounts if not mount.is_writable}
        return PodShape(
            spec.memory_bytes,
            self.writable_paths | writable_targets,
            self.read_only_paths | filter_uncovered(read_only_targets | set(spec.empty_directories)),
            self.file_paths | filter_uncovered(set(spec.files)),
        )


class PodIdentity(NamedTuple):
    """A pod's name, its uid, and the tokens with which the server connects to it."""

    name: str
    # The kernel counts processes by uid across the node, so each pod has its own.
    uid: int
    # By port. They stay in the server's memory.
    tokens: dict[int, bytes]

    @classmethod
    def generate(cls) -> PodIdentity:
        tokens = {port: os.urandom(pod_boot.TOKEN_BYTES) for port in (SIDECAR_PORT, SUPERVISOR_PORT)}
        return cls(f"sandbox-{os.urandom(8).hex()}", random.choice(RESERVED_UIDS), tokens)


def build_manifest(
    settings: KubernetesSettings, identity: PodIdentity, shape: PodShape, max_disk_mib: int
) -> dict[str, Any]:
    def build_container(name: str, command: list[str], memory_mib: int, **fields: Any) -> dict[str, Any]:
        return {
            "name": name,
            "image": settings.image,
            "imagePullPolicy": settings.image_pull_policy,
            "command": command,
            "volumeMounts": [{"name": "files", "mountPath": VOLUME}],
            "resources": {
                "requests": {"cpu": "5m", "memory": "16Mi"},
                "limits": {"cpu": str(settings.cpu_limit), "memory": f"{memory_mib}Mi"},
            },
            "securityContext": _build_security_context(),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            **fields,
        }

    def build_boot_command(port: int) -> list[str]:
        digest = hashlib.sha256(identity.tokens[port]).hexdigest()
        return ["python3", "-ISc", _BOOT_SOURCE, str(port), digest, str(settings.start_seconds)]

    directories = sorted(shape.writable_paths | shape.read_only_paths)
    mount_points = [*(f"{directory}/" for directory in directories), *sorted(shape.file_paths)]
    init_containers = [
        build_container("places", ["/bin/bash", "-ec", CREATE_MOUNT_POINTS_SCRIPT, VOLUME, *mount_points], 64)
    ]
    if settings.firewall_image:
        root_context = _build_security_context("NET_ADMIN") | {"runAsUser": 0, "runAsNonRoot": False}
        firewall = build_container(
            "firewall", ["/bin/sh", "-ec", FIREWALL_SCRIPT], 64, securityContext=root_context, volumeMounts=[]
        )
        init_containers.append(firewall | {"image": settings.firewall_image})
    mounts = [
        {"name": "files", "mountPath": path, "subPath": path[1:], "readOnly": path not in shape.writable_paths}
        for path in (*directories, *sorted(shape.file_paths))
    ]
    # Above the watchdog's limit: the watchdog kills one process and reports why, but the kubelet would kill all.
    memory_mib = (shape.memory_bytes >> 20) * 5 // 4 + 64
    workload = build_container(
        "workload", build_boot_command(SUPERVISOR_PORT), memory_mib, volumeMounts=mounts, workingDir=WORKSPACE
    )
    workload["resources"]["requests"] = {
        "cpu": f"{settings.cpu_request_millis}m",
        "memory": f"{min(settings.memory_request_mib, memory_mib)}Mi",
    }
    return {
        "metadata": {"name": identity.name, "labels": {**settings.labels, SANDBOX_LABEL[0]: SANDBOX_LABEL[1]}},
        "spec": {
            "hostname": HOSTNAME,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": GRACE_SECONDS,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "dnsPolicy": "None",
            "dnsConfig": {"nameservers": ["127.0.0.1"]},
            "runtimeClassName": settings.runtime_class,
            "nodeSelector": settings.node_selector,
            "tolerations": settings.tolerations,
            "imagePullSecrets": [{"name": name} for name in settings.image_pull_secrets],
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": identity.uid,
                "runAsGroup": identity.uid,
                "seccompProfile": {"type": "RuntimeDefault"},
                # For the relay's ports 53, 80 and 443.
                "sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "0"}],
            },
            "volumes": [{"name": "files", "emptyDir": {"sizeLimit": f"{max_disk_mib}Mi"}}],
            "initContainers": init_containers,
            "containers": [build_container(SIDECAR_NAME, build_boot_command(SIDECAR_PORT), 256), workload],
        },
    }


def _build_security_context(*capabilities: str) -> dict[str, Any]:
    return {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"], "add": list(capabilities)},
    }


_BOOT_SOURCE = inspect.getsource(pod_boot)
