"""Scripted model replies that the tests of several clients share."""

import re

from tests.support.scripted_model import DONE, Reply, build_chunk, build_shell_reply, build_usage_chunk

# The server checks for an idle stream every two seconds, so a pause of this length causes a heartbeat.
PAUSE_SECONDS = 4.3


def queue_pausing_replies(model):
    """Queue replies that pause in the middle of a command's output, and in the middle of the answer."""
    answer = Reply(
        [
            build_chunk(content="Before"),
            PAUSE_SECONDS,
            build_chunk(content=" and after."),
            build_chunk("stop"),
            build_usage_chunk(),
            DONE,
        ]
    )
    model.queue_replies(build_shell_reply(f"echo before; sleep {PAUSE_SECONDS}; echo after"), answer)


def count_heartbeats_between(event_types, event_type):
    """Count the heartbeats between the first and the last event of `event_type`."""
    indexes = [index for index, name in enumerate(event_types) if name == event_type]
    return event_types[indexes[0] : indexes[-1]].count("response.in_progress")


def build_read_skill_reply(request):
    return build_shell_reply("cat " + re.search(r"/[\w/.-]+/SKILL\.md", str(request["messages"]))[0])
