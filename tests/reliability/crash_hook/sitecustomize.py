"""Kills the process at the audit event that the file `WORKSHED_TEST_CRASH` describes, as `EVENT SUBSTRING`."""

import os
import signal
import sys
from pathlib import Path

TRIGGER_PATH = Path(os.environ["WORKSHED_TEST_CRASH"])


def kill_at_trigger(event, arguments):
    if event in ("os.link", "os.rename", "subprocess.Popen") and TRIGGER_PATH.exists():
        expected_event, substring = TRIGGER_PATH.read_text().split()
        if event == expected_event and substring in str(arguments):
            os.kill(os.getpid(), signal.SIGKILL)


sys.addaudithook(kill_at_trigger)
