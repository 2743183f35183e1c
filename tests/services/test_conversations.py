"""The conversations API, and responses that use a conversation."""

import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types.conversations import Conversation, ConversationItem

from tests.api.support import PNG, build_user_message
from tests.context.support import COMPACT_AT_1000, build_chat_history, build_tool_exchange, script_model
from tests.support.scripted_model import build_call_reply, build_error_reply, build_text_reply
from tests.support.strict import build_shell_tool, get_command_outputs, get_container_id, validate_type


def list_item_texts(client, id):
    return [item.content[0].text for item in client.conversations.items.list(id, order="asc", limit=3)]


def test_conversation_is_created_updated_and_deleted(client):
    conversation = validate_type(
        Conversation, client.conversations.create(metadata={"a": "1"}, items=build_chat_history(1, word_count=1))
    )
    assert client.conversations.update(conversation.id, metadata={"b": "2"}).metadata == {"b": "2"}
    [added_item] = client.conversations.items.create(
        conversation.id, items=[{"role": "user", "content": "Third."}]
    ).data
    assert client.conversations.items.retrieve(added_item.id, conversation_id=conversation.id) == added_item
    listed_items = list(client.conversations.items.list(conversation.id, limit=1))
    assert [validate_type(ConversationItem, item).role for item in listed_items] == ["user", "assistant", "user"]
    assert listed_items[0] == added_item
    assert client.conversations.items.delete(added_item.id, conversation_id=conversation.id).id == conversation.id
    assert len(list_item_texts(client, conversation.id)) == 2
    assert client.conversations.delete(conversation.id).object == "conversation.deleted"
    with pytest.raises(openai.NotFoundError):
        client.conversations.retrieve(conversation.id)


def test_responses_read_and_extend_conversation(client, model, create_response):
    id = client.conversations.create().id
    model.queue_replies("First.", build_error_reply(400, {}), "Second.", "Third.")
    assert create_response("One.", conversation=id).conversation.id == id
    with pytest.raises(openai.BadRequestError):
        create_response("Lost.", conversation=id)
    [added_item] = client.conversations.items.create(id, items=[{"role": "user", "content": "Between."}]).data
    create_response("Two.", conversation={"id": id})
    assert [message["content"] for message in model.messages] == ["One.", "First.", "Between.\n\nTwo."]
    client.conversations.items.delete(added_item.id, conversation_id=id)
    create_response("Three.", conversation=id)
    assert "Between." not in model.prompt_text
    assert list_item_texts(client, id) == ["One.", "First.", "Two.", "Second.", "Three.", "Third."]


def test_conversation_retains_container_and_pending_calls(client, model, create_response):
    id = client.conversations.create().id
    first = create_response.run_commands("echo kept > a.txt", conversation=id)
    model.queue_replies(build_call_reply("confirm"))
    tools = [build_shell_tool(), {"type": "function", "name": "confirm"}]
    [pending_call] = create_response(conversation=id, tools=tools).output
    call_output = [{"type": "function_call_output", "call_id": pending_call.call_id, "output": "yes"}]
    second = create_response.run_commands("cat a.txt", input=call_output, conversation=id, tools=tools)
    assert (get_container_id(second), get_command_outputs(second)[0].stdout) == (get_container_id(first), "kept\n")
    for item in client.conversations.items.list(id):
        validate_type(ConversationItem, item)


def test_compaction_shortens_prompt_and_retains_items(client, model, create_response):
    id = client.conversations.create(items=build_chat_history(10)).id
    script_model(model)
    create_response(conversation=id, context_management=COMPACT_AT_1000)
    client.conversations.items.create(id, items=[{"role": "user", "content": "Read again."}])
    create_response(conversation=id)
    assert "SUMMARY" in model.prompt_text and "assistant 3" not in model.prompt_text
    assert len(list(client.conversations.items.list(id))) == 26


def test_concurrent_writers_neither_interleave_nor_lose_items(client, model, create_response):
    id, barrier = client.conversations.create().id, threading.Barrier(8)

    def echo_request(request):
        barrier.wait(30)
        return build_text_reply(f"Re: {request['messages'][-1]['content']}")

    model.default_reply = echo_request
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: create_response(str(number), conversation=id), range(8)))
    texts = list_item_texts(client, id)
    assert sorted(texts[::2]) == list("01234567")
    assert texts[1::2] == [f"Re: {text}" for text in texts[::2]]
    model.queue_replies("Fine.")
    create_response(conversation=id)
    assert len(model.messages) == 17


def test_item_added_during_compaction_reaches_next_prompt(client, model, create_response):
    id = client.conversations.create(items=build_chat_history(10)).id

    def add_item_and_summarize(_):
        client.conversations.items.create(id, items=[{"role": "user", "content": "Added meanwhile."}])
        return build_text_reply("SUMMARY")

    script_model(model, summary=add_item_and_summarize)
    create_response(conversation=id, context_management=COMPACT_AT_1000)
    create_response("Last.", conversation=id)
    assert (
        model.prompt_text.index("SUMMARY")
        < model.prompt_text.index("Added meanwhile.")
        < model.prompt_text.index("Last.")
    )
    assert "assistant 3" not in model.prompt_text


def test_duplicate_or_orphaned_call_output_does_not_block_conversation(client, model, create_response):
    call, call_output = build_tool_exchange(1, "once")
    id = client.conversations.create(items=[*build_chat_history(1), call, call_output, call_output]).id
    script_model(model)
    create_response(conversation=id)
    assert model.tool_results == ["once"]
    [stored_call] = [item for item in client.conversations.items.list(id) if item.type == "function_call"]
    client.conversations.items.delete(stored_call.id, conversation_id=id)
    create_response(conversation=id)
    assert model.tool_results == []


def test_referenced_item_gets_new_id(client, model, create_response):
    id = client.conversations.create().id
    script_model(model)
    message = create_response(conversation=id).output[0]
    create_response(
        [{"type": "item_reference", "id": message.id}, {"role": "user", "content": "Again."}], conversation=id
    )
    assert len({item.id for item in client.conversations.items.list(id).data}) == 5


@pytest.mark.parametrize("part_type", ["input_file", "input_image"])
def test_deleted_upload_does_not_block_conversation(client, model, create_response, part_type):
    upload = client.files.create(file=("dot.png", PNG), purpose="user_data")
    id = client.conversations.create(items=[build_user_message("Look.", {"type": part_type, "file_id": upload.id})]).id
    client.files.delete(upload.id)
    model.queue_replies("I cannot.")
    create_response(conversation=id)
    assert "Look." in model.prompt_text and "no longer available" in model.prompt_text
    assert client.conversations.items.list(id, order="asc").data[0].content[1].file_id == upload.id
    with pytest.raises(openai.NotFoundError) as raised:
        client.conversations.items.create(id, items=[build_user_message({"type": part_type, "file_id": upload.id})])
    assert raised.value.param == "items[0].content[0].file_id"


def test_invalid_image_url_is_rejected_unless_already_answered(client, model, create_response):
    id = client.conversations.create(
        items=[build_user_message({"type": "input_image", "image_url": "no link at all"})]
    ).id
    with pytest.raises(openai.BadRequestError) as raised:
        create_response(conversation=id)
    assert raised.value.code == "invalid_url"
    client.conversations.items.create(id, items=[{"role": "assistant", "content": "A heron."}])
    model.queue_replies("Fine.")
    create_response(conversation=id)
    assert "no longer available" in model.prompt_text


def test_deleted_container_file_does_not_fail_token_count(client, model):
    retained_id, deleted_id = (client.files.create(file=("dot.png", PNG), purpose="user_data").id for _ in range(2))
    files = [{"type": "input_file", "file_id": id} for id in (retained_id, deleted_id)]
    conversation = client.conversations.create(items=[build_user_message(*files)])
    client.files.delete(deleted_id)
    count_tokens = client.responses.input_tokens.count
    assert count_tokens(
        model=model.name, input="Go.", conversation=conversation.id, tools=[build_shell_tool()]
    ).input_tokens
    with pytest.raises(openai.NotFoundError):
        count_tokens(model=model.name, input=[build_user_message(*files)], tools=[build_shell_tool()])
