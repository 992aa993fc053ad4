"""The hash chain. Each writer (one for each start of a process) has its own, so writers never wait on each other.

    hash(n) = SHA-256(hash(n - 1) || SHA-256(body)), with hash(0) = 32 zero bytes

Chaining the body's digest lets a bundle prove its records while it withholds the others.
"""

import json
from hashlib import sha256
from typing import Any, Literal, NamedTuple

import msgspec

from egressproxy.store.backend import Event
from egressproxy.trace.record import FORMAT

GENESIS = "00" * 32
LOST = "lost"
"""The type of a chain's first event when its writer's last chain went with a trace that was deleted or replaced."""
_INDEXED = ("session", "call_id", "tool", "host", "verdict", "violation_type")
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=str).encode


class Envelope(msgspec.Struct, gc=False):
    """An event's body without its `data`, which each quick reader declares as it needs."""

    v: Literal[1]
    writer: str
    n: int
    type: str
    ref: str
    time: str


class Head(NamedTuple):
    writer: str
    n: int = 0
    hash: str = GENESIS


def link(previous: str, body_digest: bytes) -> str:
    return sha256(bytes.fromhex(previous) + body_digest).hexdigest()


def columns(body: dict[str, Any]) -> tuple[Any, ...]:
    """The columns that precede `body` in an Event."""
    return (body["writer"], body["n"], body["type"], body["ref"], body["time"], *map(body["data"].get, _INDEXED))


def extend(head: Head, type_: str, ref: str, time: str, data: dict[str, Any]) -> Event:
    body = {"v": FORMAT, "writer": head.writer, "n": head.n + 1, "type": type_, "ref": ref, "time": time, "data": data}
    text = _ascii_json(body)
    return Event._make((*columns(body), text.decode(), link(head.hash, sha256(text).digest())))


def _ascii_json(body: dict[str, Any]) -> bytes:
    """msgspec is five times as fast, but cannot escape the rest of Unicode."""
    try:
        text = msgspec.json.encode(body)
    except (TypeError, ValueError, OverflowError):
        text = b""
    return text if text and text.isascii() and b"\x7f" not in text else _encode(body).encode()
