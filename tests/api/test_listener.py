"""The acceptor of new connections."""

import asyncio
import socket
from contextlib import ExitStack, closing

from workshed.api.listener import MAX_ACCEPTS_PER_ITERATION, Acceptor, start_listening


async def test_idle_and_closed_connections_get_no_protocol_and_block_no_client():
    received = asyncio.Queue()
    protocols = []

    class RecordingProtocol(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport
            protocols.append(self)

        def data_received(self, data):
            received.put_nowait(data)
            self.transport.close()

    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        start_listening(listener)
        stack.enter_context(closing(Acceptor(listener, RecordingProtocol)))
        address = listener.getsockname()
        *clients, last_client = (
            stack.enter_context(socket.create_connection(address)) for _ in range(4 * MAX_ACCEPTS_PER_ITERATION)
        )
        for client in clients[::2]:
            client.close()
        last_client.send(b"GET")
        assert await asyncio.wait_for(received.get(), 20) == b"GET"
        assert len(protocols) == 1
