"""Helpers that put a secret into a history and then search for it."""

import os

from tests.context.support import COMPACT_AT_1000, generate_text, script_model
from tests.support.scripted_model import build_shell_reply, build_text_reply
from tests.support.strict import build_shell_tool, get_command_outputs


def create_secret():
    return f"secret{os.urandom(8).hex()}"


def build_spooling_command(secret):
    """Return a command whose output has `secret` only in the spooled part. Its own text has only the two halves."""
    return f"seq 9000; printf %s%s {secret[:8]} {secret[8:]}; seq 9000"


def build_long_message(secret):
    return f"{generate_text(600)} {secret} {generate_text(600, 1)}"


def find_files_containing(directory, secret):
    """Return the files under `directory` that contain `secret`. A running server may delete some meanwhile."""
    matching_paths = []
    for path in directory.rglob("*"):
        try:
            if path.is_file() and secret.encode() in path.read_bytes():
                matching_paths.append(path)
        except FileNotFoundError:
            pass
    return matching_paths


def create_compacting_turn(create_response, text="Go on.", **request):
    """Create a response that compacts. Its summary quotes every secret in the prompt, as a real model's may."""

    def summarize(summary_request):
        words = str(summary_request["messages"]).split()
        return build_text_reply(" ".join(["SUMMARY", *(word for word in words if word.startswith("secret"))]))

    script_model(create_response.model, summary=summarize)
    return create_response(text, tools=[build_shell_tool()], context_management=COMPACT_AT_1000, **request)


def read_response_files(create_response, container_id=None, **request):
    """Return the secrets in the container's history files and spooled output, as its model reads them."""
    create_response.model.queue_replies(
        build_shell_reply("grep -rhoE 'secret[0-9a-f]{16}' /opt/workshed/history /var/output"), "Done."
    )
    return set(
        get_command_outputs(create_response(tools=[build_shell_tool(container_id)], **request))[0].stdout.split()
    )


def read_compactions(server, items):
    """Return all the text that the server gives for the compactions among `items`."""
    tokens = [item.encrypted_content for item in items if item.type == "compaction"]
    assert tokens
    return b"".join(
        server.request("POST", "/v1/responses/compact/read", {"encrypted_content": token}).body for token in tokens
    ).decode()
