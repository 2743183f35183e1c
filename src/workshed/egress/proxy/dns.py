"""DNS messages for a server that returns one fixed address and never forwards, so that queries cannot leak data."""

import socket
import struct
from typing import NamedTuple

TYPE_A = 1

_HEADER_BYTES = 12
# An authoritative response, with recursion desired and available.
_REPLY_FLAGS = 0x8580
_NXDOMAIN = 3
_QUESTION_NAME_POINTER = 0xC000 | _HEADER_BYTES


class Question(NamedTuple):
    name: str
    type: int
    id: bytes
    encoded: bytes


def parse_question(packet: bytes) -> Question | None:
    """Return None unless `packet` is a standard query with one question."""
    if len(packet) <= _HEADER_BYTES or packet[2] & 0xF8 or packet[4:6] != b"\0\1":
        return None
    labels, offset = [], _HEADER_BYTES
    while offset < len(packet) and 0 < packet[offset] < 64:
        labels.append(packet[offset + 1 : offset + 1 + packet[offset]])
        offset += 1 + packet[offset]
    if offset + 5 > len(packet) or packet[offset]:
        return None
    name = b".".join(labels).decode("latin-1")
    query_type = int.from_bytes(packet[offset + 1 : offset + 3])
    return Question(name, query_type, packet[:2], packet[_HEADER_BYTES : offset + 5])


def build_reply(question: Question, address: str | None) -> bytes:
    """Build the reply to `question`. It is NXDOMAIN if `address` is None."""
    record = b""
    if address and question.type == TYPE_A:
        record = struct.pack(">HHHIH4s", _QUESTION_NAME_POINTER, TYPE_A, 1, 60, 4, socket.inet_aton(address))
    flags = _REPLY_FLAGS if address else _REPLY_FLAGS | _NXDOMAIN
    return question.id + struct.pack(">5H", flags, 1, bool(record), 0, 0) + question.encoded + record
