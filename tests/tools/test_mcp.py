"""The `mcp` tool against real MCP servers on loopback."""

import json
import re
import sys

import httpx2
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.runs.support import stream_twice
from tests.support.hosts import MockHost
from tests.support.scripted_model import build_call_reply, build_calls_reply
from tests.support.strict import ResponseFactory
from tests.tools.mcp_server import PIXEL
from tests.tools.support import TOKEN, build_approval, build_mcp_tool
from workshed.egress.routes import RouteResolver
from workshed.egress.settings import EgressSettings
from workshed.tools.mcp.credentials import find_secrets, redact_secrets
from workshed.tools.mcp.session import build_function_name, check_mcp_installed
from workshed.tools.mcp.transport import CheckedTransport
from workshed.wire.errors import ApiError

KEY, PATH_KEY = "key-b81d03aa65", "path-77c0de9912"


@pytest.fixture
def shop(shop_server):
    shop_server.orders.clear()
    shop_server.headers.clear()
    shop_server.call_started.clear()
    shop_server.call_ended.clear()
    shop_server.error_status = None
    return shop_server


@pytest.fixture
def create_response(networked_server, model, shop):
    return ResponseFactory(networked_server, model)


def list_offered_tools(model):
    return [tool["function"]["name"].removeprefix("mcp_shop__") for tool in model.requests[-1].get("tools", ())]


def list_item_types(response):
    return [item.type for item in response.output]


@pytest.mark.parametrize("path", ["mcp", "sse"])
def test_tools_are_listed_and_called(create_response, model, shop, path):
    model.queue_replies(build_call_reply("mcp_shop__price", item="tea"), "Three coins.")
    response = create_response(tools=[build_mcp_tool(f"https://shop.test/{path}", server_description="A tea shop.")])

    listing, mcp_call, _ = response.output
    assert (listing.tools[0].name, listing.tools[0].annotations) == ("price", {"readOnlyHint": True})
    assert (mcp_call.server_label, mcp_call.name, mcp_call.output, mcp_call.status) == (
        "shop",
        "price",
        "tea: 3 coins",
        "completed",
    )
    function = model.requests[0]["tools"][0]["function"]
    assert function["parameters"]["required"] == ["item"] and "A tea shop." in function["description"]
    assert model.tool_results == ["tea: 3 coins"]
    assert {headers["host"] for headers in shop.headers} == {"shop.test"}
    assert create_response.server.client.responses.retrieve(response.id) == response


def test_events_follow_protocol(create_response, model):
    model.queue_replies(
        build_calls_reply(("mcp_shop__price", {"item": "tea"}), ("mcp_shop__price", {"item": "unicorn"})), "Done."
    )
    events = create_response.stream_events(tools=[build_mcp_tool()])
    names = [[e["type"].removeprefix("response.") for e in events if e.get("output_index") == n] for n in range(3)]
    start = ["mcp_call.in_progress", "mcp_call_arguments.delta", "mcp_call_arguments.done"]
    assert [event_types[1:-1] for event_types in names] == [
        ["mcp_list_tools.in_progress", "mcp_list_tools.completed"],
        [*start, "mcp_call.completed"],
        [*start, "mcp_call.failed"],
    ]
    assert events[-1]["response"]["output"][2]["error"]["type"] == "mcp_tool_execution_error"
    assert "we have none" in model.tool_results[1]


def test_listing_in_history_is_reused(create_response, model, shop):
    model.queue_replies("Hello.", "Again.", "More.")
    first = create_response(tools=[build_mcp_tool(allowed_tools=["price"])])
    shop.headers.clear()
    second = create_response(tools=[build_mcp_tool(allowed_tools=["price"])], previous_response_id=first.id)
    assert (list_item_types(second), list_offered_tools(model), shop.headers) == (["message"], ["price"], [])

    create_response(tools=[build_mcp_tool(allowed_tools=["price", "order"])], previous_response_id=second.id)
    assert list_offered_tools(model) == ["price", "order"]


@pytest.mark.parametrize(
    ("allowed_tools", "expected_names"),
    [(["price"], ["price"]), ({"read_only": True}, ["price"]), ({"tool_names": ["photo"]}, ["photo"]), ([], [])],
)
def test_only_allowed_tools_are_offered_or_called(create_response, model, shop, allowed_tools, expected_names):
    model.queue_replies(build_call_reply("mcp_shop__order", item="tea"), "Sorry.")
    response = create_response(tools=[build_mcp_tool(allowed_tools=allowed_tools)])
    assert list_offered_tools(model) == [tool.name for tool in response.output[0].tools] == expected_names
    assert shop.orders == [] and "mcp_call" not in list_item_types(response)


def test_tool_choice_selects_server_or_tool(create_response, model):
    model.queue_replies(build_call_reply("mcp_shop__price", item="tea"), "Done.")
    create_response(tools=[build_mcp_tool()], tool_choice={"type": "mcp", "server_label": "shop", "name": "price"})
    assert model.requests[0]["tool_choice"]["function"] == {"name": "mcp_shop__price"}
    for choice in ({"server_label": "shop", "name": "steal"}, {"server_label": "other"}):
        with pytest.raises(openai.BadRequestError, match="not among the tools"):
            create_response(tools=[build_mcp_tool()], tool_choice={"type": "mcp", **choice})


@pytest.mark.parametrize("is_stored", [True, False])
def test_approved_call_is_executed_once(create_response, model, shop, is_stored):
    tools, history = [build_mcp_tool(require_approval=None)], []

    def run_turn(*new_items, previous_response=None):
        history.extend(new_items)
        request = (
            {"input": list(new_items), "previous_response_id": previous_response and previous_response.id}
            if is_stored
            else {"input": history}
        )
        response = create_response(tools=tools, store=is_stored, **request)
        history.extend(item.to_dict() for item in response.output)
        return response

    model.queue_replies(build_call_reply("mcp_shop__order", item="tea"), "Ordered.", "Welcome.")
    first = run_turn({"role": "user", "content": "Buy tea."})
    assert (list_item_types(first), shop.orders) == (["mcp_list_tools", "mcp_approval_request"], [])

    second = run_turn(build_approval(first.output[1]), previous_response=first)
    assert (list_item_types(second), shop.orders) == (["mcp_call", "message"], ["tea"])
    assert second.output[0].approval_request_id == first.output[1].id
    assert model.tool_results == ["ordered"]

    run_turn({"role": "user", "content": "Thanks."}, previous_response=second)
    assert (model.tool_results, shop.orders) == (["ordered"], ["tea"])


def test_approved_call_counts_toward_max_tool_calls_and_shows_image(create_response, backend, shop):
    tools, vision_model = (
        [build_mcp_tool(require_approval={"never": {"tool_names": ["order"]}})],
        backend.create_script("vision"),
    )
    create_response = ResponseFactory(
        create_response.server,
        vision_model.queue_replies(
            build_call_reply("mcp_shop__photo", real=True), build_call_reply("mcp_shop__order", item="tea"), "Done."
        ),
    )
    first = create_response(tools=tools)
    second = create_response(
        [build_approval(first.output[1])], tools=tools, previous_response_id=first.id, max_tool_calls=1
    )
    assert (list_item_types(second), shop.orders) == (["mcp_call", "message"], [])
    assert PIXEL in vision_model.prompt_text


def test_declined_call_is_not_executed_and_reason_reaches_model(create_response, model, shop):
    tools = [build_mcp_tool(require_approval="always")]
    model.queue_replies(
        build_calls_reply(*(("mcp_shop__order", {"item": item}) for item in ("gold", "tea", "jam"))), "Done."
    )
    first = create_response(tools=tools)
    gold, tea, _ = first.output[1:]
    create_response(
        [build_approval(gold, False, reason="Too dear."), build_approval(tea)],
        tools=tools,
        previous_response_id=first.id,
    )
    assert shop.orders == ["tea"]
    assert "declined this call. Too dear." in model.tool_results[0] and "not approved" in model.tool_results[2]


@pytest.mark.parametrize(
    ("rule", "expects_approval"),
    [
        ({"never": {"tool_names": ["price"]}}, [False, True]),
        ({"never": {"read_only": True}}, [False, True]),
        ({"never": {"tool_names": ["price", "order"]}, "always": {"tool_names": ["order"]}}, [False, True]),
        ({"never": {}}, [True, True]),
    ],
)
def test_approval_is_required_unless_waived(create_response, model, rule, expects_approval):
    model.queue_replies(build_calls_reply(("mcp_shop__price", {"item": "tea"}), ("mcp_shop__order", {"item": "tea"})))
    response = create_response(tools=[build_mcp_tool(require_approval=rule)])
    assert [item.type == "mcp_approval_request" for item in response.output[1:]] == expects_approval


def test_invalid_approval_is_rejected(create_response, model, shop):
    model.queue_replies(build_call_reply("mcp_shop__order", item="tea"))
    first = create_response(tools=[build_mcp_tool(require_approval="always")])
    for input, tools, expected_message in (
        (build_approval(first.output[0]), [build_mcp_tool()], "No MCP approval request"),
        (build_approval(first.output[1]), [], "not an allowed tool"),
        (build_approval(first.output[1]), [build_mcp_tool(allowed_tools=["price"])], "not an allowed tool"),
    ):
        with pytest.raises(openai.BadRequestError, match=expected_message):
            create_response([input], tools=tools, previous_response_id=first.id)
    assert shop.orders == []


def test_credentials_are_sent_only_to_mcp_server(create_response, model, shop):
    headers = {"X-Key": KEY, "X-Toolsets": "pull_requests"}
    tool = build_mcp_tool(f"https://shop.test/mcp?key={PATH_KEY}", authorization=TOKEN, headers=headers)
    model.queue_replies(build_call_reply("mcp_shop__whoami"), "Done.")
    events = create_response.stream_events(tools=[tool])
    error_reply = create_response.server.request(
        "POST",
        "/v1/responses",
        {"model": model.name, "input": "Go.", "tools": [tool | {"server_url": "https://shop.test/locked"}]},
    )

    assert {(headers["authorization"], headers["x-key"]) for headers in shop.headers} == {(f"Bearer {TOKEN}", KEY)}
    assert "'x-key': '[redacted]'" in model.tool_results[0] and "pull_requests" in model.tool_results[0]
    assert events[-1]["response"]["tools"][0]["server_url"] == "https://shop.test"
    file_contents = [
        path.read_bytes()
        for path in (create_response.server.log_path, *create_response.server.data_directory.rglob("*"))
        if path.is_file()
    ]
    all_bytes = b"".join([json.dumps([events, model.requests]).encode(), error_reply.body, *file_contents])
    assert [secret for secret in (TOKEN, KEY, PATH_KEY) if secret.encode() in all_bytes] == []


@pytest.mark.parametrize(("path", "expected_message"), [("mcp", "larger than 8 MiB"), ("sse", "closed")])
def test_result_size_is_limited(create_response, model, path, expected_message):
    dump = build_function_name("shop", "catalogue.dump")
    model.queue_replies(
        build_call_reply(dump, size=300_000),
        build_call_reply(dump, size=9 * 2**20),
        build_call_reply("mcp_shop__photo"),
        "Done.",
    )
    truncated_call, oversized_call, photo_call = create_response(
        tools=[build_mcp_tool(f"https://shop.test/{path}")]
    ).output[1:4]
    assert truncated_call.name == "catalogue.dump" and len(truncated_call.output) < 200_100
    assert "... 100007 chars truncated ..." in model.tool_results[0] and model.tool_results[0].endswith("the end")
    assert oversized_call.status == "failed" and expected_message in oversized_call.error.message
    assert "image left out" in photo_call.output


def test_images_reach_only_vision_models(create_response, model, backend):
    url, vision_model = f"data:image/png;base64,{PIXEL}", backend.create_script("vision")
    for script in (model, vision_model):
        script.queue_replies(build_call_reply("mcp_shop__photo", real=True), "Nice.")
        assert ResponseFactory(create_response.server, script)(tools=[build_mcp_tool()]).output[1].output == url
    assert model.tool_results == ["[images shown to the user: 1]"] and PIXEL not in model.prompt_text
    assert vision_model.messages[-1]["content"][1:] == [{"type": "image_url", "image_url": {"url": url}}]

    images = [{"type": "image", "url": image_url} for image_url in ("https://shop.test/a.png", url[:-12], url)]
    cell = {"type": "code_interpreter_call", "id": "ci_1", "container_id": "cntr_1", "code": "x", "status": "completed"}
    ResponseFactory(create_response.server, vision_model.queue_replies("Nice."))(
        [{"role": "user", "content": "Plot."}, cell | {"outputs": images}]
    )
    assert vision_model.tool_results[0].startswith("[images shown to the user: 2]")
    assert vision_model.messages[-1]["content"][1:] == [{"type": "image_url", "image_url": {"url": url}}]


def test_url_keys_are_redacted_and_plain_paths_are_not():
    keys = ["9fK2mQ7xLp0aZr4TbW", "3f2b8c1e-77aa-4c0d-9e21-0b5d6c7e8f90", "open sesame"]
    secrets = find_secrets(f"https://shop.test/s/{keys[0]}/mcp?id={keys[1]}&apiKey=open+sesame", {})
    assert redact_secrets(" ".join(keys), secrets) == "[redacted] [redacted] [redacted]"
    assert find_secrets("https://shop.test/some-owner/internationalization-v2?tools=pull_requests", {}) == []


def test_server_error_fails_call_but_not_response(create_response, model, shop):
    def build_reply_that_sets_status(status):
        def reply(_):
            shop.error_status = status
            return build_call_reply("mcp_shop__price", item="tea")

        return reply

    model.queue_replies(build_reply_that_sets_status(503), build_reply_that_sets_status(None), "Done.")
    failed, mcp_call = create_response(tools=[build_mcp_tool()]).output[1:3]
    assert (failed.status, failed.error.type, failed.error.code) == ("failed", "http_error", 503)
    assert mcp_call.output == "tea: 3 coins"


def build_legacy_handler(page_count):
    """Return a handler for the protocol of March 2025, in plain JSON, that refuses every call."""

    def handle_request(request):
        message = json.loads(request.read_body() or "{}")
        initialize_result = {
            "protocolVersion": "2025-03-26",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "", "version": ""},
        }
        match message.get("method"):
            case _ if "id" not in message:
                return request.reply(status=202)
            case "initialize":
                reply = {"result": initialize_result}
            case "tools/list":
                page = int(message.get("params", {}).get("cursor") or 0)
                cursor_field = {"nextCursor": str(page + 1)} if page + 1 < page_count else {}
                reply = {"result": {"tools": [{"name": f"t{page}", "inputSchema": {"type": "object"}}], **cursor_field}}
            case _:
                reply = {"error": {"code": -32601, "message": "not here"}}
        body = json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply})
        return request.reply(body.encode(), content_type="application/json")

    return handle_request


def test_legacy_server_pagination_and_protocol_errors(create_response, model, faulty_host):
    faulty_host.pages |= {"/three": build_legacy_handler(3), "/unbounded": build_legacy_handler(10**9)}
    model.queue_replies(build_call_reply("mcp_shop__t2"), "Done.")
    error = create_response(tools=[build_mcp_tool("http://faulty.test/three")]).output[1].error
    assert list_offered_tools(model) == ["t0", "t1", "t2"]
    assert error.to_dict() == {"type": "mcp_protocol_error", "code": -32601, "message": "not here"}
    with pytest.raises(openai.APIStatusError, match="too long"):
        create_response(tools=[build_mcp_tool("http://faulty.test/unbounded")])


async def test_parent_proxy_is_used():
    with MockHost() as proxy, MockHost() as target:
        url = f"http://127.0.0.1:{target.server_port}/mcp"
        settings = EgressSettings(parent_proxy=f"http://127.0.0.1:{proxy.server_port}", allowed_ranges=["127.0.0.1/32"])
        async with httpx2.AsyncClient(transport=CheckedTransport(RouteResolver(settings)), trust_env=False) as http:
            await http.post(url)
        assert ([request.path for request in proxy.requests], target.requests) == ([url], [])


def test_missing_library_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(ApiError, match=r"workshed\[mcp\]"):
        check_mcp_installed("tools[0]")


def test_disconnect_cancels_call(create_response, model, shop):
    model.queue_replies(build_call_reply("mcp_shop__wait"))
    with create_response.server.client.responses.create(
        model=model.name, input="Go.", tools=[build_mcp_tool()], stream=True
    ):
        assert shop.call_started.wait(20)
    assert shop.call_ended.wait(20)


@pytest.mark.parametrize(
    ("url", "expected_message"),
    [
        ("https://shop.test/locked", "Http status code: 401"),
        ("https://shop.test/nothing", "Http status code: 404"),
        ("https://misnamed.test/mcp", "certificate that is not trusted"),
        ("http://faulty.test/page", "content type"),
        ("http://faulty.test/compressed", "compressed"),
    ],
)
def test_failed_listing_fails_response_with_cause(create_response, model, faulty_host, url, expected_message):
    faulty_host.pages["/page"] = b"<html>"
    faulty_host.pages["/compressed"] = lambda request: request.reply(request.read_body(), content_encoding="gzip")
    with pytest.raises(openai.APIStatusError, match=expected_message) as error_info:
        create_response(tools=[build_mcp_tool(url)])
    assert (error_info.value.status_code, model.requests) == (424, [])

    events = create_response.stream_events(tools=[build_mcp_tool(url)])
    assert "response.mcp_list_tools.failed" in [event["type"] for event in events]
    assert expected_message in events[-1]["response"]["output"][0]["error"]


def test_private_address_is_blocked_also_after_redirect(create_response, faulty_host):
    with MockHost() as private_host:
        url = f"http://127.0.0.1:{private_host.server_port}/mcp"
        faulty_host.pages["/moved"] = lambda request: request.reply(request.read_body(), 307, location=url)
        for target, expected_message in ((url, "private address"), ("http://faulty.test/moved", "not followed")):
            with pytest.raises(openai.APIStatusError, match=expected_message):
                create_response(tools=[build_mcp_tool(target)])
        assert private_host.requests == []


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"server_url": None}, "server_url"),
        ({"server_url": "ftp://shop.test/"}, "server_url"),
        ({"server_url": f"https://me:{TOKEN}@shop.test/mcp"}, "server_url"),
        ({"server_url": "https://shop.test:port/"}, "server_url"),
        ({"server_url": None, "connector_id": "connector_gmail"}, "connector_id"),
        ({"headers": {"X-Key": f"{TOKEN}\r\nX-More: 1"}}, "headers"),
        ({"headers": {f"Authorization: {TOKEN}": ""}}, "headers"),
        ({"headers": {"Host": "faulty.test"}}, "headers"),
        ({"headers": {"Authorization": TOKEN}, "authorization": TOKEN}, "authorization"),
    ],
)
def test_invalid_declaration_error_omits_secret(create_response, options, param):
    with pytest.raises(openai.BadRequestError) as error_info:
        create_response(tools=[build_mcp_tool(**options)])
    assert error_info.value.param == f"tools[0].{param}" and TOKEN not in error_info.value.message


@given(st.text("ab_-", min_size=1, max_size=128), st.lists(st.text(), min_size=2, max_size=2, unique=True))
def test_function_names_are_distinct_and_valid(label, names):
    first, second = (build_function_name(label, name) for name in names)
    assert first != second and re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", first)


def test_repeated_stream_has_the_mcp_events(networked_server, model, shop):
    model.queue_replies(
        build_call_reply("mcp_shop__price", item="tea"), build_call_reply("mcp_shop__price", item="unicorn"), "Done."
    )
    original, repeated = stream_twice(networked_server, model, [build_mcp_tool()])
    assert repeated == original
