from tests.support.server import Server
from tests.support.services import get_postgres, get_s3

SECRET_KEY_ENV = {"WORKSHED_SECRET_KEY": "x" * 32}


def create_shared_env():
    """Create a database and a bucket prefix, and return the environment of a replica that uses them."""
    storage_env = {"WORKSHED_DATABASE": get_postgres().create_database(), "WORKSHED_BLOBS": get_s3().create_prefix()}
    return storage_env | get_s3().env | SECRET_KEY_ENV


def run_replica_pair(backend, tmp_path_factory, config=""):
    """Yield two replicas with shared storage, as the body of a fixture."""
    env = create_shared_env()
    servers = [Server(tmp_path_factory.mktemp("replica"), backend.url, config, env=env) for _ in range(2)]
    yield servers
    for server in servers:
        server.stop()
