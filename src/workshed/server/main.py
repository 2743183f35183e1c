"""Runs the API on a socket."""

import asyncio
import ctypes
import errno
import gc
import resource
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import uvicorn
import uvloop

from workshed import console
from workshed.api.app import Application
from workshed.api.connections import POLL_INTERVAL_SECONDS
from workshed.api.listener import Acceptor, start_listening
from workshed.api.protocols import HttpProtocol, WebSocketProtocol
from workshed.api.requests import MAX_BODY_BYTES
from workshed.data_directory import DataDirectory, RunningServer
from workshed.limits.threads import ProjectExecutor
from workshed.server.bootstrap import open_services
from workshed.server.periodic_tasks import run_periodically
from workshed.services.dependencies import Services
from workshed.settings import Settings, SettingsError
from workshed.telemetry import logs

# The database's writer needs the GIL after every row, and would wait 5 ms for it each time.
SWITCH_INTERVAL_SECONDS = 0.0005
# Glibc raises these up to 32 and 64 MiB as large blocks are freed, and then retains the memory of large requests.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
MALLOC_OPTIONS = {M_MMAP_THRESHOLD: 4 * 2**20, M_TRIM_THRESHOLD: 8 * 2**20}


def run_server(settings: Settings, on_ready: Callable[[RunningServer], None], is_temporary: bool) -> None:
    """Serve until SIGTERM or SIGINT. Raise `SettingsError` if the server cannot start."""
    data_directory = DataDirectory(settings.data_dir)
    try:
        data_directory.create()
        is_locked = data_directory.acquire_lock()
    except OSError as error:
        raise SettingsError(f"The data directory {data_directory.path} cannot be used: {error.strerror}.") from None
    if not is_locked:
        raise SettingsError(f"Another server is using {data_directory.path}. Stop it, or choose another --data-dir.")
    logs.configure_logging(settings.log)
    _tune_process()
    with _bind_listener(settings.host, settings.port) as listener, suppress(KeyboardInterrupt):
        uvloop.run(_serve_api(settings, data_directory, listener, on_ready, is_temporary))


class _Server(uvicorn.Server):
    """Uvicorn's server, with Workshed's acceptor, protocols and shutdown order."""

    def __init__(self, services: Services, listener: socket.socket) -> None:
        self._application = Application(services, console.ROUTES)
        config = uvicorn.Config(
            self._application,
            interface="asgi3",
            http=HttpProtocol,
            ws=cast(Any, partial(WebSocketProtocol, self._application.connections)),
            ws_max_size=MAX_BODY_BYTES,
            ws_per_message_deflate=False,
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)
        self._services = services
        self._is_graceful = False
        options = {"config": self.config, "server_state": self.server_state, "app_state": {}}
        self._acceptor = Acceptor(listener, partial(HttpProtocol, self._application.connections, **options))

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        connections = self._application.connections
        with run_periodically([connections.close_stalled, connections.close_revoked], POLL_INTERVAL_SECONDS):
            # With an empty list, uvicorn opens no listener of its own.
            await super().serve([])

    def handle_exit(self, sig: int, frame: object) -> None:
        """Begin the shutdown. Uvicorn's handler would raise the signal again before the services are closed."""
        self._is_graceful = sig == signal.SIGTERM
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """End the runs before the connections, so that clients get the final status.

        After SIGTERM the runs get time to finish, and after SIGINT they do not.
        """
        self._acceptor.close()
        # Close keep-alive connections, so that their clients reconnect to another replica.
        for connection in list(self.server_state.connections):
            if isinstance(connection, HttpProtocol):
                connection.shutdown()
        self._application.connections.signal_shutdown()
        await asyncio.gather(
            self._services.run_manager.drain(self._is_graceful), self._services.containers.begin_shutdown()
        )
        await super().shutdown(sockets)
        await self._application.close()


async def _serve_api(
    settings: Settings,
    data_directory: DataDirectory,
    listener: socket.socket,
    on_ready: Callable[[RunningServer], None],
    is_temporary: bool,
) -> None:
    asyncio.get_running_loop().set_default_executor(ProjectExecutor())
    port = listener.getsockname()[1]
    loopback_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host)
    url = _build_url(loopback_host or settings.host, port)
    advertised_url = settings.advertise or (_build_url(socket.gethostname(), port) if loopback_host else url)
    async with open_services(settings, advertised_url.rstrip("/"), is_temporary) as services:
        embedded_model = (settings.model.name or "") if settings.model.is_embedded else None
        running_server = RunningServer(url, services.keys.process_key, settings.model.upstream, embedded_model)
        start_listening(listener)
        data_directory.publish_server(running_server)
        on_ready(running_server)
        # Every object that exists now is permanent, so the garbage collector can skip it.
        gc.freeze()
        await _Server(services, listener).serve()


def _build_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _bind_listener(host: str, port: int) -> socket.socket:
    """Bind the socket. This precedes the slow parts of the start, so that a port in use is reported at once."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        flag = "--port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "--host"
        raise SettingsError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another {flag}.") from None
    return listener


def _tune_process() -> None:
    """Configure the GIL, the garbage collector, malloc and the descriptor limit for a server."""
    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    gc.set_threshold(10_000)
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, value in MALLOC_OPTIONS.items():
            mallopt(option, value)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard_limit, 65536), hard_limit))
