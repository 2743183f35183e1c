"""The filters of `GET /v1/responses`."""

import openai
import pytest

from tests.support.scripted_model import build_error_reply, build_text_reply


def list_responses(client, **query):
    return client.get("/responses", cast_to=object, options={"params": query})


def list_ids(client, **query):
    return [response["id"] for response in list_responses(client, **query)["data"]]


def test_filters_select_matching_responses(client, model, create_response):
    model.default_reply = build_text_reply("Done.")
    value, conversation = f'{model.name} "é" 100%\0', client.conversations.create().id
    tagged_ids = [create_response(metadata={"batch": value, "index": str(index)}).id for index in range(3)]
    # Its stored JSON contains the text that the filters look for, in other fields.
    false_positive_id = create_response(metadata={"status": "failed", "id": conversation}, user=value).id
    turn_id = create_response(conversation=conversation, safety_identifier=model.name).id
    model.queue_replies(build_error_reply(400, {}))
    with pytest.raises(openai.BadRequestError):
        create_response(metadata={"batch": value})
    [failed_id] = list_ids(client, model=model.name, status="failed")

    assert list_ids(client, model=model.name, order="asc") == [*tagged_ids, false_positive_id, turn_id, failed_id]
    assert list_ids(client, conversation=conversation) == list_ids(client, safety_identifier=model.name) == [turn_id]
    assert list_ids(client, metadata={"batch": value, "index": "1"}, brief=True) == [tagged_ids[1]]
    assert list_ids(client, metadata={"user": value}) == []

    query = {"metadata": {"batch": value}, "status": "completed", "limit": 2}
    first_page = list_responses(client, **query)
    last_page = list_responses(client, **query, after=first_page["last_id"])
    assert [response["id"] for response in first_page["data"] + last_page["data"]] == tagged_ids[::-1]
    assert (first_page["has_more"], last_page["has_more"]) == (True, False)


@pytest.mark.parametrize("query", [{"search": "words"}, {"status": "done"}, {"metadata": "batch"}])
def test_unsupported_filter_is_rejected(client, query):
    with pytest.raises(openai.BadRequestError) as raised:
        list_responses(client, **query)
    assert raised.value.param in query
