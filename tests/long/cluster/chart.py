"""A release of the chart, with the scripted model and mock hosts on the node."""

import json
import socket
import subprocess
from pathlib import Path

import openai

from tests.long.cluster.support import IMAGE, list_pods, run_kubectl
from tests.support.server import KEY, wait_until

CHART = Path(__file__).parents[3] / "deploy/helm/workshed"


class Release:
    """A context manager that installs and uninstalls the chart, and asserts that its log has no traceback."""

    def __init__(self, name, values, **secrets):
        self.name = name
        self.sandbox_namespace = f"{name}-sandboxes"
        self.values = {"image": IMAGE, "secret": name, "sandboxes": {"firewall": True, "warmPods": 1}} | values
        secrets |= {"WORKSHED_API_KEY": KEY, "WORKSHED_SECRET_KEY": "s" * 32}
        run_kubectl("create", "namespace", name)
        run_kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
        run_kubectl(
            "create",
            "secret",
            "generic",
            name,
            "-n",
            name,
            *(f"--from-literal={key}={value}" for key, value in secrets.items()),
        )

    def __enter__(self):
        try:
            self.install()
        except BaseException:
            self.__exit__()
            raise
        address = run_kubectl("get", "service", self.name, "-n", self.name, "-o", "jsonpath={.spec.clusterIP}")
        self.client = create_client(address)
        # A service's address works only shortly after its pods are ready.
        wait_until(lambda: _is_listening(address), 60)
        return self

    def __exit__(self, *_):
        log_text = self.read_log()
        print(log_text)
        subprocess.run(["helm", "uninstall", self.name, "-n", self.name], check=True)
        run_kubectl("delete", "namespace", self.name, "--wait=false")
        assert "Traceback" not in log_text

    def install(self, **changes):
        self.values |= changes
        command = ["helm", "upgrade", "--install", self.name, CHART, "-n", self.name, "--wait", "--values", "-"]
        subprocess.run(command, input=json.dumps(self.values), text=True, check=True)

    def get_replica_addresses(self):
        """Return the IP address of each replica, by pod name."""
        return {name: pod["status"].get("podIP") for name, pod in list_pods(self.name).items()}

    def read_log(self):
        command = ["kubectl", "logs", "-n", self.name, "-l", "app.kubernetes.io/name=workshed", "--tail=-1"]
        return subprocess.run(command, capture_output=True, text=True).stdout

    def find_pod(self, container):
        return next(iter(list_pods(self.sandbox_namespace, f"workshed/container={container}").values()), None)


def _is_listening(address):
    with socket.socket() as probe:
        probe.settimeout(2)
        return probe.connect_ex((address, 8700)) == 0


def create_client(address):
    return openai.OpenAI(base_url=f"http://{address}:8700/v1", api_key=KEY, max_retries=0, timeout=200)


def create_volume(name, directory):
    """Create a volume in `directory`, since the cluster has no provisioner. Return the values that claim it."""
    directory.chmod(0o777)
    spec = {
        "storageClassName": name,
        "capacity": {"storage": "50Gi"},
        "accessModes": ["ReadWriteOnce"],
        "hostPath": {"path": str(directory)},
    }
    volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"generateName": f"{name}-"}, "spec": spec}
    run_kubectl("create", "-f", "-", input=json.dumps(volume))
    return {"volume": {"storageClassName": name}}
