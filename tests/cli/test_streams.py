"""Standard streams that are closed or full."""

import os
from functools import partial

import pytest


def wait_for_exit(process):
    stderr = process.communicate()[1].decode()
    return process.returncode, stderr


@pytest.mark.parametrize("arguments", [("run", "-"), ("chat",)])
def test_closed_stdin_is_reported(cli, arguments):
    assert wait_for_exit(cli.start(*arguments, preexec_fn=partial(os.close, 0))) == (
        1,
        "Error: Standard input is closed.\n",
    )


def test_run_succeeds_with_closed_stdout(cli, model):
    model.queue_replies("Unheard.")
    assert wait_for_exit(cli.start("run", "Go.", "--model", model.name, preexec_fn=partial(os.close, 1))) == (0, "")


@pytest.mark.parametrize("arguments", [("run", "Go."), ("run", "Go.", "--json"), ("run", "--help")])
def test_stdout_on_full_disk_is_error(cli, model, arguments):
    model.queue_replies("Lost.")
    with open("/dev/full", "w") as full:
        status, stderr = wait_for_exit(cli.start(*arguments, "--model", model.name, stdout=full))
    assert (status, stderr.removeprefix("Lost.\n")) == (1, "Error: A write failed: No space left on device.\n")
