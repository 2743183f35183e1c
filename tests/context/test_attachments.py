import base64
import io

import openai
import pytest
from matplotlib.figure import Figure

from tests.api.support import PNG, PNG_URL, build_function_call, build_function_output, build_user_message
from tests.support.scripted_model import build_text_reply
from tests.support.strict import build_shell_tool, get_command_outputs

IMAGE_PART = {"type": "image_url", "image_url": {"url": PNG_URL}}


@pytest.fixture(autouse=True)
def set_default_reply(model):
    model.default_reply = build_text_reply("Seen.")


def build_inline_file(name, content):
    return {
        "type": "input_file",
        "filename": name,
        "file_data": f"data:x/y;base64,{base64.b64encode(content).decode()}",
    }


def test_image_reaches_model_and_outlives_upload(create_response, model, client):
    upload = client.files.create(file=("dot.png", PNG), purpose="vision")
    images = {"type": "input_image", "image_url": PNG_URL}, {"type": "input_image", "file_id": upload.id}
    first = create_response([build_user_message("Compare.", *images)])
    client.files.delete(upload.id)
    create_response("And?", previous_response_id=first.id)
    assert model.messages[0]["content"] == [{"type": "text", "text": "Compare."}, IMAGE_PART, IMAGE_PART]
    [stored_item] = client.responses.input_items.list(first.id)
    assert stored_item.content[2].file_id == upload.id and "base64" not in stored_item.content[2].to_json()


def test_image_in_tool_result_follows_as_user_message(create_response, model):
    output = [{"type": "input_text", "text": "The map."}, {"type": "input_image", "image_url": PNG_URL}]
    create_response([build_user_message("Go."), build_function_call("a"), build_function_output("a", output)])
    tool, next_message = model.messages[-2:]
    assert tool["content"].startswith("The map.")
    assert (next_message["role"], next_message["content"][-1]) == ("user", IMAGE_PART)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_text_file_is_inlined(create_response, model, encoding):
    create_response([build_user_message(build_inline_file("notes.txt", "café\r\nline two".encode(encoding)))])
    assert "notes.txt" in model.prompt_text and "\ncafé\r\nline two" in model.prompt_text


def test_pdf_text_is_inlined(create_response, model, client):
    figure, pdf = Figure(), io.BytesIO()
    figure.text(0, 0, "quarterly")
    figure.savefig(pdf, format="pdf")
    upload = client.files.create(file=("report.PDF", pdf.getvalue()), purpose="user_data")
    create_response([build_user_message({"type": "input_file", "file_id": upload.id})])
    assert "quarterly" in model.prompt_text


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [(PNG, "shell tool"), (b"%PDF-1.4 torn", "cannot be read")],
    ids=["binary", "damaged"],
)
def test_unreadable_file_is_refused(create_response, content, expected_message):
    with pytest.raises(openai.BadRequestError, match=expected_message) as raised:
        create_response([build_user_message("Read.", build_inline_file("thing", content))])
    assert raised.value.param == "input[0].content[1]"


def test_riff_file_is_image_only_if_webp(create_response, model, client):
    def attach_image(content):
        upload = client.files.create(file=("a", content), purpose="vision")
        return create_response([build_user_message({"type": "input_image", "file_id": upload.id})])

    attach_image(b"RIFF\n\0\0\0WEBPVP8 ")
    assert "data:image/webp" in model.prompt_text
    with pytest.raises(openai.BadRequestError, match="not a PNG"):
        attach_image(b"RIFF\n\0\0\0WAVEfmt ")


def test_attachments_have_a_total_size_limit(create_response, model, client):
    upload = client.files.create(file=("a.txt", b"x" * 2**20), purpose="user_data")
    with pytest.raises(openai.APIStatusError, match=f"{51 * 2**20} bytes.*50 MiB") as raised:
        create_response([build_user_message(*[{"type": "input_file", "file_id": upload.id}] * 51)])
    assert raised.value.status_code == 413 and not model.requests


def test_file_is_staged_in_container_of_shell_tool(create_response, model):
    response = create_response.run_commands(
        "wc -c < dot.png", input=[build_user_message(build_inline_file("dot.png", PNG))], tools=[build_shell_tool()]
    )
    assert get_command_outputs(response)[0].stdout == f"{len(PNG)}\n"
    assert "/mnt/data/dot.png" in model.prompt_text


def test_container_file_does_not_block_token_count_or_compaction(create_response, model, client):
    input_items = [build_user_message(build_inline_file("dot.png", PNG))]
    assert client.responses.input_tokens.count(
        model=model.name, input=input_items, tools=[build_shell_tool()]
    ).input_tokens
    output_items = [
        item.to_dict()
        for item in create_response.run_commands(
            "true", input=input_items, tools=[build_shell_tool()], store=False
        ).output
    ]
    item = client.responses.compact(model=model.name, input=[*input_items, *output_items]).output[-1]
    create_response([item.to_dict(), build_user_message("And?")])
    assert "[Attached: /mnt/data/dot.png]" in model.prompt_text
