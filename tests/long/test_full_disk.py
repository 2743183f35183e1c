import os
import subprocess
import threading

import pytest

from tests.runs.support import get_stored_events, wait_for_response
from tests.support.scripted_model import Reply, build_text_reply
from tests.support.server import Server, wait_until
from tests.support.strict import ResponseFactory


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk requires root")
@pytest.mark.timeout(180)
def test_final_save_is_retried_until_disk_has_space(backend, model, tmp_path):
    data_directory, gate = tmp_path / "data", threading.Event()
    data_directory.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "small", data_directory], check=True)
    try:
        server = Server(tmp_path, backend.url)
        try:
            stopped_model, stopped_gate = backend.create_script(), threading.Event()
            stopped_model.default_reply = Reply([stopped_gate])
            cancelled_id, deleted_id = (ResponseFactory(server, stopped_model)(background=True).id for _ in range(2))
            wait_until(lambda: len(stopped_model.requests) == 2)
            model.queue_replies(Reply([gate, *build_text_reply("Lost. " * 9999).steps]), "Done.")
            response_id = ResponseFactory(server, model)(background=True).id
            wait_until(lambda: model.requests)
            subprocess.run(["dd", "if=/dev/zero", f"of={data_directory}/filler", "bs=4k"], stderr=subprocess.DEVNULL)
            gate.set()
            wait_until(lambda: "could not be saved" in server.log_path.read_text())
            assert server.request("POST", f"/v1/responses/{cancelled_id}/cancel").status == 507
            server.client.responses.delete(deleted_id)
            (data_directory / "filler").unlink()
            assert wait_for_response(server.client, response_id).output_text == "Done."
            get_stored_events(server, response_id)
            assert wait_for_response(server.client, cancelled_id).status == "cancelled"
            assert server.request("GET", f"/v1/responses/{deleted_id}").status == 404
            assert len(stopped_model.requests) == 2
            stopped_gate.set()
        finally:
            server.stop()
    finally:
        subprocess.run(["umount", "--lazy", data_directory], check=True)
