"""Which files a message cites, and the content that a cited id serves."""

import io
import tarfile
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.containers.conftest import list_container_files, read_container_file
from tests.support.scripted_model import Reply, build_call_reply, build_shell_reply, build_text_reply
from tests.support.strict import ResponseFactory, build_shell_tool, get_citations, get_command_outputs, get_container_id


def list_cited_spans(response):
    return [
        (citation.filename, response.output_text[citation.start_index : citation.end_index])
        for citation in get_citations(response)
    ]


def list_cited_names(response):
    return [citation.filename for citation in get_citations(response)]


def list_warning_messages(response):
    warnings = response.model_extra.get("warnings", ())
    return [warning["message"] for warning in warnings if warning["code"] == "file_not_cited"]


def test_citations_name_only_existing_files(model, create_response):
    answer = build_text_reply("😀 [One](sandbox:/mnt/", "data/one.txt) and [none](sandbox:/mnt/data/never.txt).")
    model.queue_replies(build_shell_reply("echo 1 > one.txt; mkdir out; echo 2 > out/two.txt"), answer)

    events = create_response.stream_events(tools=[build_shell_tool()])

    [part] = events[-1]["response"]["output"][-1]["content"]
    assert [event["annotation"] for event in events if "annotation" in event] == part["annotations"]
    spans = [
        (citation["filename"], part["text"][citation["start_index"] : citation["end_index"]])
        for citation in part["annotations"]
    ]
    assert spans == [("one.txt", "sandbox:/mnt/data/one.txt"), ("two.txt", "")]


@pytest.mark.parametrize(
    ("name", "prefix", "link", "suffix"),
    [
        ("Q3 sales (final).csv", "[it](", "Q3 sales (final).csv", ")."),
        ("Q3 sales (final).csv", "[it](", "Q3%20sales%20%28final%29.csv", ")"),
        ("100%25.txt", "<", "100%25.txt", ">"),
        ("a.csv", "It is at ", "a.csv", ". Enjoy."),
        ("报告.csv", "见", "报告.csv", "。谢谢"),
    ],
)
def test_link_is_recognized_in_any_syntax(model, create_response, name, prefix, link, suffix):
    model.queue_replies(build_shell_reply(f"touch '{name}'"), f"{prefix}sandbox:/mnt/data/{link}{suffix}")
    assert list_cited_spans(create_response(tools=[build_shell_tool()])) == [(name, f"sandbox:/mnt/data/{link}")]


def test_every_form_of_link_is_cited_at_its_url(model, create_response):
    forms = [
        ("[/mnt/data/.out/a]({})", "/mnt/data/.out/a"),
        ('[b]({} "title")', ".out/b"),
        ("![c](<{}>)", "./.out/c"),
        ("[d]: {}", ".out/d"),
        ('<img src="{}">', ".out/e"),
        ("It is in `{}`.", "/mnt/data/.out/f"),
        ("[g]({}#L3)", "file:///mnt/data/.out/g"),
        ("[h]({}:12)", "sandbox://mnt/data/.out/h"),
        ("[i]({})", "sandbox:.out/i"),
        ("[j]({})", r"mnt/data/.out/j\_1"),
    ]
    other_text = "[k](https://example.test/mnt/data/.out/k) /srv/mnt/data/.out/k .out/k"
    answer = "\n".join([*(form.format(url) for form, url in forms), other_text])
    model.queue_replies(build_shell_reply("mkdir .out; touch .out/{a..k} .out/j_1"), answer)
    spans = list_cited_spans(create_response(tools=[build_shell_tool()]))
    assert spans == list(zip([*"abcdefghi", "j_1"], [url for _, url in forms], strict=True))


def test_upload_is_cited_only_by_link_syntax(client, model, create_response):
    uploads = [client.files.create(file=(name, b"1"), purpose="user_data").id for name in "ab"]
    model.queue_replies("I read /mnt/data/a and [this](/mnt/data/b).")
    assert list_cited_names(create_response(tools=[build_shell_tool(file_ids=uploads)])) == ["b"]


def build_archive(filename, paths):
    buffer = io.BytesIO()
    if filename.endswith(".zip"):
        with zipfile.ZipFile(buffer, "w") as archive:
            for path in paths:
                archive.writestr(path, "10")
    else:
        with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
            for member in map(tarfile.TarInfo, paths):
                member.size = 2
                archive.addfile(member, io.BytesIO(b"10"))
    return filename, buffer.getvalue()


@pytest.mark.parametrize(
    ("filename", "extract_command"),
    [
        ("in.zip", "python3 -m zipfile -e in.zip ."),
        ("in.zip", "python3 -m zipfile -e in.zip .; rm in.zip"),
        ("in.tar.gz", "tar xf in.tar.gz; rm in.tar.gz"),
    ],
)
def test_files_from_attached_archive_are_not_results(client, create_response, filename, extract_command):
    archive = build_archive(filename, [f"{index}.txt" for index in range(200)])
    upload = client.files.create(file=archive, purpose="user_data")
    response = create_response.run_commands(
        f"{extract_command}; printf 99 > 7.txt; mkdir out; echo 1 > out/summary.md",
        tools=[build_shell_tool(file_ids=[upload.id])],
    )
    assert (list_cited_names(response), list_warning_messages(response)) == (["7.txt", "summary.md"], [])


@pytest.mark.parametrize("filename", ["in.zip", "in.tar.gz"])
def test_file_with_old_mtime_is_result_if_no_archive_has_it(client, create_response, filename):
    upload = client.files.create(file=build_archive(filename, ["d/a"]), purpose="user_data")
    response = create_response.run_commands(
        f"python3 -c \"import shutil; shutil.unpack_archive('{filename}')\"; touch -d 2020-01-01 downloaded",
        tools=[build_shell_tool(file_ids=[upload.id])],
    )
    assert list_cited_names(response) == ["downloaded"]


def test_file_with_non_utf8_name_is_named_in_warning(client, create_response):
    response = create_response.run_commands(r"touch $'caf\xe9.csv' tea.csv")
    assert list_cited_names(response) == list(list_container_files(client, get_container_id(response))) == ["tea.csv"]
    [message] = list_warning_messages(response)
    assert r"/mnt/data/caf\xe9.csv" in message


def test_answer_cites_files_made_before_function_call(model, create_response):
    tools = [build_shell_tool(), {"type": "function", "name": "ask", "parameters": {"type": "object"}}]
    model.queue_replies(build_shell_reply("echo 1 > chart"), build_call_reply("ask"), "Done.", "Welcome.")
    first = create_response(tools=tools)
    output = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "yes"}
    second = create_response([output], tools=tools, previous_response_id=first.id)
    third = create_response("Thanks.", tools=tools, previous_response_id=second.id)
    assert (list_cited_names(second), list_cited_names(third)) == (["chart"], [])


def test_unstored_answer_cites_files_made_before_function_call(model, create_response, container):
    tools = [build_shell_tool(container), {"type": "function", "name": "ask", "parameters": {"type": "object"}}]
    create_response.run_commands("touch earlier; sleep 0.02", tools=tools)
    model.queue_replies(build_shell_reply("echo 1 > chart"), build_call_reply("ask"), "Done.")
    history = [{"role": "user", "content": "Go."}]
    first = create_response(history, tools=tools, store=False)
    history += [item.model_dump(exclude_none=True) for item in first.output]
    history.append({"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "yes"})
    assert list_cited_names(create_response(history, tools=tools, store=False)) == ["chart"]


def test_run_does_not_cite_file_of_run_that_answers_later(server, backend, model, container):
    tools, may_answer, later_model = [build_shell_tool(container)], threading.Event(), backend.create_script()
    has_started = threading.Event()
    # The first run takes its start snapshot before the second writes, and answers before the second does.
    model.queue_replies(
        build_shell_reply("true"),
        # File times have the resolution of a kernel tick, so the pause separates the two runs' commands.
        lambda _: Reply([has_started.set() or 0, may_answer, 0.05, *build_shell_reply("touch $((1))").steps]),
        "Done.",
    )
    may_finish = threading.Event()
    later_model.queue_replies(
        build_shell_reply("touch $((1 + 1))x"),
        lambda _: Reply([may_answer.set() or 0, may_finish, *build_text_reply("Done.").steps]),
    )
    with ThreadPoolExecutor() as pool:
        first = pool.submit(ResponseFactory(server, model), tools=tools)
        has_started.wait(20)
        time.sleep(0.05)
        second = pool.submit(ResponseFactory(server, later_model), tools=tools)
        first_names = list_cited_names(first.result())
        may_finish.set()
    assert (first_names, list_cited_names(second.result())) == (["1"], ["2x"])


def run_overlapping_commands(server, backend, container, commands):
    """Start a run for each command. All are executing from before the first write until after the last."""

    def build_barrier(name):
        wait = f"until set -- /tmp/{name}-*; [ $# = {len(commands)} ]; do sleep 0.02; done"
        return f"touch /tmp/{name}-$$; {wait}"

    def run_command(command):
        create_response = ResponseFactory(server, backend.create_script())
        script = f"{build_barrier('started')}; {command}; {build_barrier('written')}"
        return create_response.run_commands(script, tools=[build_shell_tool(container)])

    with ThreadPoolExecutor(len(commands)) as pool:
        return list(pool.map(run_command, commands))


def test_concurrent_runs_cite_only_their_own_files(server, backend, container):
    commands = [f"echo {index} > result-{index}.txt" for index in range(6)]
    commands += [f"mkdir run{index}; echo {index} > run{index}/out.txt" for index in range(6, 12)]
    responses = run_overlapping_commands(server, backend, container, commands)
    contents = [[read_container_file(server.client, file) for file in get_citations(item)] for item in responses]
    assert contents == [[b"%d\n" % index] for index in range(12)]


def test_file_with_unknown_author_is_named_in_warning(server, backend, container):
    for response in run_overlapping_commands(server, backend, container, ["touch $((6 * 7))x", "true"]):
        [message] = list_warning_messages(response)
        assert (list_cited_names(response), "/mnt/data/42x" in message) == ([], True)


def test_citing_sparse_or_touched_files_stores_no_copy(server, client, model, create_response):
    def measure_stored_bytes():
        return sum(path.stat().st_size for path in (server.data_directory / "blobs").rglob("*") if path.is_file())

    response = create_response.run_commands("head -c 1M /dev/urandom > random")
    initial_bytes = measure_stored_bytes()
    model.queue_replies(build_shell_reply("touch random; truncate -s 300M a b; truncate -s 3M c"), "[it](random)")
    response = create_response(tools=[build_shell_tool()], previous_response_id=response.id)
    assert list_cited_names(response) == ["random", "a", "b", "c"]
    assert read_container_file(client, get_citations(response)[-1]) == bytes(3 * 2**20)
    assert measure_stored_bytes() - initial_bytes < 2**16


def test_cited_content_ends_with_last_response_that_cites_it(client, model, create_response, container):
    tools = [build_shell_tool(container)]
    first = create_response.run_commands("echo one > a", tools=tools)
    model.queue_replies("[a](a)")
    second = create_response(tools=tools)
    create_response.run_commands("echo two > a", tools=tools)
    [citation] = get_citations(first)
    client.responses.delete(first.id)
    assert (get_citations(second)[0].file_id, read_container_file(client, citation)) == (citation.file_id, b"one\n")
    client.responses.delete(second.id)
    with pytest.raises(openai.NotFoundError):
        read_container_file(client, citation)


def test_uncited_file_gets_new_id_at_same_size_and_mtime(client, create_response):
    first = create_response.run_commands("printf 10 > .a; touch -d 2020-01-01 .a")
    old_file = list_container_files(client, get_container_id(first))[".a"]
    create_response.run_commands("printf 99 > .a; touch -d 2020-01-01 .a", previous_response_id=first.id)
    new_file = list_container_files(client, get_container_id(first))[".a"]
    assert old_file.id != new_file.id
    assert read_container_file(client, old_file) == read_container_file(client, new_file) == b"99"


def test_upload_id_serves_latest_content(client, create_response, container):
    upload = client.containers.files.create(container, file=("a", b"10"))
    response = create_response.run_commands("sleep 0.02; printf 99 > a", tools=[build_shell_tool(container)])
    [listed_file] = client.containers.files.list(container)
    assert (listed_file.id, listed_file.source) == (get_citations(response)[0].file_id, "assistant")
    assert read_container_file(client, upload) == b"99"


def test_cited_id_works_as_upload_id(server, client, model, create_response):
    first = create_response.run_commands("echo cited > a.txt; touch .uncited")
    create_response.run_commands("echo later > a.txt", previous_response_id=first.id)
    file_id = get_citations(first)[0].file_id
    assert client.files.content(file_id).read() == b"cited\n"
    copy = client.containers.create(name="copy", file_ids=[file_id])
    assert read_container_file(client, list_container_files(client, copy.id)["a.txt"]) == b"cited\n"
    message = {"role": "user", "content": [{"type": "input_file", "file_id": file_id}]}
    assert get_command_outputs(create_response.run_commands("cat a.txt", input=[message]))[0].stdout == "cited\n"
    model.queue_replies("Read.")
    create_response([message])
    assert "cited" in model.prompt_text
    with pytest.raises(openai.NotFoundError):
        server.create_client(server.create_key("citations-other-project")).files.content(file_id)
    with pytest.raises(openai.NotFoundError, match="/v1/containers/"):
        client.files.content(list_container_files(client, get_container_id(first))[".uncited"].id)


def test_link_does_not_cite_prefix_of_its_path(client, model, create_response):
    uploads = [client.files.create(file=(name, b""), purpose="user_data").id for name in ("a.csv", "b")]
    model.queue_replies(build_shell_reply("touch 'b c'"), "[x](sandbox:/mnt/data/a.csv.gz) [y](sandbox:/mnt/data/b c)")
    response = create_response(tools=[build_shell_tool(file_ids=uploads)])
    assert list_cited_spans(response) == [("b c", "sandbox:/mnt/data/b c")]


def test_uploads_ignored_files_and_symlinks_are_not_cited(server, client, model, create_response):
    upload = client.files.create(file=("given", b""), purpose="user_data")
    create_ignored_files = "mkdir .git node_modules __pycache__; touch .git/a node_modules/b __pycache__/c .hidden"
    model.queue_replies(
        build_shell_reply(f"{create_ignored_files}; ln -s {server.config} link; mkfifo fifo; touch result"),
        "sandbox:/mnt/data/link sandbox:/mnt/data/fifo sandbox:/mnt/data/../../../api-key",
    )
    assert list_cited_spans(create_response(tools=[build_shell_tool(file_ids=[upload.id])])) == [("result", "")]


def test_cited_file_content_is_immutable(client, create_response):
    first = create_response.run_commands("echo one > a; echo same > b")
    second = create_response.run_commands("echo two >> a", previous_response_id=first.id)
    third = create_response.run_commands("rm a", previous_response_id=second.id)
    assert [[name for name, _ in list_cited_spans(response)] for response in (first, second, third)] == [
        ["a", "b"],
        ["a"],
        [],
    ]
    assert [read_container_file(client, get_citations(response)[0]) for response in (first, second)] == [
        b"one\n",
        b"one\ntwo\n",
    ]
    assert list(list_container_files(client, get_container_id(first))) == ["b"]


def test_deleting_old_citation_keeps_newer_file(client, create_response):
    first = create_response.run_commands("echo one > a")
    second = create_response.run_commands("echo two, longer > a", previous_response_id=first.id)
    client.containers.files.delete(get_citations(first)[0].file_id, container_id=get_container_id(first))
    response = create_response.run_commands("cat a", previous_response_id=second.id)
    assert get_command_outputs(response)[0].stdout == "two, longer\n"


def test_citation_limit_prefers_shallowest_files(client, create_response):
    response = create_response.run_commands("mkdir many; touch many/{1..150} summary")
    assert (len(get_citations(response)), get_citations(response)[0].filename) == (100, "summary")
    assert "/mnt/data/many/54, " in list_warning_messages(response)[0]
    assert len(list_container_files(client, get_container_id(response), limit=100)) == 151


def test_ignored_file_keeps_id_and_is_cited_when_linked(client, model, create_response):
    first = create_response.run_commands("mkdir .cache; touch .cache/a .b")
    initial_files = list_container_files(client, get_container_id(first))
    second = create_response.run_commands("true", previous_response_id=first.id)
    assert (set(initial_files), list_container_files(client, get_container_id(first))) == (
        {".cache/a", ".b"},
        initial_files,
    )
    model.queue_replies("See sandbox:/mnt/data/.cache/a")
    response = create_response(tools=[build_shell_tool()], previous_response_id=second.id)
    assert list_cited_spans(response) == [("a", "sandbox:/mnt/data/.cache/a")]


def test_replaced_file_with_same_size_and_mtime_is_cited_again(client, create_response):
    first = create_response.run_commands("printf one > a; touch -d 2020-01-01 a")
    second = create_response.run_commands(
        "sleep 0.02; printf two > ~/b; touch -r a ~/b; cp -p ~/b a", previous_response_id=first.id
    )
    assert [read_container_file(client, file) for response in (first, second) for file in get_citations(response)] == [
        b"one",
        b"two",
    ]


def test_file_is_cited_after_restart_only_if_content_changed(start_server, model):
    server = start_server()
    first = ResponseFactory(server, model).run_commands("printf one | tee a b > c; touch -d 2020-01-01 a; sleep 0.02")
    server.stop()
    server.start()
    replace_command = "printf two > ~/a; touch -r a ~/a; cp -p ~/a a; chmod +x b"
    second = ResponseFactory(server, model).run_commands(replace_command, previous_response_id=first.id)
    assert [(file.filename, read_container_file(server.client, file)) for file in get_citations(second)] == [
        ("a", b"two")
    ]
    assert read_container_file(server.client, get_citations(first)[0]) == b"one"
    assert (
        read_container_file(server.client, list_container_files(server.client, get_container_id(first))["a"]) == b"two"
    )


def test_virtualenv_with_any_name_is_ignored(client, model, create_response):
    first = create_response.run_commands(
        "mkdir -p bin tools/bin; touch bin/mine tools/{pyvenv.cfg,bin/activate,result.csv}"
    )
    initial_files = list_container_files(client, get_container_id(first))
    assert ([name for name, _ in list_cited_spans(first)], len(initial_files)) == (["mine", "result.csv"], 4)
    second = create_response.run_commands("true", previous_response_id=first.id)
    assert (list_cited_spans(second), list_container_files(client, get_container_id(first))) == ([], initial_files)
    model.queue_replies("See sandbox:/mnt/data/tools/bin/activate")
    response = create_response(tools=[build_shell_tool()], previous_response_id=second.id)
    assert [name for name, _ in list_cited_spans(response)] == ["activate"]


def test_large_workspace_listing_reflects_every_change(server, container):
    def run_and_get_newest_file(command):
        server.request("POST", f"/v1/containers/{container}/exec", {"command": command})
        pages = [server.request("GET", f"/v1/containers/{container}/files?limit=1").json["data"] for _ in range(3)]
        assert pages[0] == pages[1] == pages[2]
        return pages[0][0]["path"].removeprefix("/mnt/data/"), pages[0][0]["bytes"]

    previous_newest = run_and_get_newest_file("mkdir -p many .hidden/deep; touch many/{1..600}")
    assert run_and_get_newest_file("touch .hidden/deep/a") == (".hidden/deep/a", 0)
    assert run_and_get_newest_file("echo more >> .hidden/deep/a") == (".hidden/deep/a", 5)
    assert run_and_get_newest_file("mv .hidden shown") == ("shown/deep/a", 5)
    assert run_and_get_newest_file("rm -r shown") == previous_newest


def test_pages_of_listing_show_one_moment(server, client, container):
    def run_command(command):
        server.request("POST", f"/v1/containers/{container}/exec", {"command": command})

    run_command("touch {1..5}")
    first_page = client.containers.files.list(container, limit=2, order="asc")
    run_command("sleep 0.02; echo changed | tee {1..6}")
    files = list(first_page)
    assert [file.bytes for file in files] == [0] * 5
    assert len(client.containers.files.list(container, after=files[-1].id, order="asc").data) == 6
