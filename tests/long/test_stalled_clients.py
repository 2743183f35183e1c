"""The timeouts of clients that stop sending, and the largest requests that the limits must allow."""

import base64
import io
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

from tests.api.support import build_user_message
from tests.api.test_request_limits import exchange_raw
from tests.support.scripted_model import Reply, build_text_reply
from tests.support.server import KEY
from tests.support.strict import ResponseFactory, build_shell_tool, get_command_outputs

MIB = 2**20


def test_stalled_clients_get_408_but_slow_model_does_not(server, model):
    stalled_requests = [
        b"",
        b"GET /health HTTP/1.1\r\nhost",
        b"GET /health HTTP/1.1\r\nhost: x\r\n\r\nGET",
        b"POST /v1/responses HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\nauthorization: Bearer %b\r\n\r\n{"
        % KEY.encode(),
    ]
    model.queue_replies(Reply([33, *build_text_reply("Late.").steps]))
    with ThreadPoolExecutor(len(stalled_requests)) as pool:
        replies = pool.map(lambda request: exchange_raw(server, request, timeout_seconds=60), stalled_requests)
        assert ResponseFactory(server, model)().output_text == "Late."
        for reply in replies:
            assert b"HTTP/1.1 408" in reply


def test_file_of_32_mib_reaches_model(create_response, model, client):
    upload = client.files.create(file=("a.txt", b"a,b\n" * (8 * MIB)), purpose="user_data")
    model.queue_replies("Read.")
    create_response([build_user_message({"type": "input_file", "file_id": upload.id})], store=False)
    assert len(model.prompt_text) > 32 * MIB


def test_inline_skill_of_nearly_50_mib_is_attached(create_response):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as bundle:
        bundle.writestr("big/SKILL.md", "---\nname: big\ndescription: Big.\n---\n")
        for name in ("a", "b"):
            bundle.writestr(f"big/{name}.bin", os.urandom(25 * MIB - 4096))
    source = {"type": "base64", "media_type": "application/zip", "data": base64.b64encode(archive.getvalue()).decode()}
    skill = {"type": "inline", "name": "big", "description": "Big.", "source": source}
    response = create_response.run_commands("echo ran", tools=[build_shell_tool(skills=[skill])])
    assert get_command_outputs(response)[0].stdout == "ran\n"
