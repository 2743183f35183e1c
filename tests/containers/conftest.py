import pytest
from openai.types.containers import FileListResponse

from tests.support.strict import validate_type


def list_container_files(client, container_id, **query):
    """Return a container's files by their path relative to /mnt/data."""
    files = [validate_type(FileListResponse, file) for file in client.containers.files.list(container_id, **query)]
    by_path = {file.path.removeprefix("/mnt/data/"): file for file in files}
    assert len(by_path) == len(files)
    return by_path


def read_container_file(client, file):
    """Return the content of a listed file or of a citation."""
    file_id = getattr(file, "file_id", None) or file.id
    return client.containers.files.content.retrieve(file_id, container_id=file.container_id).read()


@pytest.fixture
def container(client):
    return client.containers.create(name="test").id
