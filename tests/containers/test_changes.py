"""`/v1/responses/{id}/changes`."""

import pytest

from tests.support.strict import build_shell_tool, get_container_id


@pytest.fixture
def list_changes(server):
    def list_all_pages(response, limit=100):
        changes, page = [], {"has_more": True}
        while page["has_more"]:
            cursor = f"&after={page['last_id']}" if changes else ""
            page = server.request("GET", f"/v1/responses/{response.id}/changes?limit={limit}{cursor}").json
            changes += page["data"]
        by_path = {change["path"].removeprefix("/mnt/data/"): change for change in changes}
        assert len(by_path) == len(changes)
        return by_path

    return list_all_pages


def test_changes_describe_each_kind_of_difference(server, create_response, list_changes):
    first = create_response.run_commands(
        "mkdir old empty; printf 10 | tee edited touched script replaced > old/deleted; ln -s edited link"
    )
    second = create_response.run_commands(
        "printf 99 > edited; touch touched ~/outside; chmod 755 script; rm -r old empty replaced; ln -sfn script link",
        r"mkdir -p new/empty replaced; printf abc > replaced/.a; touch $'caf\xe9'",
        previous_response_id=first.id,
    )
    create_response.run_commands("echo later > edited", previous_response_id=second.id)

    changes = list_changes(second)

    assert [(path, change["change"], change["type"], change["bytes"]) for path, change in changes.items()] == [
        ("caf\ufffd", "added", "file", 0),
        ("edited", "modified", "file", 2),
        ("empty", "deleted", "directory", 0),
        ("link", "modified", "symlink", 0),
        ("new/empty", "added", "directory", 0),
        ("old/deleted", "deleted", "file", 0),
        ("replaced", "deleted", "file", 0),
        ("replaced/.a", "added", "file", 3),
        ("script", "modified", "file", 2),
    ]
    assert (changes["script"]["mode"], changes["script"]["previous"]["mode"]) == (0o755, 0o644)
    assert (changes["link"]["target"], changes["link"]["previous"]["target"]) == ("script", "edited")
    assert list_changes(second, limit=1) == changes
    for index, change in enumerate(changes.values(), 1):
        page = server.request("GET", f"/v1/responses/{second.id}/changes?after={change['id']}").json
        assert page["data"] == list(changes.values())[index:]

    def download(path, version):
        url = f"/v1/responses/{second.id}/changes/{changes[path]['id']}/content?version={version}"
        reply = server.request("GET", url)
        return reply.body if reply.status == 200 else reply.status

    contents = [download(path, version) for path in ("edited", "old/deleted") for version in ("previous", "current")]
    assert (contents, download("link", "current")) == ([b"10", b"99", b"10", 404], 404)


def test_attachments_are_not_changes(client, model, create_response, list_changes):
    tools = [build_shell_tool(file_ids=[client.files.create(file=("a", b"a"), purpose="user_data").id])]
    assert list(list_changes(create_response.run_commands("cp a b", tools=tools))) == ["b"]
    model.queue_replies("Hello.")
    assert list_changes(create_response(tools=tools)) == {}


def test_unavailable_changes_are_errors(server, client, create_response):
    response = create_response.run_commands("touch a")
    url = f"/v1/responses/{response.id}/changes"
    other_headers = {"authorization": f"Bearer {server.create_key('changes-other-project')}"}
    assert server.request("GET", url, headers=other_headers).status == 404
    assert server.request("GET", f"{url}?after=chg_%C3%A9").json["error"]["param"] == "after"
    client.containers.delete(get_container_id(response))
    reply = server.request("GET", url)
    assert (reply.status, reply.json["error"]["code"]) == (409, "snapshot_not_found")
