"""A rejected request changes nothing in its container, and an accepted one applies all its changes."""

import threading

import openai
import pytest

from tests.containers.conftest import list_container_files
from tests.runs.support import wait_for_response
from tests.skills.bundles import build_inline_skill, build_skill_reference, build_skill_zip
from tests.support.hosts import build_allowlist
from tests.support.scripted_model import Reply, build_shell_reply, build_text_reply
from tests.support.server import wait_until
from tests.support.strict import ResponseFactory, build_shell_tool, get_command_outputs, get_container_id

SKILLS = "/opt/workshed/skills"
UNKNOWN_TOOL = {"type": "function", "name": "absent"}
INLINE_FILE = {"role": "user", "content": [{"type": "input_file", "filename": "inline.txt", "file_data": "YQ=="}]}
STRAY_OUTPUT = {"type": "function_call_output", "call_id": "none", "output": ""}


def test_rejected_request_keeps_new_container_of_running_response(server, backend, create_response):
    gate, background_model = threading.Event(), backend.create_script()
    background_model.queue_replies(
        build_shell_reply("echo kept > a"), Reply([gate, *build_shell_reply("cat a").steps]), build_text_reply("Done.")
    )
    running = ResponseFactory(server, background_model)(tools=[build_shell_tool()], background=True)
    wait_until(lambda: len(background_model.requests) == 2)
    with pytest.raises(openai.BadRequestError, match="absent"):
        create_response(tools=[build_shell_tool(get_container_id(running))], tool_choice=UNKNOWN_TOOL)
    gate.set()
    assert get_command_outputs(wait_for_response(server.client, running.id))[-1].stdout == "kept\n"


def test_rejected_request_changes_no_file_skill_limit_or_process(server, client, create_response):
    first = create_response.run_commands(
        "sleep 600 &", tools=[build_shell_tool(skills=[build_inline_skill("original")])]
    )
    upload = client.files.create(file=("upload.txt", b"a"), purpose="user_data")
    setup = {"memory_limit": "4g", "file_ids": [upload.id], "network_policy": build_allowlist("a.test")}
    request = {
        "tools": [build_shell_tool(skills=[build_inline_skill("other")], **setup)],
        "previous_response_id": first.id,
    }
    with pytest.raises(openai.BadRequestError, match="absent"):
        create_response([INLINE_FILE], tool_choice=UNKNOWN_TOOL, **request)
    with pytest.raises(openai.BadRequestError, match="No tool call found"):
        create_response([INLINE_FILE, STRAY_OUTPUT], **request)

    container = client.containers.retrieve(get_container_id(first))
    assert (container.memory_limit, container.network_policy, list_container_files(client, container.id)) == (
        "1g",
        None,
        {},
    )
    assert not list((server.data_directory / "containers" / container.id).glob("incoming-*"))
    second = create_response.run_commands(
        f"ls {SKILLS}; cat /proc/[0-9]*/comm | grep -c sleep", previous_response_id=first.id
    )
    assert (get_container_id(second), get_command_outputs(second)[0].stdout) == (container.id, "original\n1\n")


@pytest.mark.parametrize(
    ("environment", "field"),
    [
        ({"type": "container_reference", "container_id": "cntr_1", "file_ids": ["file-1"]}, "file_ids"),
        ({"type": "container_reference", "container_id": "cntr_1", "skills": [build_inline_skill()]}, "skills"),
        (
            {"type": "container_reference", "container_id": "cntr_1", "network_policy": build_allowlist("a.test")},
            "network_policy",
        ),
        ({"type": "container_auto", "files": ["file-1"]}, "files"),
        ({"type": "container_auto", "env": {"TZ": "UTC"}}, "env"),
        ({"type": "container_auto", "container_id": "cntr_1"}, "container_id"),
    ],
)
def test_unsupported_environment_field_is_rejected_with_param(create_response, environment, field):
    with pytest.raises(openai.BadRequestError) as raised:
        create_response(tools=[{"type": "shell", "environment": environment}])
    assert raised.value.param == f"tools[0].environment.{field}"


def test_container_metadata_is_stored_and_reference_accepts_empty_fields(server, client, model, create_response):
    for field in ("env", "files"):
        reply = server.request("POST", "/v1/containers", {"name": "c", field: {"a": "b"}})
        assert (reply.status, reply.json["error"]["param"]) == (400, field)
    container = client.containers.create(name="c", extra_body={"metadata": {"job": "nightly"}})
    assert client.containers.retrieve(container.id).metadata == {"job": "nightly"}

    model.queue_replies("One.", "Two.")
    environment = {"type": "container_reference", "container_id": container.id, "file_ids": [], "skills": None}
    first = create_response(tools=[{"type": "shell", "environment": environment}])
    assert get_container_id(create_response(tools=[tool.model_dump() for tool in first.tools])) == container.id


def test_explicit_container_follows_latest_but_not_numbered_version(client, create_response):
    followed, numbered = (
        client.skills.create(files=[build_skill_zip(name, n=b"1")]) for name in ("followed", "numbered")
    )
    skills = [build_skill_reference(followed, version="latest"), build_skill_reference(numbered, version="1")]
    container = client.containers.create(name="c", skills=skills)
    for skill in (followed, numbered):
        client.skills.versions.create(skill.id, files=[build_skill_zip(skill.name, n=b"2")], default=True)
    response = create_response.run_commands(f"cat {SKILLS}/*/n", tools=[build_shell_tool(container.id)])
    assert get_command_outputs(response)[0].stdout == "21"
    assert client.containers.retrieve(container.id).skills == [
        {"name": "followed", "skill_id": followed.id, "version": "2"},
        {"name": "numbered", "skill_id": numbered.id, "version": "1"},
    ]


def test_unchanged_skill_keeps_its_directory_when_another_is_added(create_response):
    rates = build_inline_skill("rates", archive=build_skill_zip("rates", rate=b"7"))
    first = create_response.run_commands(
        f"cd {SKILLS}/rates; sleep 600 & echo $! > /tmp/pid", tools=[build_shell_tool(skills=[rates])]
    )
    second = create_response.run_commands(
        f"cat /proc/$(cat /tmp/pid)/cwd/rate; ls {SKILLS}",
        tools=[build_shell_tool(skills=[rates, build_inline_skill("other")])],
        previous_response_id=first.id,
    )
    assert get_command_outputs(second)[0].stdout == "7other\nrates\n"


def test_replaced_container_adds_warning(client, model, create_response):
    first = create_response.run_commands("true", store=False)
    client.containers.delete(get_container_id(first))
    history = [item.to_dict() for item in first.output] + [{"role": "user", "content": "Go on."}]
    model.queue_replies("One.", "Two.")
    second = create_response(history, tools=[build_shell_tool()])
    [warning] = client.responses.retrieve(second.id).warnings
    assert warning["code"] == "container_replaced" and get_container_id(first) in warning["message"]
    third = create_response(tools=[build_shell_tool()], previous_response_id=second.id)
    assert "warnings" not in first.to_dict() | third.to_dict()


def test_job_creates_no_output_file_after_its_response_is_deleted(client, create_response):
    tools = [build_shell_tool(client.containers.create(name="c").id)]
    first = create_response.run_commands("job start 'until [ -e ready ]; do sleep 0.02; done; seq 100000'", tools=tools)
    client.responses.delete(first.id)
    second = create_response.run_commands("touch ready; job wait 1 >/dev/null 2>&1; ls /var/output", tools=tools)
    assert get_command_outputs(second)[0].stdout == ""


def test_background_run_attaches_files_to_existing_container(client, model, create_response):
    first = create_response.run_commands("true")
    second = wait_for_response(
        client,
        create_response.run_commands(
            "cat inline.txt", input=[INLINE_FILE], previous_response_id=first.id, background=True
        ).id,
    )
    assert (get_container_id(second), get_command_outputs(second)[0].stdout) == (get_container_id(first), "a")
    assert "inline.txt" in model.prompt_text
