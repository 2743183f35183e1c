"""`/backup`: the WebSocket through which `workshed backup` locks the data directory. No data passes through it.

1. The server blocks deletions, pauses every sandbox, and sends the list of the paused containers' ids.
2. The client takes its snapshot of the database, and sends the list of the containers that it will read.
3. The client sends each container's id once it has read it. The server sends the id of any that a request waits for.
4. The client sends null when it has read everything, and the server confirms with null.
"""

import asyncio
from contextlib import suppress

from starlette.routing import WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from workshed.api.auth import require_role
from workshed.api.requests import ApiConnection
from workshed.services.backup import BackupSession, open_backup_session


async def serve_backup(socket: WebSocket) -> None:
    """Pause deletions and sandboxes while `workshed backup` reads the data directory.

    The key must have the role `operator`. Everything resumes when the connection closes, for any reason.
    """
    connection = ApiConnection(socket.scope)
    require_role(connection, "operator")
    async with open_backup_session(connection.services.database, connection.services.containers) as session:
        with suppress(WebSocketDisconnect):
            await socket.accept()
            await socket.send_json(session.paused_ids)
            session.hold_only(await socket.receive_json())
            sender = asyncio.create_task(_send_requested_ids(socket, session))
            try:
                while container_id := await socket.receive_json():
                    await session.release_container(container_id)
                await socket.send_json(None)
            finally:
                sender.cancel()


async def _send_requested_ids(socket: WebSocket, session: BackupSession) -> None:
    with suppress(WebSocketDisconnect, RuntimeError):
        while True:
            await socket.send_json(await session.requested_ids.get())


ROUTES = [WebSocketRoute("/backup", serve_backup)]
