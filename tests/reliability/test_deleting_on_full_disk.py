import os
import subprocess

import openai
import pytest

from tests.services.support import build_spooling_command, create_secret, find_files_containing
from tests.support.server import Server, requires_sqlite
from tests.support.strict import ResponseFactory


@pytest.fixture
def small_disk(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("mounting a small disk requires root")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "small", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@requires_sqlite
def test_responses_conversations_and_uploads_are_deleted_on_a_full_disk(backend, model, small_disk):
    config = '[log]\nlevel = "error"\n[containers]\nmin_free_mib = 0'
    server, secret = Server(small_disk, backend.url, config), create_secret()
    try:
        client = server.client
        response = ResponseFactory(server, model).run_commands(build_spooling_command(secret), input=secret)
        upload = client.files.create(file=("a.txt", secret.encode()), purpose="user_data")
        conversation = client.conversations.create(items=[{"role": "user", "content": secret}] * 2)
        item = client.conversations.items.list(conversation.id).data[0]

        for delete in (
            lambda: client.responses.delete(response.id),
            lambda: client.files.delete(upload.id),
            lambda: client.conversations.items.delete(item.id, conversation_id=conversation.id),
            lambda: client.conversations.delete(conversation.id),
        ):
            with (small_disk / "filler").open("ab") as filler:
                subprocess.run(["cat", "/dev/zero"], stdout=filler, stderr=subprocess.DEVNULL)
            with pytest.raises(openai.APIStatusError, match="disk is full"):
                client.conversations.create(items=[{"role": "user", "content": "x" * 2**20}])
            delete()

        assert not find_files_containing(server.data_directory, secret)
    finally:
        server.stop()
