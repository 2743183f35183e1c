import os
import pty
import signal
import subprocess

from tests.cli.conftest import read_until
from tests.support.scripted_model import build_shell_reply
from workshed.cli.conversation import Conversation
from workshed.cli.terminal import Terminal


def test_turns_share_history_and_container(cli, model, tmp_path):
    (tmp_path / "in.txt").write_text("given\n")
    model.queue_replies(
        build_shell_reply("cp in.txt a.txt"), "One.", build_shell_reply("cat a.txt; ls; echo b > b.txt"), "Two."
    )

    result = cli("chat", "--model", model.name, "--file", "in.txt", input="First\n\nSecond\n")

    assert "given\na.txt\nin.txt\nTwo.\n" in result.stdout
    assert "First" in model.prompt_text
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.txt", "b.txt", "in.txt"]


def test_every_changed_file_is_saved_even_at_same_size(cli, model, tmp_path):
    model.queue_replies(build_shell_reply("for n in $(seq 150); do echo 10 > $n.txt; done"), "One.")
    model.queue_replies(build_shell_reply("sed -i s/10/99/ *.txt"), "Two.")

    cli("chat", "--model", model.name, input="First\nSecond\n")

    assert sorted(path.read_text() for path in tmp_path.iterdir()) == ["10\n"] * 150 + ["99\n"] * 150


def test_replaced_container_warning_is_printed(cli, server, model):
    model.queue_replies(build_shell_reply("echo a > a.txt"), "One.", "Two.")
    with cli.start("chat", "--model", model.name, stdin=subprocess.PIPE) as process:
        os.write(process.stdin.fileno(), b"First\n")
        read_until(process.stdout, b"Saved")
        [response] = server.request("GET", f"/v1/responses?model={model.name}").json["data"]
        container_id = response["output"][0]["environment"]["container_id"]
        server.client.containers.delete(container_id)
        _, stderr = process.communicate(b"Second\n", timeout=20)

    assert f"Warning: Container '{container_id}'".encode() in stderr


def test_piped_input_stops_at_first_failed_turn(cli, model):
    cli("chat", "--model", model.name, input="First\nSecond\n", status=1)

    assert len(model.requests) == 1


def test_interrupt_before_first_event_ends_only_the_turn():
    class InterruptedClient:
        def stream_events(self, path, body):
            raise KeyboardInterrupt

    assert Conversation(InterruptedClient(), {}, Terminal()).run_turn("First") == 130


def test_interrupt_ends_turn_but_not_chat(cli, model):
    model.queue_replies(
        build_shell_reply("echo $HOME > ~/mark; echo star'ted'; sleep 100"),
        build_shell_reply("cat ~/mark"),
        "Still here.",
    )
    pty_master, pty_slave = pty.openpty()
    with cli.start("chat", "--model", model.name, stdin=pty_slave) as process:
        os.write(pty_master, b"First\n")
        read_until(process.stdout, b"started")
        process.send_signal(signal.SIGINT)
        read_until(process.stderr, b"Stopped.")

        os.write(pty_master, b"Second\n\x04")

        assert b"/home/user\nStill here.\n" in process.stdout.read()
    assert process.returncode == 0
    os.close(pty_master)
    os.close(pty_slave)
