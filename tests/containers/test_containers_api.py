"""`/v1/containers` and the files of a container."""

import openai
import pytest
from openai.types import ContainerCreateResponse, ContainerListResponse, ContainerRetrieveResponse
from openai.types.containers import FileCreateResponse, FileRetrieveResponse

from tests.containers.conftest import list_container_files, read_container_file
from tests.support.processes import build_sleep_command, find_process_ids
from tests.support.server import wait_until
from tests.support.strict import build_shell_tool, get_command_outputs, validate_type


def test_container_is_created_with_files_and_limits(client, create_response):
    upload = client.files.create(file=("a.txt", b"given"), purpose="user_data")
    expiry = {"anchor": "last_active_at", "minutes": 5}
    created = client.containers.create(name="mine", file_ids=[upload.id], memory_limit="4g", expires_after=expiry)
    validate_type(ContainerCreateResponse, created)
    retrieved = validate_type(ContainerRetrieveResponse, client.containers.retrieve(created.id))
    assert (retrieved.name, retrieved.status, retrieved.memory_limit, retrieved.expires_after.minutes) == (
        "mine",
        "running",
        "4g",
        5,
    )

    client.files.delete(upload.id)

    response = create_response.run_commands("cat a.txt; echo more >> a.txt", tools=[build_shell_tool(created.id)])
    assert get_command_outputs(response)[0].stdout == "given"
    assert read_container_file(client, list_container_files(client, created.id)["a.txt"]) == b"givenmore\n"


def test_containers_are_paginated_and_filtered_by_name(client, model):
    ids = [client.containers.create(name=model.name).id for _ in range(3)]
    page = client.containers.list(name=model.name, limit=2)
    assert [validate_type(ContainerListResponse, container).id for container in page] == ids[::-1]
    assert [container.id for container in client.containers.list(name=model.name, limit=1, order="asc")] == ids


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"name": ""}, "name"),
        ({"memory_limit": "2g"}, "memory_limit"),
        ({"file_ids": ["file-none"]}, "file_ids"),
        ({"expires_after": {"anchor": "last_active_at", "minutes": 0}}, "expires_after.minutes"),
    ],
)
def test_invalid_request_names_param_and_creates_nothing(client, model, fields, param):
    with pytest.raises(openai.APIStatusError) as raised:
        client.containers.create(**{"name": model.name} | fields)
    assert raised.value.param == param
    assert not client.containers.list(name=model.name).data


def test_delete_kills_processes_and_removes_data(server, client, create_response, container):
    sleep_command = build_sleep_command()
    create_response.run_commands(
        f"echo cited > a; mkdir locked; touch locked/b; chmod 0 locked; {sleep_command} &",
        tools=[build_shell_tool(container)],
    )
    wait_until(lambda: find_process_ids(sleep_command))

    client.containers.delete(container)

    assert not find_process_ids(sleep_command)
    assert not [
        *server.data_directory.glob(f"containers/{container}"),
        *server.data_directory.glob(f"blobs/*/{container}"),
    ]
    for send_request in (
        client.containers.retrieve,
        client.containers.files.list,
        lambda id: create_response(tools=[build_shell_tool(id)]),
    ):
        with pytest.raises(openai.NotFoundError):
            send_request(container)


def test_file_is_added_read_and_deleted(client, create_response, container):
    file = validate_type(FileCreateResponse, client.containers.files.create(container, file=("a b.txt", b"text")))
    assert (file.path, file.bytes, file.source) == ("/mnt/data/a b.txt", 4, "user")
    retrieved = validate_type(FileRetrieveResponse, client.containers.files.retrieve(file.id, container_id=container))
    assert retrieved.to_dict() == file.to_dict()
    assert read_container_file(client, file) == b"text"

    client.containers.files.delete(file.id, container_id=container)

    assert (
        get_command_outputs(create_response.run_commands("ls -A", tools=[build_shell_tool(container)]))[0].stdout == ""
    )
    with pytest.raises(openai.NotFoundError):
        read_container_file(client, file)


def test_file_id_is_scoped_to_its_container(client, container):
    file = client.containers.files.create(container, file=("a", b""))
    with pytest.raises(openai.NotFoundError):
        client.containers.files.retrieve(file.id, container_id=client.containers.create(name="other").id)


def test_conflicting_names_are_numbered_and_duplicate_upload_is_reused(client, container):
    uploads = [client.files.create(file=("data.csv", text), purpose="user_data").id for text in (b"one", b"two")]
    added = [client.containers.files.create(container, file_id=id) for id in (*uploads, uploads[0])]
    assert [file.path for file in added] == ["/mnt/data/data.csv", "/mnt/data/data-2.csv", "/mnt/data/data.csv"]
    assert [read_container_file(client, file) for file in added] == [b"one", b"two", b"one"]
    assert len(list_container_files(client, container)) == 2


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("../../escaped", "escaped"),
        ("/etc/absolute", "absolute"),
        ("..", "file"),
        ("é" * 300 + ".csv", "é" * 120 + ".csv"),
    ],
    ids=["parents", "absolute", "dots", "long"],
)
def test_filename_cannot_escape_workspace(client, container, name, path):
    assert client.containers.files.create(container, file=(name, b"")).path == f"/mnt/data/{path}"
    assert list(list_container_files(client, container)) == [path]


def test_listing_is_paginated_and_omits_special_files(server, client, create_response, container):
    create_unlisted_files = (
        f"ln -s {server.config} link; ln -s {server.data_directory} way; mkfifo fifo; touch $'\\xff' ~/home /tmp/tmp"
    )
    create_response.run_commands(
        f"mkdir -p a/b; echo deep > a/b/c; touch f{{1..24}} $'new\\nline'; {create_unlisted_files}",
        tools=[build_shell_tool(container)],
    )
    files = list_container_files(client, container, limit=7)
    assert set(files) == {"a/b/c", "new\nline", *(f"f{number}" for number in range(1, 25))}
    assert list(list_container_files(client, container, limit=7, order="asc")) == list(files)[::-1]
    assert (files["a/b/c"].source, read_container_file(client, files["a/b/c"])) == ("assistant", b"deep\n")


@pytest.mark.parametrize("replace_command", ["ln -s {config} a", "mkfifo a", "mkdir a"])
def test_file_replaced_with_special_file_is_not_served(server, client, create_response, container, replace_command):
    file = client.containers.files.create(container, file=("a", b"mine"))
    create_response.run_commands(
        f"rm a; {replace_command.format(config=server.config)}", tools=[build_shell_tool(container)]
    )
    with pytest.raises(openai.NotFoundError):
        read_container_file(client, file)
