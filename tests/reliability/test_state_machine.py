from tests.reliability.state_machine import run_machine


def test_short_sequences_of_operations_keep_the_invariants(start_server, model):
    run_machine(start_server(env={"WORKSHED_DATABASE": ""}), model, random_seed=1, example_count=4, step_count=15)
