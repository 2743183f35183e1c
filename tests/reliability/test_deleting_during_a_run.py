"""Deletions that race with a compaction."""

import threading

import pytest

from tests.context.support import COMPACT_AT_1000, build_chat_history, is_summary_request, list_compactions
from tests.services.support import (
    build_long_message,
    create_compacting_turn,
    create_secret,
    read_compactions,
    read_response_files,
)
from tests.support.scripted_model import build_text_reply
from tests.support.server import wait_until
from tests.support.strict import build_shell_tool, get_container_id


@pytest.mark.parametrize(
    ("kind", "is_compaction_saved"),
    [("conversation", True), ("conversation", False), ("chain", True), ("chain", False), ("branch", False)],
)
def test_text_deleted_during_a_run_is_erased_from_its_compaction(
    server, client, model, create_response, kind, is_compaction_saved
):
    """A branch is a chain that starts from a compacted turn of a conversation."""
    secret, is_waiting, is_deleted = create_secret(), threading.Event(), threading.Event()
    conversation = None if kind == "chain" else client.conversations.create().id
    model.queue_replies("Noted.")
    first = create_response(build_long_message(secret), conversation=conversation)
    if kind == "branch":
        create_compacting_turn(create_response, conversation=conversation)
        first = create_compacting_turn(create_response, [{"type": "compaction_trigger"}], conversation=conversation)
    history = {"conversation": conversation} if kind == "conversation" else {"previous_response_id": first.id}

    def build_reply(request):
        if is_summary_request(request) != is_compaction_saved:
            is_waiting.set()
            is_deleted.wait(30)
        return build_text_reply(secret if is_summary_request(request) else "Done.")

    model.default_reply = build_reply
    input_items = [*build_chat_history(8), {"role": "user", "content": "Go."}] if kind == "branch" else "Go."
    second = create_response(
        input_items, tools=[build_shell_tool()], context_management=COMPACT_AT_1000, background=True, **history
    )
    assert is_waiting.wait(30)
    wait_until(lambda: not is_compaction_saved or list_compactions(client.responses.retrieve(second.id)))
    if conversation:
        item = client.conversations.items.list(conversation, order="asc").data[0]
        client.conversations.items.delete(item.id, conversation_id=conversation)
    else:
        client.responses.delete(first.id)
    stream = client.responses.retrieve(second.id, stream=True)
    is_deleted.set()

    # The first read that shows the final status must not show the text.
    final_event = list(stream)[-1]
    assert secret not in read_compactions(server, final_event.response.output)
    assert secret not in read_compactions(server, client.responses.retrieve(second.id).output)
    history = history if kind == "conversation" else {"previous_response_id": second.id}
    assert read_response_files(create_response, **history) == set()
    assert secret not in model.prompt_text and "Done." in model.prompt_text


@pytest.mark.parametrize("kind", ["chain", "replay", "conversation"])
def test_text_deleted_during_the_compact_route_leaves_no_history_file(client, model, create_response, kind):
    request = {"role": "user", "content": build_long_message(create_secret())}
    conversation = client.conversations.create().id if kind == "conversation" else None
    first = create_response.run_commands("true", input=[request], conversation=conversation)
    replayed_items = [request, *(item.to_dict() for item in first.output)] if kind == "replay" else []

    def delete_history(summary_request):
        if conversation:
            client.conversations.delete(conversation)
        else:
            client.responses.delete(first.id)
        return build_text_reply("SUMMARY")

    model.queue_replies(delete_history)
    client.responses.compact(
        model=model.name,
        input=[*replayed_items, *build_chat_history(2)],
        previous_response_id=first.id if kind == "chain" else None,
        extra_body={"conversation": conversation},
    )
    assert not model.replies
    assert read_response_files(create_response, get_container_id(first)) == set()
