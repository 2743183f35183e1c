"""The order in which `finish_response` releases resources, commits the status and emits the terminal event."""

from functools import partial
from types import SimpleNamespace

import pytest

from workshed.runs.task import Outcome, finish_response
from workshed.wire.builder import EventBuilder
from workshed.wire.errors import ApiError
from workshed.wire.request import CreateRequest
from workshed.wire.response import Response


async def finish_and_record(actions, is_background, commit_error=None):
    """Finish a completed response, and append each callback and each event's type to `actions`."""

    async def record_action(name, error=None):
        actions.append(name)
        if error:
            raise error

    response = Response.from_request(CreateRequest(background=is_background), "model")
    builder = EventBuilder(response, lambda event: actions.append(event.type))
    save_outcome = partial(record_action, "commit", commit_error)
    journal = SimpleNamespace(builder=builder, save_outcome=save_outcome, has_started_calls=False)
    await finish_response(
        journal, Outcome("completed"), partial(record_action, "release"), partial(record_action, "clean up")
    )


async def test_foreground_terminal_event_follows_release_and_commit():
    await finish_and_record(actions := [], is_background=False)
    assert actions == ["release", "commit", "clean up", "response.completed"]


async def test_background_terminal_event_is_part_of_the_commit():
    await finish_and_record(actions := [], is_background=True)
    assert actions == ["release", "response.completed", "commit", "clean up"]


@pytest.mark.parametrize(
    ("is_background", "expected_actions"),
    [(False, ["commit", "clean up", "error", "response.failed"]), (True, ["response.completed", "commit", "clean up"])],
)
async def test_failed_commit_raises_after_the_clean_up(is_background, expected_actions):
    with pytest.raises(ApiError, match="disk is full"):
        await finish_and_record(actions := [], is_background, ApiError("The disk is full.", status=507))
    assert actions == ["release", *expected_actions]
