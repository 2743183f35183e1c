import subprocess
import sys

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from tests.store.support import UNLIMITED_RETENTION, check_fixture_is_served, extract_fixture
from tests.support.server import Server
from workshed.store.engines import create_database_engine
from workshed.store.migrate import REVISION, UnknownSchemaError, load_tables, migrate_database, upgrade_schema
from workshed.store.schema import metadata


@pytest.mark.parametrize("revision_number", range(1, int(REVISION) + 1))
def test_data_directory_of_each_revision_is_served(backend, model, tmp_path, revision_number):
    expected = extract_fixture(f"{revision_number:04}", tmp_path)
    server = Server(tmp_path, backend.url, UNLIMITED_RETENTION, env={"WORKSHED_DATABASE": ""})
    try:
        check_fixture_is_served(server, model, expected)
        assert server.request("GET", "/v1/files", key=expected["key"]).json["data"] == []
    finally:
        server.stop()


def test_migrations_match_table_definitions(tmp_path):
    load_tables()
    with create_database_engine(tmp_path / "test.db").begin() as connection:
        upgrade_schema(connection)
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == REVISION
        assert compare_metadata(context, metadata) == []


def test_new_database_is_stamped_and_reopening_it_does_not_import_alembic(tmp_path):
    migrate_database(engine := create_database_engine(tmp_path / "test.db"))
    with engine.connect() as connection:
        assert MigrationContext.configure(connection).get_current_revision() == REVISION
    program = (
        "import sys; from workshed.store import engines, migrate\n"
        "migrate.migrate_database(engines.create_database_engine(sys.argv[1]))\n"
        "assert 'alembic' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, str(engine.url)], check=True)


def test_newer_schema_is_refused(tmp_path):
    migrate_database(engine := create_database_engine(tmp_path / "test.db"))
    with engine.begin() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(UnknownSchemaError, match="newer Workshed"):
        migrate_database(engine)
