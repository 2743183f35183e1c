"""Running commands: their order, their output, timeouts and cancellation."""

import asyncio
import os
import signal

import pytest

from tests.sandbox.support import RecordingListener
from tests.support.processes import build_sleep_command, find_process_ids
from workshed.sandbox.base import ExecResult

# These tests do not depend on how limits are enforced.
pytestmark = pytest.mark.exclude_backends("cgroups")

WEB_SERVER = "python3 -S -m http.server 8000 --bind 127.0.0.1"


async def test_each_command_gets_a_new_shell_and_runs_after_a_failure(sandbox):
    results = await sandbox.run("cd /tmp; X=1; echo out; echo err >&2; exit 3", 'pwd; echo "[$X]"', "kill -TERM $$")
    assert results == [ExecResult("out\n", "err\n", 3), ExecResult("/mnt/data\n[]\n", "", 0), ExecResult("", "", 143)]
    assert await sandbox.run() == []


async def test_commands_run_sequentially_unless_parallel(sandbox):
    assert (await sandbox.run("sleep 0.05; echo first > f", "cat f"))[1].stdout == "first\n"
    listener = RecordingListener()
    results = await sandbox.run(
        "mkfifo p; cat p", "until [ -p p ]; do sleep .01; done; echo hi > p", is_parallel=True, listener=listener
    )
    assert results[0].stdout == "hi\n"
    assert sorted(listener.result_indexes) == [0, 1]


async def test_separate_calls_run_concurrently(sandbox):
    await sandbox.check_output("mkfifo p")
    assert await asyncio.gather(sandbox.check_output("cat p"), sandbox.check_output("echo hi > p")) == ["hi\n", ""]


async def test_output_streams_early_and_within_its_limit(sandbox):
    listener = RecordingListener()
    command = asyncio.create_task(
        sandbox("mkfifo p; echo early; cat p; seq 1000", max_streamed_length=20, listener=listener)
    )
    await listener.output_received.wait()
    assert (listener.stdout, command.done()) == ("early\n", False)
    await sandbox.check_output(": > p")
    assert (await command).stdout.endswith("999\n1000\n")
    assert listener.stdout == "early\n1\n2\n3\n4\n5\n6\n7\n"


async def test_stdin_is_empty_and_there_is_no_terminal(sandbox):
    assert await sandbox.check_output("cat; [ -t 0 -o -t 1 ] || echo no terminal") == "no terminal\n"
    assert "No such device" in (await sandbox("cat /dev/tty")).stderr


async def test_standard_streams_can_be_opened_by_path(sandbox):
    assert await sandbox("echo a > /dev/stdout; echo b > /dev/stderr; cat <(echo c)") == ExecResult("a\nc\n", "b\n", 0)


async def test_commands_inherit_only_standard_descriptors(sandbox):
    await sandbox.check_output("job list")
    assert (await sandbox.check_output("ls /proc/$$/fd; true")).split() == ["0", "1", "2"]


async def test_closed_pipe_ends_its_writer_silently(sandbox):
    assert await sandbox("yes | head -n 1") == ExecResult("y\n", "", 0)


async def test_invalid_utf8_is_replaced_and_split_characters_are_joined(sandbox):
    result = await sandbox(r"printf 'caf\xe9\0\x1b\"\\ \xe2\x82'; sleep 0.05; printf '\xac \xf0\x9f'")
    assert result.stdout == 'caf\ufffd\ufffd\x1b"\\ € \ufffd'


async def test_large_command_runs_and_command_with_nul_fails(sandbox):
    assert await sandbox.check_output(f"wc -c <<'END'\n{'é' * 200_000}\nEND") == "400001\n"
    rejected, next_result = await sandbox.run("echo \0", "echo fine")
    assert (rejected.exit_code, next_result.stdout) == (126, "fine\n")
    assert "could not start" in rejected.stderr


async def test_long_output_keeps_head_tail_and_short_stderr(sandbox):
    result = await sandbox(
        "echo begin; yes | head -c 5000000; echo end; echo failed >&2; exit 1", max_output_length=27, name="c"
    )
    assert result == ExecResult("begin\ny\ny\n... 4999990 chars truncated ...y\ny\ny\nend\n", "failed\n", 1)
    assert await sandbox.check_output("wc -c < /var/output/c.0.log") == "5000017\n"


async def test_short_output_is_not_spooled_and_fifo_at_spool_path_does_not_block(sandbox):
    await sandbox("echo short", name="a")
    assert await sandbox.check_output("ls /var/output; mkfifo /var/output/b.0.log") == ""
    assert (await sandbox("seq 1000", max_output_length=10, name="b")).exit_code == 0


async def test_command_ends_with_its_shell_although_a_child_holds_stdout(sandbox):
    assert await sandbox("sleep 600 & echo started") == ExecResult("started\n", "", 0)
    assert await sandbox.list_process_names() == ["sleep"]


async def test_background_server_keeps_running_and_logging(sandbox):
    await sandbox.check_output(f"echo page > index.html; {WEB_SERVER} &")
    await sandbox.wait_until("curl -s localhost:8000")
    assert await sandbox.check_output("curl -sf localhost:8000 localhost:8000") == "page\npage\n"


async def test_background_output_is_drained_beyond_the_pipe_buffer(sandbox):
    await sandbox.check_output("(sleep 0.1; head -c 500000 /dev/zero && touch written) &")
    await sandbox.wait_until("[ -e written ]")


async def test_timeout_keeps_output_and_kills_detached_children(sandbox):
    await sandbox.check_output("tail -f /dev/null &")
    detach_children = "setsid sleep 600 & (setsid sleep 600 &); timeout 600 sleep 600 &"
    timed_out, next_result = await sandbox.run(
        f"echo started; {detach_children} sleep 600 | cat", "echo next", timeout_ms=400
    )
    assert (timed_out.stdout, timed_out.exit_code, next_result.stdout) == ("started\n", None, "next\n")
    assert await sandbox.list_process_names() == ["tail"]


async def test_cancellation_kills_the_command_and_skips_the_rest(sandbox):
    call = asyncio.create_task(sandbox.run("setsid sleep 600 & touch started; sleep 600", "touch later"))
    await sandbox.wait_until("[ -e started ]")
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    await sandbox.wait_until_idle()
    assert await sandbox.check_output("ls") == "started\n"


async def test_supervisor_survives_signals_and_reaps_orphans(sandbox):
    await sandbox("for signal in {1..64}; do kill -$signal 1; done; (sleep 0.01 &); kill -9 $PPID; kill -9 -1")
    await sandbox.wait_until_idle()
    assert sandbox.instance.is_alive


async def test_stop_kills_every_process(sandbox):
    sleep_command = build_sleep_command()
    await sandbox.check_output(f"setsid {sleep_command} &")
    await sandbox.wait_until("grep -qsx sleep /proc/[0-9]*/comm")
    assert find_process_ids(sleep_command)
    await sandbox.stop()
    assert not find_process_ids(sleep_command)
    assert not sandbox.instance.is_alive


@pytest.mark.exclude_backends("kubernetes")
async def test_killed_sandbox_fails_its_commands_and_restarts(sandbox):
    call = asyncio.create_task(sandbox.run("echo kept > file; sleep 600", "echo never"))
    await sandbox.wait_until("[ -s file ]")
    os.kill(sandbox.instance.pid, signal.SIGKILL)
    for result in [*await call, await sandbox("echo late")]:
        assert (result.stdout, result.exit_code) == ("", 137)
        assert "container stopped" in result.stderr
    await sandbox.stop()
    await sandbox.start()
    assert await sandbox.check_output("cat file") == "kept\n"


async def test_sandbox_outlives_the_default_executor_threads(sandbox):
    await asyncio.get_running_loop().run_in_executor(None, int)
    executor = asyncio.get_running_loop()._default_executor
    asyncio.get_running_loop().set_default_executor(type(executor)())
    executor.shutdown()
    assert await sandbox.check_output("sleep 0.05; echo alive") == "alive\n"
