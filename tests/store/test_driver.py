from sqlalchemy import JSON, Column, MetaData, Table, bindparam, insert, select, update

from workshed.store.database import Change, Database
from workshed.store.engines import create_database_engine

documents = Table("documents", MetaData(), Column("content", JSON))


async def test_write_applies_bind_processors(tmp_path):
    documents.create(engine := create_database_engine(tmp_path / "test.db"))
    database = Database(engine)
    try:
        for change, expected_content in (
            (Change(insert(documents), [{"content": {"a": 1}}]), {"a": 1}),
            (Change(update(documents).values(content="text")), "text"),
            (Change(update(documents).values(content=bindparam("value")), [{"value": [2]}]), [2]),
        ):
            await database.write(change)
            assert await database.fetch_all(select(documents)) == [(expected_content,)]
    finally:
        await database.close()
