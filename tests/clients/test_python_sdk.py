import pytest

from tests.clients.model_scripts import count_heartbeats_between, queue_pausing_replies
from tests.support.strict import build_shell_tool, get_command_outputs


# The fixture only skips the test along with this suite: it is too slow for the default run.
@pytest.mark.usefixtures("clients")
def test_accumulator_accepts_heartbeats_within_items(client, model):
    queue_pausing_replies(model)
    with client.responses.stream(model=model.name, input="Go.", tools=[build_shell_tool()]) as stream:
        events = list(stream)
    names = [event.type for event in events]
    assert count_heartbeats_between(names, "response.shell_call_output_content.delta") > 0
    assert count_heartbeats_between(names, "response.output_text.delta") > 0
    assert [event.snapshot for event in events if hasattr(event, "snapshot")] == ["Before", "Before and after."]
    assert get_command_outputs(stream.get_final_response())[0].stdout == "before\nafter\n"
