"""A repeated mixed workload does not increase the server's memory, descriptors or processes."""

import json
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.api.test_websocket import open_socket, run_turn, send_create
from tests.long.effort import SOAK_SECONDS
from tests.support.hosts import CertificateAuthority, MockHost, build_allowlist, build_egress_config
from tests.support.scripted_model import Reply, build_chunk, build_shell_reply, build_text_reply
from tests.support.server import wait_until
from tests.support.strict import build_shell_tool, get_command_outputs, get_container_id

PAGE = b"a line of the page\n" * 20_000
POLICY = build_allowlist("api.test", TOKEN=("api.test", "dummy-soak-value"))
# A round runs each job once, and then the idle server is measured.
MIN_ROUND_SECONDS = 1
MIN_ROUNDS = 12


class Workload:
    """Each job checks its result, and deletes its container. Stored responses accumulate."""

    def __init__(self, server, backend):
        self.server, self.client, self.backend = server, server.client, backend

    def get_model(self):
        """Return this thread's model, so that the server sees only a few model names."""
        return self.backend.create_script(threading.current_thread().name)

    def queue_replies(self, *replies):
        return self.get_model().queue_replies(*replies).name

    def run_commands(self, *commands, policy=None, **request):
        tools = [build_shell_tool(network_policy=policy)]
        return self.client.responses.create(
            model=self.queue_replies(build_shell_reply(*commands), "Done."), input="Go.", tools=tools, **request
        )

    def create_chain(self):
        previous = None
        for _ in range(10):
            response = self.client.responses.create(
                model=self.queue_replies("Hi."), input="Go.", previous_response_id=previous
            )
            assert response.output_text == "Hi."
            previous = response.id

    def stream_response(self):
        events = list(
            self.client.responses.create(
                model=self.queue_replies(build_text_reply(*"word " * 40)), input="Go.", stream=True
            )
        )
        assert events[-1].type == "response.completed"

    def use_websocket(self):
        with open_socket(self.server) as socket:
            first = run_turn(socket, self.get_model().queue_replies("One."), store=False)
            second = run_turn(
                socket, self.get_model().queue_replies("Two."), store=False, previous_response_id=first["id"]
            )
            assert second["status"] == "completed"

    def run_in_background(self):
        queued = self.run_commands("seq 20000", background=True)
        *_, last = self.client.responses.retrieve(queued.id, stream=True)
        assert get_command_outputs(last.response)[0].stdout.endswith("20000\n")
        self.client.containers.delete(get_container_id(last.response))

    def transfer_file(self):
        file = self.client.files.create(file=("page.txt", PAGE), purpose="user_data")
        container = self.client.containers.create(name="soak", file_ids=[file.id])
        [copy] = self.client.containers.files.list(container.id)
        assert self.client.containers.files.content.retrieve(copy.id, container_id=container.id).read() == PAGE
        self.client.containers.delete(container.id)
        self.client.files.delete(file.id)

    def fetch_through_proxy(self):
        fetch = 'curl -sS -H "Key: $TOKEN" https://api.test/[1-5] | wc -c'
        response = self.run_commands(fetch, "curl -s https://refused.test/", "sleep 600 &", policy=POLICY)
        fetched, blocked, _ = get_command_outputs(response)
        assert int(fetched.stdout) == 5 * len(PAGE) and "Blocked" in blocked.stderr
        self.client.containers.delete(get_container_id(response))

    def compact_history(self):
        model = self.get_model()
        model.default_reply = build_text_reply("The user and the assistant counted together.")
        history = [{"role": role, "content": "count " * 500} for role in ("user", "assistant") * 8]
        compacted = self.client.responses.compact(model=model.name, input=history)
        assert compacted.output[-1].type == "compaction"
        items = [*(item.to_dict(warnings=False) for item in compacted.output), {"role": "user", "content": "Go on."}]
        assert self.client.responses.create(model=model.name, input=items).status == "completed"

    def disconnect_during_command(self):
        container = self.client.containers.create(name="left")
        model = self.queue_replies(build_shell_reply("echo begun; sleep 600"))
        with self.client.responses.create(
            model=model, input="Go.", tools=[build_shell_tool(container.id)], stream=True
        ) as events:
            assert any(event.type == "response.shell_call_output_content.delta" for event in events)
        self.client.containers.delete(container.id)

    def disconnect_websocket(self):
        model = self.get_model().queue_replies(Reply([build_chunk(content="x"), 0.02] * 1000))
        with open_socket(self.server) as socket:
            send_create(socket, model)
            while json.loads(socket.recv(20))["type"] != "response.output_text.delta":
                pass
        assert model.client_disconnected.wait(20)

    def send_invalid_requests(self):
        assert self.server.request("POST", "/v1/responses", b"{").status == 400
        assert self.server.request("POST", "/v1/responses", {"model": "absent", "input": "Go."}).status >= 400

    JOBS = (
        *(fetch_through_proxy, run_in_background, disconnect_during_command, create_chain, stream_response),
        *(use_websocket, transfer_file, compact_history, disconnect_websocket, send_invalid_requests),
    )


class Sample(NamedTuple):
    memory_mib: float
    descriptor_count: int
    process_count: int


def measure_process(pid):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    descriptor_count = len(list(Path(f"/proc/{pid}/fd").iterdir()))
    return Sample(int(status["RssAnon"].split()[0]) / 1024, descriptor_count, count_descendants(pid))


def count_descendants(pid):
    children = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            children.append((int(file.read_text().rpartition(")")[2].split()[1]), int(file.parent.name)))
    process_ids = [pid]
    for process_id in process_ids:
        process_ids += [child for parent, child in children if parent == process_id]
    return len(process_ids) - 1


@pytest.mark.timeout(SOAK_SECONDS + 600)
def test_mixed_load_leaks_no_resources(start_server, backend, tmp_path):
    authority, samples = CertificateAuthority(tmp_path), []
    with MockHost("api.test", authority=authority) as host, ThreadPoolExecutor(3) as pool:
        host.pages["/*"] = PAGE
        server = start_server(build_egress_config(authority, host, allowed_domains=["api.test"]))
        workload, deadline = Workload(server, backend), time.monotonic() + SOAK_SECONDS
        while (started_at := time.monotonic()) < deadline or len(samples) < MIN_ROUNDS:
            list(pool.map(lambda job: job(workload), Workload.JOBS))
            host.requests.clear()
            time.sleep(max(0.2, started_at + MIN_ROUND_SECONDS - time.monotonic()))
            samples.append(measure_process(server.process.pid))

    # Caches and pools fill in the first half. A leak would raise the last quarter above the one before it.
    quarter_length = len(samples) // 4
    quarters = [samples[quarter_length * index : quarter_length * (index + 1)] for index in range(4)]
    medians = [Sample(*map(statistics.median, zip(*quarter, strict=True))) for quarter in quarters]
    print(f"{len(samples)} rounds. By quarter:", *medians, sep="\n")
    _, second_quarter, third_quarter, last_quarter = medians
    assert last_quarter.memory_mib <= third_quarter.memory_mib * 1.05
    assert last_quarter.descriptor_count <= second_quarter.descriptor_count + 8
    assert last_quarter.process_count <= second_quarter.process_count
    wait_until(lambda: count_descendants(server.process.pid) == 0)
