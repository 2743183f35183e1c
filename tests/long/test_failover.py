"""Replicas on a PostgreSQL primary with a streaming standby, which is promoted."""

import signal
import threading

import pytest

from tests.runs.support import wait_for_response
from tests.support.scripted_model import Reply, build_text_reply
from tests.support.server import wait_until
from tests.support.services import PgBouncer, Postgres
from tests.support.strict import ResponseFactory, get_command_outputs, get_container_id
from workshed.store.replicas import DEAD_AFTER_SECONDS

IMMEDIATE_SHUTDOWN = signal.SIGQUIT


def get_status(server, path):
    return server.request("GET", path, key=None).status


@pytest.mark.timeout(240)
@pytest.mark.parametrize("route", ["host list", "pgbouncer"])
def test_replicas_recover_after_failover_and_keep_their_work(start_server, backend, model, route):
    primary = Postgres()
    database_name = primary.create_database().rpartition("/")[2]
    standby = Postgres(primary)
    if route == "pgbouncer":
        pooler = PgBouncer(primary)
        url = f"postgresql://postgres@127.0.0.1:{pooler.port}/{database_name}"
    else:
        # The standby is listed first, and must be skipped while it is one.
        url = f"postgresql://postgres@/{database_name}?host=127.0.0.1:{standby.port}&host=127.0.0.1:{primary.port}"
    servers = [start_server(env={"WORKSHED_DATABASE": url, "WORKSHED_SECRET_KEY": "x" * 32}) for _ in range(2)]
    first_responses = [
        ResponseFactory(server, backend.create_script()).run_commands("sleep 600 &") for server in servers
    ]
    gate = threading.Event()
    model.queue_replies(Reply([gate, *build_text_reply("Survived.").steps]))
    run = ResponseFactory(servers[0], model)(background=True)
    wait_until(lambda: model.requests)
    assert [get_status(server, "/ready") for server in servers] == [200, 200]
    log_position = primary.query("SELECT pg_current_wal_lsn()")
    wait_until(lambda: standby.query(f"SELECT pg_last_wal_replay_lsn() >= '{log_position}'") == "t")

    primary.process.send_signal(IMMEDIATE_SHUTDOWN)
    if route == "pgbouncer":
        pooler.switch_to(standby)
    wait_until(lambda: [get_status(server, "/ready") for server in servers] == [503, 503], 60)
    assert get_status(servers[0], "/health") == 200
    assert servers[0].request("POST", "/v1/conversations", {}).status == 503
    min_seen_at = f"extract(epoch FROM now()) - {DEAD_AFTER_SECONDS}"
    count_alive = f"SELECT count(*) FROM replicas WHERE seen_at > {min_seen_at}"
    wait_until(lambda: standby.query(count_alive, database_name) == "0")
    # The first replica reconnects late, and the second must not presume it dead.
    servers[0].process.send_signal(signal.SIGSTOP)
    try:
        assert standby.query("SELECT pg_promote()") == "t"
        wait_until(lambda: get_status(servers[1], "/ready") == 200, 60)
        heartbeat = standby.query("SELECT max(seen_at) FROM replicas", database_name)
        wait_until(lambda: standby.query("SELECT max(seen_at) FROM replicas", database_name) != heartbeat)
    finally:
        servers[0].process.send_signal(signal.SIGCONT)
    wait_until(lambda: get_status(servers[0], "/ready") == 200, 60)

    gate.set()
    assert (wait_for_response(servers[1].client, run.id).output_text, len(model.requests)) == ("Survived.", 1)
    for server, first in zip(reversed(servers), first_responses, strict=True):
        count_sleeps = "cat /proc/[0-9]*/comm | grep -c sleep"
        second = ResponseFactory(server, backend.create_script()).run_commands(
            count_sleeps, previous_response_id=first.id
        )
        assert (get_container_id(second), get_command_outputs(second)[0].stdout) == (get_container_id(first), "1\n")
