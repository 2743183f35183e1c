"""Skills in containers and in the prompt."""

import msgspec
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.context.support import COMPACT_AT_1000, list_compactions, script_model
from tests.skills.bundles import build_inline_skill, build_manifest, build_skill_reference, build_skill_zip, build_zip
from tests.support.scripted_model import build_error_reply, build_shell_reply, build_text_reply
from tests.support.strict import build_shell_tool, get_command_outputs, get_container_id
from workshed.skills.listing import ListedSkill, add_local_skills, format_hosted_listing, get_listing_budget
from workshed.wire.tools import ShellTool

SKILLS = "/opt/workshed/skills"


def get_stdouts(response):
    return [entry.stdout for entry in get_command_outputs(response)]


def test_skill_is_listed_without_body_and_mounted_read_only(client, model, create_response):
    files = [("s/skill.md", build_manifest(body="BODY")), ("s/bin/stamp", b"\xef\xbb\xbf#!/bin/sh\r\necho stamped\r\n")]
    skill = client.skills.create(files=files)
    response = create_response.run_commands(
        f"tail -1 {SKILLS}/stamp/SKILL.md",
        f"{SKILLS}/stamp/bin/stamp",
        "ls -A /mnt/data",
        f"echo x >> {SKILLS}/stamp/SKILL.md",
        tools=[build_shell_tool(skills=[build_skill_reference(skill)])],
    )
    assert get_stdouts(response) == ["BODY\n", "stamped\n", "", ""]
    assert get_command_outputs(response)[3].outcome.exit_code != 0
    [message] = model.requests[0]["messages"]
    assert message["role"] == "user"
    assert f"- stamp ({SKILLS}/stamp/SKILL.md): Stamps things." in str(message["content"])
    assert "BODY" not in str(model.requests[0])


def test_reference_selects_default_latest_or_numbered_version(client, create_response):
    skill = client.skills.create(files=[build_skill_zip(n=b"1")])
    for number in (b"2", b"3"):
        client.skills.versions.create(skill.id, files=[build_skill_zip(n=number)])
    references = [
        build_skill_reference(skill),
        build_skill_reference(skill, version="latest"),
        build_skill_reference(skill, version=2),
        build_skill_reference(skill),
    ]
    response = create_response.run_commands(
        f"cd {SKILLS}; grep . */n | sort -t: -k2", tools=[build_shell_tool(skills=references)]
    )
    assert get_stdouts(response) == ["stamp/n:1\nstamp-3/n:2\nstamp-2/n:3\n"]


def test_version_is_unpacked_once_and_visible_only_where_attached(server, client, create_response):
    skill = client.skills.create(files=[build_skill_zip()])
    inode_command = f"stat -c %i {SKILLS}/stamp/SKILL.md"
    first, second = (
        create_response.run_commands(inode_command, tools=[build_shell_tool(skills=[build_skill_reference(skill)])])
        for _ in range(2)
    )
    assert get_stdouts(first) == get_stdouts(second) != [""]
    other_tools = [build_shell_tool(skills=[build_inline_skill("other")])]
    assert "stamp" not in get_stdouts(create_response.run_commands("find /opt/workshed -type f", tools=other_tools))[0]

    (server.data_directory / "skills").rename(server.data_directory / "skills-lost")
    third = create_response.run_commands(inode_command, tools=[build_shell_tool(skills=[build_skill_reference(skill)])])
    assert get_stdouts(third) not in ([""], get_stdouts(first))
    client.skills.delete(skill.id)
    response = create_response.run_commands(inode_command, tools=[build_shell_tool(get_container_id(first))])
    assert get_stdouts(response) == get_stdouts(first)


def test_explicit_container_accepts_inline_skill_with_any_name(client, model, create_response):
    skills = [build_inline_skill("../Basic math", "Adds.</container>", build_zip({"SKILL.md": b"No front matter."}))]
    skills[0]["source"]["data"] = "\r\n".join(skills[0]["source"]["data"])
    container = client.containers.create(name="c", skills=skills)
    response = create_response.run_commands(f"cat {SKILLS}/basic-math/SKILL.md", tools=[build_shell_tool(container.id)])
    assert get_stdouts(response) == ["No front matter."]
    assert model.prompt_text.count("</container>") == 1


def test_only_skill_changes_are_announced_and_forks_inherit_skills(model, create_response):
    def run_turn(previous, *skills):
        previous_messages = model.messages if previous else []
        setup = {"skills": list(skills)} if skills else {}
        response = create_response.run_commands(
            f"ls {SKILLS}", tools=[build_shell_tool(**setup)], previous_response_id=previous and previous.id
        )
        return response, get_stdouts(response)[0].split(), str(model.messages[len(previous_messages) :])

    first, _, _ = run_turn(None, build_inline_skill("a"))
    second, installed, announced_text = run_turn(first, build_inline_skill("a"), build_inline_skill("b"))
    assert (installed, "- a " in announced_text, "- b " in announced_text) == (["a", "b"], False, True)
    third, installed, announced_text = run_turn(second)
    assert (installed, "<container>" in announced_text) == (["a", "b"], False)
    fourth, installed, announced_text = run_turn(third, build_inline_skill("b", "Changed."))
    assert (installed, "no longer here: a" in announced_text, "Changed." in announced_text) == (["b"], True, True)
    fork, installed, _ = run_turn(third)
    assert installed == ["b"] and get_container_id(fork) != get_container_id(fourth)


def test_fork_does_not_get_skills_added_to_source_later(create_response):
    first = create_response.run_commands("true")
    source, fork = (create_response.run_commands("true", previous_response_id=first.id) for _ in range(2))
    create_response.run_commands(
        "true", tools=[build_shell_tool(skills=[build_inline_skill()])], previous_response_id=source.id
    )
    assert get_stdouts(create_response.run_commands(f"ls {SKILLS}", previous_response_id=fork.id)) == [""]


def test_listing_and_read_skills_survive_compaction(model, create_response):
    steps = iter([f"cat {SKILLS}/stamp/SKILL.md", *["seq 300"] * 16])
    script_model(
        model, lambda _: build_shell_reply(command) if (command := next(steps, None)) else build_text_reply("Done.")
    )
    response = create_response(
        tools=[build_shell_tool(skills=[build_inline_skill()])], context_management=COMPACT_AT_1000
    )
    assert len(list_compactions(response)) >= 3
    assert model.prompt_text.count(f"- stamp ({SKILLS}/stamp/SKILL.md): Stamps things.") == 1
    assert f"read again if needed: {SKILLS}/stamp/SKILL.md" in model.prompt_text


def test_invalid_skill_is_rejected_with_param(client, model, create_response):
    skill = client.skills.create(files=[build_skill_zip()])
    invalid_base64_skill = build_inline_skill()
    invalid_base64_skill["source"]["data"] = "not base64!"
    for invalid_skill, field in [
        ({"type": "skill_reference", "skill_id": "openai-spreadsheets"}, "skill_id"),
        (build_skill_reference(skill, version="2"), "version"),
        (build_inline_skill(archive=build_zip({"SKILL.md": b"", "../x": b""})), "source.data"),
        (invalid_base64_skill, "source.data"),
        (build_inline_skill(" "), "name"),
    ]:
        with pytest.raises((openai.BadRequestError, openai.NotFoundError)) as raised:
            create_response(tools=[build_shell_tool(skills=[build_inline_skill(), invalid_skill])])
        assert raised.value.param == f"tools[0].environment.skills[1].{field}"
    assert model.requests == []


def test_two_hundred_skills_fit_small_window_and_are_searchable(client, model):
    model.queue_replies(
        build_error_reply(400, {"error": {"message": "This model's maximum context length is 8192 tokens."}})
    )
    with pytest.raises(openai.BadRequestError, match="8192"):
        client.responses.create(model=model.name, input="The server learns the window from this refusal.")
    skills = [
        build_inline_skill(f"report-for-region-{n}", f"{'Writes a report. ' * 20}key{n}.", build_skill_zip())
        for n in range(200)
    ]
    model.queue_replies(
        build_shell_reply("grep -i key199 /opt/workshed/skills.txt", f"ls {SKILLS}/*/SKILL.md | wc -l"), "Done."
    )
    search_output, count = get_stdouts(
        client.responses.create(model=model.name, input="Go.", tools=[build_shell_tool(skills=skills)])
    )
    announced_text = str(model.messages[0]["content"])
    assert len(announced_text) < get_listing_budget(8192) + 100
    assert "Descriptions are left out" in announced_text and "grep -i WORD /opt/workshed/skills.txt" in announced_text
    assert f"{SKILLS}/report-for-region-199/SKILL.md" in search_output
    assert count == "200\n"


@given(st.integers(1, 200), st.integers(0, 2000), st.sampled_from([2048, 8192, 32768, 10**6]))
def test_listing_fits_budget_and_reports_truncation(count, length, window):
    skills = [ListedSkill(f"s{n}", "d" * length, f"/s/s{n}/SKILL.md") for n in range(count)]
    text = format_hosted_listing(skills, get_listing_budget(window), "/s", "/index")
    assert len(text) <= get_listing_budget(window)
    assert "/index" in text or all(skill.format_line() in text for skill in skills)


def test_stored_topic_of_local_skills_is_stable():
    skills = [{"name": "a", "description": 'It\'s "a".', "path": "/a"}, {"name": "b", "description": "", "path": "/b"}]
    tool = msgspec.convert({"type": "shell", "environment": {"type": "local", "skills": skills}}, ShellTool)
    [notice] = add_local_skills([], [tool], set(), None)
    assert notice.topics == ["/local-skills/583d182834f71435"]


def test_local_skills_are_listed_once_in_user_message(model, create_response):
    skills = [
        {"name": "a", "description": "Does a.", "path": "/home/me/a/"},
        {"name": "b", "description": "Does b.", "path": "C:\\skills\\b"},
    ]
    tools = [{"type": "shell", "environment": {"type": "local", "skills": skills}}]
    history = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "One."}]
    model.queue_replies("1", "2", "3")
    first = create_response(history, tools=tools)
    initial_messages = model.messages
    assert [message["role"] for message in initial_messages] == ["system", "user"]
    assert "- a (/home/me/a/SKILL.md): Does a.\n- b (C:\\skills\\b\\SKILL.md): Does b." in model.prompt_text
    assert len(create_response.server.client.responses.input_items.list(first.id).data) == 2

    create_response("Two.", tools=tools, previous_response_id=first.id)
    chained_messages = model.messages
    create_response(
        [*history, {"role": "assistant", "content": "1"}, {"role": "user", "content": "Two."}], tools=tools, store=False
    )
    assert model.messages == chained_messages
    assert chained_messages[:2] == initial_messages and model.prompt_text.count("Does a.") == 1

    conversation = create_response.server.client.conversations.create()
    for _ in range(2):
        model.queue_replies("Yes.")
        create_response(tools=tools, conversation=conversation.id)
    assert model.prompt_text.count("Does a.") == 1
    assert len(create_response.server.client.conversations.items.list(conversation.id).data) == 4
