"""Which PostgreSQL database a data directory accepts, and reaching it through PgBouncer."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from sqlalchemy import delete

from tests.runs.support import wait_for_response
from tests.support.scripted_model import build_text_reply
from tests.support.server import WORKSHED
from tests.support.services import PgBouncer, get_postgres
from tests.support.strict import ResponseFactory, get_command_outputs
from workshed.server.storage import open_engine
from workshed.store.database import Change, Database
from workshed.store.engines import create_database_engine
from workshed.store.files import files
from workshed.wire.errors import ApiError


def test_single_machine_directory_refuses_postgresql_until_it_is_moved(start_server, model):
    server, url = start_server(env={"WORKSHED_DATABASE": ""}), get_postgres().create_database()
    first = ResponseFactory(server, model).run_commands("echo kept > file; head -c 300K /dev/urandom > packed")
    ResponseFactory(server, model).run_commands("echo later > file; rm packed", previous_response_id=first.id)
    server.stop()
    server.env["WORKSHED_DATABASE"] = url
    with pytest.raises(AssertionError, match=r"database is empty.*run `workshed move` first"):
        server.start()
    assert get_postgres().query(r"SELECT count(*) FROM pg_tables WHERE schemaname = 'public'", url) == "0"

    subprocess.run(
        [*WORKSHED, "move", "--data-dir", server.data_directory, "--database", url], check=True, capture_output=True
    )
    server.start()
    second = ResponseFactory(server, model).run_commands("cat file; wc -c < packed", previous_response_id=first.id)
    assert get_command_outputs(second)[0].stdout == "kept\n307200\n"


def test_server_works_behind_pgbouncer_in_transaction_mode(start_server, backend, model):
    url = get_postgres().create_database().replace(get_postgres().port, PgBouncer(get_postgres()).port)
    server = start_server(env={"WORKSHED_DATABASE": url})
    model.default_reply, create_response = build_text_reply("Done."), ResponseFactory(server, model)

    def run_chain(_):
        second = create_response(previous_response_id=create_response().id, background=True)
        return wait_for_response(server.client, second.id).status

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(run_chain, range(24))) == {"completed"}
    response = ResponseFactory(server, backend.create_script()).run_commands("echo ran | tee file")
    assert get_command_outputs(response)[0].stdout == "ran\n"
    assert server.request("GET", "/ready", key=None).status == 200
    assert '"error"' not in server.log_path.read_text()


def test_restore_statements_in_the_manual_fit_the_schema():
    open_engine(url := get_postgres().create_database()).dispose()
    page = (Path(__file__).parents[2] / "docs/operations/data.md").read_text()
    assert get_postgres().query(page.split("```sql")[1].split("```")[0], url).endswith("UPDATE 0")


async def test_read_only_connection_is_replaced():
    """A host name can still resolve to the old primary, which accepts connections and refuses writes."""
    url = get_postgres().create_database()
    open_engine(url).dispose()
    set_read_only = f"ALTER DATABASE {url.rpartition('/')[2]} SET default_transaction_read_only = "
    get_postgres().query(set_read_only + "on")
    database = Database(create_database_engine(f"{url}?target_session_attrs=any"))
    try:
        with pytest.raises(ApiError, match="not available"):
            await database.write(Change(delete(files)))
        with pytest.raises(ApiError, match="not available"):
            await database.transact(lambda connection: connection.execute(delete(files)))
        get_postgres().query(set_read_only + "off")
        await database.write(Change(delete(files)))
    finally:
        await database.close()
