"""Values that identify the installation: its id, and the fingerprint of its sealing key."""

from sqlalchemy import Column, Executable, String, Table, insert, select

from workshed.store.schema import metadata

installation = Table(
    "installation", metadata, Column("name", String, primary_key=True), Column("value", String, nullable=False)
)


def select_value(name: str) -> Executable:
    return select(installation.c.value).where(installation.c.name == name)


def insert_value(name: str, value: str) -> Executable:
    return insert(installation).values(name=name, value=value)
