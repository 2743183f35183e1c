"""The changes that a response made to its workspace."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

FileType = Literal["file", "directory", "symlink"]
Mode = Annotated[int, Meta(description="The permission bits, such as 420 for `rw-r--r--`.")]


class ChangesQuery(Struct, kw_only=True):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class ChangeContentQuery(Struct):
    version: Literal["current", "previous"] = "current"


class FileState(Struct):
    """What a path held before the response."""

    type: FileType
    mode: Mode
    bytes: int
    target: str | None


class ChangeObject(Struct, tag_field="object", tag="response.change"):
    """A file, a symlink or an empty directory that a response added, modified or deleted."""

    id: str
    path: str
    change: Literal["added", "modified", "deleted"]
    bytes: int
    type: FileType
    mode: Mode
    target: Annotated[str, Meta(description="Of a symlink.")] | None
    previous: FileState | None
