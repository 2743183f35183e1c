import pytest

from tests.snapshots.support import open_harness
from tests.support.server import USES_POSTGRES
from tests.support.services import get_postgres


@pytest.fixture
async def harness(tmp_path):
    async with open_harness(tmp_path, get_postgres().create_database() if USES_POSTGRES else None) as harness:
        yield harness
