"""Migrating PostgreSQL. `0001.sql.gz` is a dump of `tests/store/0001.tar.gz`, moved by the release of that format."""

import gzip
import json
import tarfile
from pathlib import Path

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tests.store.support import UNLIMITED_RETENTION, check_fixture_is_served, get_fixture_path
from tests.support.services import get_postgres
from workshed.server.storage import open_engine
from workshed.settings import SettingsError
from workshed.store.migrate import load_tables
from workshed.store.schema import metadata


def test_revision_1_is_migrated_by_server_but_not_by_command_under_live_replica(start_server, model):
    url = get_postgres().create_database()
    with psycopg.connect(url) as connection:
        connection.execute(gzip.decompress(Path(__file__).with_name("0001.sql.gz").read_bytes()))
    with tarfile.open(get_fixture_path("0001")) as archive:
        expected = json.load(archive.extractfile("expected.json"))
        secret_key = archive.extractfile("data/secret-key").read().decode().strip()

    get_postgres().query("INSERT INTO replicas VALUES ('old', 'http://old.test', extract(epoch FROM now()) + 600)", url)
    with pytest.raises(SettingsError, match=r"http://old.test is an older Workshed"):
        open_engine(url, is_command=True)
    assert get_postgres().query("SELECT version_num FROM alembic_version", url) == "0001"
    get_postgres().query("DELETE FROM replicas", url)

    server = start_server(UNLIMITED_RETENTION, env={"WORKSHED_DATABASE": url, "WORKSHED_SECRET_KEY": secret_key})
    check_fixture_is_served(server, model, expected)

    load_tables()
    with (engine := open_engine(url)).connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
    engine.dispose()
