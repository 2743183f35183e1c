"""Limits where bytes enter a container, and containers on a full disk."""

import os
import subprocess

import openai
import pytest

from tests.containers.conftest import list_container_files, read_container_file
from tests.support.clock import build_clock_offset_env
from tests.support.scripted_model import build_shell_reply
from tests.support.server import Server, requires_sqlite
from tests.support.strict import ResponseFactory, build_shell_tool, get_citations, get_container_id

MIB = 2**20
CONFIG = """
[model]
context_window = 8000
[containers]
min_free_mib = 32
[projects.limited]
storage_mib = 1
"""

pytestmark = [requires_sqlite, pytest.mark.skipif(os.geteuid() != 0, reason="mounting a disk takes root")]


@pytest.fixture(scope="module")
def server(backend, tmp_path_factory):
    """A server whose data directory is on a disk of 64 MiB."""
    directory = tmp_path_factory.mktemp("small-disk")
    (data_directory := directory / "data").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "small", data_directory], check=True)
    try:
        server = Server(directory, backend.url, CONFIG)
        yield server
        server.stop()
    finally:
        subprocess.run(["umount", "--lazy", data_directory], check=True)


def get_free_bytes(server):
    file_system = os.statvfs(server.data_directory)
    return file_system.f_bavail * file_system.f_frsize


def test_prompt_over_context_window_attaches_nothing(client, create_response):
    first = create_response.run_commands("true")
    upload = client.files.create(file=("a.txt", b"a"), purpose="user_data")
    with pytest.raises(openai.BadRequestError, match="tokens"):
        create_response("word " * 20_000, tools=[build_shell_tool(file_ids=[upload.id])], previous_response_id=first.id)
    assert list_container_files(client, get_container_id(first)) == {}


def test_every_copy_into_container_counts_against_storage_limit(server, model):
    client = server.create_client(server.create_key("limited"))
    upload = client.files.create(file=("a.bin", bytes(400_000)), purpose="user_data")
    model.queue_replies("Done.")
    first = client.responses.create(model=model.name, input="Go.", tools=[build_shell_tool(file_ids=[upload.id])])
    explicit_id = client.containers.create(name="c").id
    inline_file = [{"role": "user", "content": [{"type": "input_file", "file_data": "A" * 500_000}]}]
    for send_request in (
        lambda: client.containers.files.create(explicit_id, file_id=upload.id),
        lambda: client.containers.create(name="d", file_ids=[upload.id]),
        lambda: client.responses.create(model=model.name, input=inline_file, tools=[build_shell_tool(explicit_id)]),
    ):
        with pytest.raises(openai.RateLimitError, match=r"limits\.storage_mib \(1 MiB\)"):
            send_request()
    assert (len(client.containers.list().data), list_container_files(client, explicit_id)) == (1, {})
    # Attaching it again copies nothing.
    client.containers.files.create(get_container_id(first), file_id=upload.id)


def test_attaching_respects_min_free_space(server, client):
    upload = client.files.create(file=("a.bin", bytes(get_free_bytes(server) - 36 * MIB)), purpose="user_data")
    with pytest.raises(openai.APIStatusError, match=r"min_free_mib \(32\)"):
        client.containers.create(name="c", file_ids=[upload.id])
    client.files.delete(upload.id)


def test_containers_are_read_and_deleted_on_full_disk(server, model):
    create_response = ResponseFactory(server, model)
    cited = create_response.run_commands("echo cited > a; echo deleted > b")
    large = create_response.run_commands("head -c 8M /dev/zero > /tmp/large")
    server.stop()
    (server.data_directory / "containers" / get_container_id(cited) / "data" / "unlisted").write_text("new")
    # A minute later, each read has a use to record.
    server.env |= build_clock_offset_env(60)
    server.start()
    client, filler_path = server.client, server.data_directory / "filler"

    def fill_disk():
        with filler_path.open("ab") as file:
            subprocess.run(["cat", "/dev/zero"], stdout=file, stderr=subprocess.DEVNULL)

    fill_disk()
    files = list_container_files(client, get_container_id(cited))
    assert (read_container_file(client, get_citations(cited)[0]), read_container_file(client, files["unlisted"])) == (
        b"cited\n",
        b"new",
    )
    client.containers.files.delete(files["b"].id, container_id=get_container_id(cited))
    fill_disk()
    client.containers.delete(get_container_id(large))
    assert get_free_bytes(server) > 4 * MIB
    filler_path.unlink()
    later_files = list_container_files(client, get_container_id(cited))
    assert (set(later_files), later_files["a"].id) == ({"a", "unlisted"}, files["a"].id)
    assert read_container_file(client, files["unlisted"]) == b"new"


def test_file_without_space_for_snapshot_is_cited_and_can_be_downloaded(server, model):
    size_bytes = (get_free_bytes(server) - 32 * MIB) * 2 // 3
    model.queue_replies(build_shell_reply(f"head -c {size_bytes} /dev/urandom > large"), "[It](large)")
    response = ResponseFactory(server, model)(tools=[build_shell_tool()])
    assert [warning["code"] for warning in response.warnings] == ["snapshot_not_saved"]
    file = list_container_files(server.client, get_container_id(response))["large"]
    assert [citation.file_id for citation in get_citations(response)] == [file.id]
    assert len(read_container_file(server.client, file)) == size_bytes
    server.client.containers.files.delete(file.id, container_id=file.container_id)
    assert list_container_files(server.client, file.container_id) == {}
