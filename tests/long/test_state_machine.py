import os

import pytest

from tests.reliability.state_machine import run_machine

SEED = int(os.environ.get("WORKSHED_SEED", 2))
EXAMPLE_COUNT = int(os.environ.get("WORKSHED_EXAMPLES", 40))


@pytest.mark.timeout(0)
def test_long_sequences_of_operations_keep_the_invariants(start_server, model):
    run_machine(start_server(env={"WORKSHED_DATABASE": ""}), model, SEED, EXAMPLE_COUNT, step_count=40)
