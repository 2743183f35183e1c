"""`item_reference` items."""

import openai
import pytest


def build_reference(item):
    return {"type": "item_reference", "id": item.id}


@pytest.mark.parametrize("is_conversation", [True, False])
def test_references_that_expand_past_the_limit_are_refused(client, model, create_response, is_conversation):
    message = {"role": "user", "content": "x" * 2**20}
    if is_conversation:
        [item] = client.conversations.items.list(client.conversations.create(items=[message]).id)
    else:
        model.queue_replies("Noted.")
        [item] = client.responses.input_items.list(create_response([message]).id)
    with pytest.raises(openai.APIStatusError, match=r"have 2621\d+ bytes or more; the maximum is 52428800") as refusal:
        create_response([build_reference(item)] * 250)
    assert refusal.value.status_code == 413


def test_repeated_reference_gives_items_with_distinct_ids(client, model, create_response):
    model.queue_replies("One.", "Two.")
    reference = build_reference(create_response().output[0])
    response = create_response([reference, {"role": "user", "content": "Go."}, reference])
    assert len({item.id for item in client.responses.input_items.list(response.id)}) == 3


def test_reference_to_deleted_item_reports_cause_and_remediation(client, model, create_response):
    model.queue_replies("One.")
    response = create_response()
    client.responses.delete(response.id)
    with pytest.raises(openai.NotFoundError, match=r"retention\.responses_days.*Send the item itself") as refusal:
        create_response([{"role": "user", "content": "Go."}, build_reference(response.output[0])])
    assert refusal.value.param == "input[1].id"
