"""A server whose data directory is on a small tmpfs, in a mount namespace that only this test uses."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.scripted_model import build_text_reply
from tests.support.server import WORKSHED, Server
from tests.support.strict import ResponseFactory, get_citations, get_container_id

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="a mount namespace with sandboxes in it requires root")
SECRET = "correct-horse-battery-staple"


@pytest.fixture
def small_disk_server(backend, tmp_path):
    (mount_point := tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=32m small "$0" && mkdir "$0/data" && echo && read line'
    command = ["unshare", "--mount", "sh", "-c", script, mount_point]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as namespace_process:
        assert namespace_process.stdout.readline()
        # One path leads to the tmpfs from both namespaces: inside, the mount hides the second link.
        (tmp_path / "data").symlink_to(mount_point / "data")
        (mount_point / "data").symlink_to(Path(f"/proc/{namespace_process.pid}/root{mount_point}/data"))
        program = ["nsenter", f"--mount=/proc/{namespace_process.pid}/ns/mnt", *WORKSHED]
        config = "[containers]\nmin_free_mib = 0\n[model]\ncontext_window = 10_000_000"
        server = Server(tmp_path, backend.url, config, env={"WORKSHED_DATABASE": ""}, program=program)
        yield server
        server.stop()


def fill_disk(server):
    with (server.data_directory / "filler").open("ab", buffering=0) as file, pytest.raises(OSError, match="No space"):
        while True:
            file.write(bytes(2**20))


def test_full_disk_server_starts_reads_and_deletes(small_disk_server, model):
    server, create_response = small_disk_server, ResponseFactory(small_disk_server, model)
    model.default_reply = build_text_reply("Done.")
    # Larger than the reserve, which is an eighth of this disk.
    large, small = create_response(f"{SECRET} " * 200_000), create_response("Small.")
    upload = server.client.files.create(file=("a.txt", b"uploaded"), purpose="user_data")
    conversation = server.client.conversations.create(items=[{"role": "user", "content": SECRET}])
    run = create_response.run_commands("echo cited > out.txt; head -c 4M /dev/urandom > ~/large")
    [citation], container_id = get_citations(run), get_container_id(run)

    def check_reads():
        client = server.client
        assert client.responses.retrieve(small.id) == small
        assert client.files.content(upload.id).read() == b"uploaded"
        assert (
            client.containers.files.content.retrieve(citation.file_id, container_id=container_id).read() == b"cited\n"
        )
        assert [file.id for file in client.containers.files.list(container_id)] == [citation.file_id]
        assert server.request("GET", "/ready").status == 200

    fill_disk(server)
    error_reply = server.request("POST", "/v1/conversations", {"items": [{"role": "user", "content": "x" * 6_000_000}]})
    assert (error_reply.status, error_reply.json["error"]["code"]) == (507, "disk_full")
    check_reads()
    server.stop()
    fill_disk(server)
    server.start()
    fill_disk(server)
    check_reads()

    for path in (f"responses/{large.id}", f"conversations/{conversation.id}", f"files/{upload.id}"):
        fill_disk(server)
        assert server.request("DELETE", f"/v1/{path}").status == 200, path
        assert server.request("GET", f"/v1/{path}").status == 404
    assert not [path for path in server.data_directory.glob("workshed.db*") if SECRET.encode() in path.read_bytes()]
    fill_disk(server)
    assert server.client.containers.delete(container_id) is None
    assert shutil.disk_usage(server.data_directory).free > 3 * 2**20
    assert create_response().output_text == "Done."
