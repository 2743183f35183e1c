"""The cluster that `scripts/cluster up` starts, for tests that run through `scripts/cluster run`."""

import json
import os
import subprocess

from workshed.containers.files.paths import ContainerPaths
from workshed.sandbox.backends.kubernetes.backend import KubernetesBackend
from workshed.sandbox.backends.kubernetes.settings import KubernetesSettings
from workshed.sandbox.settings import SandboxSettings

NODE = os.environ.get("WORKSHED_CLUSTER")
IMAGE = os.environ.get("WORKSHED_IMAGE")


def run_kubectl(*arguments, input=None):
    return subprocess.check_output(["kubectl", *map(str, arguments)], input=input, text=True)


def list_pods(namespace, selector=""):
    """Return the pods that are not terminating, by name."""
    items = json.loads(run_kubectl("get", "pods", "-n", namespace, "-l", selector, "-o", "json"))["items"]
    return {pod["metadata"]["name"]: pod for pod in items if "deletionTimestamp" not in pod["metadata"]}


def kill_container(namespace, pod, name):
    """Kill a pod's container with no grace period, as a node failure does."""
    [container_id] = (
        status["containerID"]
        for status in list_pods(namespace)[pod]["status"]["containerStatuses"]
        if status["name"] == name
    )
    command = ["ctr", "--namespace", "k8s.io", "tasks", "kill", "--signal", "KILL", container_id.rpartition("/")[2]]
    subprocess.run(command, check=True)


def create_backend(directory, sandbox_settings=None, max_disk_mib=1024, **settings):
    """Create a backend whose pods have the firewall, because this cluster enforces no NetworkPolicy."""
    settings = KubernetesSettings(**{"image": IMAGE, "firewall_image": IMAGE, "warm_pods": 0} | settings)
    return KubernetesBackend(
        settings, sandbox_settings or SandboxSettings(), ContainerPaths(directory, None).list_mounts(), max_disk_mib
    )
