"""Regression tests for the failures that the fuzzers in tests/long/fuzz found."""

import pytest

from tests.support.scripted_model import DONE, Reply, build_chunk, build_usage_chunk


@pytest.mark.parametrize("count", [-5, 2**63, 10**400])
def test_invalid_token_count_is_replaced_by_estimate(model, create_response, count):
    usage_chunk = build_usage_chunk(count, count, prompt_tokens_details={"cached_tokens": count})
    model.queue_replies(Reply([build_chunk(content="Hello."), build_chunk("stop"), usage_chunk, DONE]))
    usage = create_response().usage
    assert 0 < usage.input_tokens < usage.total_tokens < 1000 and usage.input_tokens_details.cached_tokens == 0


@pytest.mark.parametrize(
    "name",
    [rb"*=unicode_escape''\ud800", b"*=utf-7''+2AA-", b"*=idna''a", b"*=%00''a", b"*=a; filename*0=b", b"*=\0''a"],
)
def test_filename_in_unusual_encoding_causes_no_server_error(server, name):
    part = b"--cut\r\nContent-Disposition: form-data; name=%b\r\n\r\nuser_data\r\n"
    body = part % b"purpose" + part % (b"file; filename" + name) + b"--cut--\r\n"
    reply = server.request("POST", "/v1/files", body, {"content-type": "multipart/form-data; boundary=cut"})
    assert reply.status in (200, 400), reply.body


def test_compact_accepts_input_ending_in_trigger(server, model):
    model.queue_replies("A summary.")
    input_items = [{"role": "user", "content": "Go."}, {"type": "compaction_trigger"}]
    reply = server.request("POST", "/v1/responses/compact", {"model": model.name, "input": input_items})
    assert reply.json["output"][-1]["type"] == "compaction"
