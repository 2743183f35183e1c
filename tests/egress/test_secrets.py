"""Secrets end to end, from a real sandbox to mock hosts."""

import base64
import gzip
import json
import zlib

from tests.egress.test_guest_programs import require_program
from tests.support.hosts import build_allowlist
from tests.support.scripted_model import build_shell_reply
from tests.support.strict import build_shell_tool, get_container_id

pytestmark = require_program("curl")
SECRET_VALUE = "dummy-7f3a9c/secret+value"
MASK = "*" * len(SECRET_VALUE)
POLICY = build_allowlist(
    "api.test", "other.test", "plain.test", TOKEN=("api.test", SECRET_VALUE), PLAIN=("plain.test", SECRET_VALUE)
)
SEND_SECRET_COMMAND = 'curl -sS -H "Key: $TOKEN"'


def list_key_headers(host):
    return [request.headers["key"] for request in host.requests]


def test_host_receives_secret_and_container_sees_placeholder(sh, hosts, model):
    placeholder, *_ = sh(
        "printf $TOKEN",
        f"{SEND_SECRET_COMMAND} https://api.test/",
        "curl -sS -H 'Key: Bearer $TOKEN' https://api.test/",
        "curl -sS -u me:$TOKEN https://api.test/",
        "curl -sS -d $TOKEN https://api.test/?$TOKEN",
        policy=POLICY,
    )
    assert list_key_headers(hosts.api)[:2] == [SECRET_VALUE, f"Bearer {SECRET_VALUE}"]
    assert (
        hosts.api.requests[2].headers["authorization"]
        == f"Basic {base64.b64encode(f'me:{SECRET_VALUE}'.encode()).decode()}"
    )
    assert hosts.api.requests[3].path == f"/?{placeholder.stdout}" and SECRET_VALUE not in placeholder.stdout
    assert "only api.test, other.test, plain.test." in model.prompt_text and "$TOKEN to api.test" in model.prompt_text


def test_secret_is_not_sent_after_redirect_or_over_plain_http(sh, hosts):
    hosts.api.pages["/moved"] = lambda request: request.reply(status=302, location="https://other.test/")
    placeholders, *_ = sh(
        "echo $TOKEN $PLAIN",
        f"{SEND_SECRET_COMMAND} -L https://api.test/moved",
        'curl -sS -H "Key: $PLAIN" http://plain.test/',
        policy=POLICY,
    )
    assert list_key_headers(hosts.api) == [SECRET_VALUE]
    assert list_key_headers(hosts.other) + list_key_headers(hosts.plain) == placeholders.stdout.split()
    assert [record["secrets"] for record in sh.list_records()] == [["TOKEN"], [], []]


ECHO_HANDLERS = {
    "/header": lambda request, key: request.reply(x_echo=f"<{key.decode()}>"),
    "/error": lambda request, key: request.reply(b"<%b>" % key, 401),
    "/chunks": lambda request, key: request.reply(bytes([byte]) for byte in b"<%b>" % key),
    "/gzip": lambda request, key: request.reply(gzip.compress(b"<%b>" % key), content_encoding="gzip"),
    "/deflate": lambda request, key: request.reply([zlib.compress(b"<%b>" % key)], content_encoding="Deflate"),
}


def test_echoed_secret_is_redacted_and_never_stored(sh, hosts, model):
    hosts.api.pages["/*"] = lambda request: ECHO_HANDLERS[request.path](request, request.headers["key"].encode())
    hosts.api.pages["/basic"] = lambda request: request.reply(request.headers["authorization"].encode())
    hosts.api.pages["/brotli"] = lambda request: request.reply(SECRET_VALUE.encode(), content_encoding="br")
    model.queue_replies(
        build_shell_reply(
            *(f"{SEND_SECRET_COMMAND} -i --compressed https://api.test{path} | tee -a saved" for path in ECHO_HANDLERS),
            "curl -sS -u me:$TOKEN https://api.test/basic | tee -a saved",
            f"{SEND_SECRET_COMMAND} https://api.test/brotli | tee -a saved",
            "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline /etc/hosts",
        ),
        "Done.",
    )
    events = sh.create_response.stream_events(tools=[build_shell_tool(network_policy=POLICY)])
    final_response = events[-1]["response"]
    *echoed, basic, brotli, _ = (entry["stdout"] for entry in final_response["output"][1]["output"])
    assert all(f"<{MASK}>" in text for text in echoed)
    assert basic.rstrip("*=") == "Basic bWU6"
    assert "cannot be searched for secrets" in brotli
    assert {request.headers["accept-encoding"] for request in hosts.api.requests} == {"identity"}

    client = sh.server.client
    client.containers.create(name="sealed", network_policy=POLICY)
    stored = client.responses.retrieve(final_response["id"])
    sh.container_id = get_container_id(stored)
    haystacks = [
        json.dumps([events, model.requests, sh.list_records(), stored.to_dict()]).encode(),
        sh.server.log_path.read_bytes(),
    ]
    haystacks += [path.read_bytes() for path in sh.server.data_directory.rglob("*") if path.is_file()]
    assert any(f"<{MASK}>".encode() in haystack for haystack in haystacks[2:])
    for encoding in (SECRET_VALUE.encode()[:12], base64.b64encode(SECRET_VALUE.encode()[:12])):
        assert not any(encoding in haystack for haystack in haystacks)


def test_new_secret_value_applies_and_fork_keeps_placeholder(sh, hosts):
    sh("printf $TOKEN > saved", policy=POLICY)
    root_response_id, send_saved = sh.response.id, 'curl -sS -H "Key: $(cat saved)" https://api.test/'
    sh(
        send_saved,
        policy=build_allowlist("api.test", TOKEN=("api.test", "dummy-value-2")),
        previous_response_id=root_response_id,
    )
    sh(
        send_saved,
        policy=build_allowlist("api.test", TOKEN=("api.test", "dummy-value-3")),
        previous_response_id=root_response_id,
    )
    sh(send_saved, policy=build_allowlist("api.test"), previous_response_id=sh.response.id)
    assert list_key_headers(hosts.api)[:2] == ["dummy-value-2", "dummy-value-3"] and list_key_headers(hosts.api)[
        2
    ].startswith("placeholder_")


def test_secret_is_redacted_in_responses_of_other_hosts(sh, hosts):
    hosts.api.pages["/store"] = lambda request: request.reply(status=204)
    hosts.other.pages["/stored"] = lambda request: request.reply(
        f"<{list_key_headers(hosts.api)[0]}> admin-role".encode()
    )
    hosts.other.pages["/packed"] = lambda request: request.reply(gzip.compress(b"as it was"), content_encoding="gzip")
    _, stored, compressed = sh(
        f"{SEND_SECRET_COMMAND} https://api.test/store",
        "curl -sS -H 'Key: $TOKEN' https://other.test/stored",
        "curl -sS https://other.test/packed | gunzip",
        policy=build_allowlist(
            "api.test", "other.test", TOKEN=("api.test", SECRET_VALUE), SHORT=("api.test", "admin-role")
        ),
    )
    assert (stored.stdout, compressed.stdout, list_key_headers(hosts.other)[0]) == (
        f"<{MASK}> admin-role",
        "as it was",
        "$TOKEN",
    )
