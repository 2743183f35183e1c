import pytest

from tests.replicas.support import run_replica_pair
from tests.support.services import get_postgres
from workshed.server.storage import open_engine
from workshed.store.database import Database


@pytest.fixture(scope="module")
def replica_pair(backend, tmp_path_factory):
    yield from run_replica_pair(backend, tmp_path_factory)


@pytest.fixture(params=["sqlite", "postgresql"])
async def database(request, tmp_path):
    location = tmp_path / "test.db" if request.param == "sqlite" else get_postgres().create_database()
    yield (database := Database(open_engine(location)))
    await database.close()
