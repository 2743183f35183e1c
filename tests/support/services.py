"""A real PostgreSQL, PgBouncer and S3 server on loopback. Each starts on first use, and ends with the test process."""

import atexit
import glob
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

SERVICES_DIRECTORY = Path(__file__).parents[2] / ".cache/services/bin"
NOBODY_UID = 65534


# Below the ports that the kernel hands out, or another test could be given one before the service binds it.
# Each test process starts in a block of its own.
_ports = itertools.count(10_000 + os.getpid() % 1000 * 20)


def find_free_port():
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := next(_ports))):
            return port


def _find_program(program, *directories):
    if not (path := shutil.which(program, path=os.pathsep.join(map(str, directories)))):
        assert not os.environ.get("CI"), f"CI must install {program}"
        pytest.skip(f"needs {program}, which scripts/install-services installs")
    return path


def _start_service(command, directory, is_ready, **options):
    with open(directory / "log", "w") as log:
        process = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log, **options)

    @atexit.register
    def stop():
        # PostgreSQL takes its children with it on this signal.
        process.send_signal(3)
        process.wait()
        shutil.rmtree(directory, ignore_errors=True)

    deadline = time.monotonic() + 90
    while not is_ready():
        assert process.poll() is None and time.monotonic() < deadline, (directory / "log").read_text()[-2000:]
        time.sleep(0.1)
    return process


def _create_service_directory():
    """Return a new directory, and the options that run a process as its owner. PostgreSQL and PgBouncer refuse root."""
    directory = Path(tempfile.mkdtemp())
    if os.geteuid():
        return directory, {}
    os.chown(directory, NOBODY_UID, NOBODY_UID)
    return directory, {"user": NOBODY_UID, "group": NOBODY_UID}


class Postgres:
    def __init__(self, primary=None):
        """With a `primary`, this is its streaming standby."""
        self._programs = Path(
            _find_program("initdb", *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True))
        ).parent
        self.port, self._counter = str(find_free_port()), itertools.count()
        directory, user_options = _create_service_directory()
        if primary:
            program, *options = "pg_basebackup", *primary._address, "--write-recovery-conf", "--checkpoint=fast"
        else:
            program, *options = "initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8"
        create_command = [self._programs / program, "-D", "data", "--no-sync", *options]
        subprocess.run(create_command, cwd=directory, check=True, capture_output=True, **user_options)
        command = [self._programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", self.port, "-k", ""]
        self.process = _start_service(
            command, directory, lambda: self._run_client("pg_isready").returncode == 0, **user_options
        )

    def create_database(self):
        name = f"test{next(self._counter)}"
        self._run_client("createdb", name).check_returncode()
        return f"postgresql://postgres@127.0.0.1:{self.port}/{name}"

    def query(self, sql, database="postgres"):
        result = self._run_client("psql", "-Atc", sql, database)
        assert result.returncode == 0, result.stderr
        return result.stdout.decode().strip()

    @property
    def _address(self):
        return "-h", "127.0.0.1", "-p", self.port, "-U", "postgres"

    def _run_client(self, program, *arguments):
        return subprocess.run([self._programs / program, *self._address, *arguments], capture_output=True)


class PgBouncer:
    """In transaction mode, with few server connections and otherwise its default settings."""

    def __init__(self, server):
        program, self.port = _find_program("pgbouncer", "/usr/sbin"), str(find_free_port())
        directory, user_options = _create_service_directory()
        (directory / "users").write_text('"postgres" ""')
        self._config_path = directory / "pgbouncer.ini"
        self._write_config(server)
        self.process = _start_service([program, self._config_path], directory, self._is_listening, **user_options)

    def switch_to(self, server):
        self._write_config(server)
        self.process.send_signal(signal.SIGHUP)

    def _write_config(self, server):
        self._config_path.write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\ndefault_pool_size = 3\n"
        )

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(self.port))) == 0


class S3:
    def __init__(self):
        weed, directory, self._counter = (
            _find_program("weed", SERVICES_DIRECTORY),
            Path(tempfile.mkdtemp()),
            itertools.count(),
        )
        ports = {
            f"-{part}.port{kind}": find_free_port()
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
        url = f"http://127.0.0.1:{ports['-s3.port']}"
        self.env = {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "not-a-secret"}
        credentials = [{"accessKey": "tester", "secretKey": "not-a-secret"}]
        identity = {"name": "tester", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        command = [weed, f"-logdir={directory}", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
        command += [
            "-master.telemetry=false",
            "-master.volumeSizeLimitMB=64",
            "-s3.config=s3.json",
            "-s3.port.iceberg=0",
        ]
        signed_put = ["curl", "-sf", "--aws-sigv4", "aws:amz:us-east-1:s3", "-u", "tester:not-a-secret"]
        signed_put += ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "-X", "PUT"]

        def can_write():
            subprocess.run([*signed_put, f"{url}/bucket"], capture_output=True)
            return subprocess.run([*signed_put, "-d", "x", f"{url}/bucket/probe"], capture_output=True).returncode == 0

        _start_service([*command, *(f"{flag}={port}" for flag, port in ports.items())], directory, can_write)

    def create_prefix(self):
        return f"s3://bucket/test{next(self._counter)}"


get_postgres, get_s3 = cache(Postgres), cache(S3)
