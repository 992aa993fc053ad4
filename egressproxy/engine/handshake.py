"""How a client asks for a connection: with HTTP's CONNECT, or with SOCKS5 (RFC 1928, and RFC 1929 for its login).

Nothing here allows anything. Both forms become one `Opening`, and from there on they take the same path.
"""

import asyncio
import base64
import ipaddress
import re
import socket
from typing import NamedTuple, NoReturn

from egressproxy.addons.chain import Chain
from egressproxy.addons.identity import NeedsCredential
from egressproxy.calls.browsers import sent_by_browser
from egressproxy.errors import StoreError
from egressproxy.exchange.exchange import Exchange
from egressproxy.exchange.message import error_reply
from egressproxy.fair import Party, turns
from egressproxy.net.sockets import END_OF_HEAD, linger, peek, read_head
from egressproxy.policy.names import Target, join_authority
from egressproxy.refusal import Refusal, Refused, Violation

_CONNECT = b"CONNECT "
_REQUEST_LINE = re.compile(r"CONNECT ([!-~]+) HTTP/1\.[01]\r?\n")
_CREDENTIAL = re.compile(r"^proxy-authorization:[ \t]*(.*?)[ \t\r]*$", re.IGNORECASE | re.MULTILINE)
_LOGIN = re.compile(rb"(?i)\nproxy-authorization:[ \t]*([^\r\n]*)")
_SETTING_UP = 0.0005
ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"

_SOCKS5 = 5
_NO_LOGIN, _PASSWORD, _NO_METHOD = 0, 2, 255
_COMMANDS = {1: "CONNECT", 2: "BIND", 3: "UDP"}
_IPV4, _NAME, _IPV6 = 1, 3, 4
_SUCCEEDED, _FAILED, _NOT_ALLOWED, _UNREACHABLE, _BAD_COMMAND, _BAD_ADDRESS = 0, 1, 2, 4, 7, 8
_NO_CREDENTIAL = Refusal(
    Violation.BAD_CREDENTIAL,
    "the SOCKS5 client gave no login, and needs the user name and password in its call's proxy URL",
)


class Socks(NamedTuple):
    command: str
    host: str
    port: int


class Opening(NamedTuple):
    authority: str
    credential: str | None
    """As a Proxy-Authorization header would carry it."""
    socks: Socks | None = None
    browser: bool = False


async def read(sock: socket.socket) -> Opening | None:
    """None if the client begins with an ordinary request, which is left unread. Raises EOFError for nonsense."""
    first = await peek(sock, lambda data: not _CONNECT.startswith(data[:8]) or len(data) >= 8)
    # Or a burst of one call's connections would all be set up before the next caller's.
    await turns().take(claimed_party(sock, first), _SETTING_UP)
    if first[0] == _SOCKS5:
        return await _read_socks(sock)
    if not first.startswith(_CONNECT):
        return None
    head = (await read_head(sock)).decode("latin-1")
    if not (line := _REQUEST_LINE.match(head)):
        await _hang_up(sock, error_reply(400, "this is not `CONNECT host:port HTTP/1.1`").closing())
    credential = _CREDENTIAL.search(head)
    return Opening(line[1], credential[1] or None if credential else None, browser=sent_by_browser(head))


def claimed_party(sock: socket.socket, first: bytes) -> Party:
    """By the login in a connection's first bytes, which is not checked yet, or else by its address."""
    login = _LOGIN.search(END_OF_HEAD.split(first, 1)[0])
    return login[1] if login else str(sock.getpeername()[0])


def established(ex: Exchange) -> bytes:
    return _socks_reply(_SUCCEEDED) if ex.client.socks else ESTABLISHED


def failed(ex: Exchange) -> bytes:
    """The answer to a client that still waits for its connection. SOCKS5 has room for a code, and none for a reason."""
    assert ex.reply
    return _socks_reply(_NOT_ALLOWED if ex.refusal else _UNREACHABLE) if ex.client.socks else ex.reply.closing()


async def turned_away(sock: socket.socket, asked: Socks, ex: Exchange, chain: Chain) -> bool:
    """Refuse and record what only SOCKS5 can ask for, and a missing login, which SOCKS5 has no way to ask for again."""
    ex.http_version = "SOCKS5"
    try:
        await chain.identity.authenticate(ex)
    except NeedsCredential:
        if asked.command == "CONNECT":
            await chain.trace.conclude(ex, Refused(_NO_CREDENTIAL))
            await linger(sock, failed(ex))
            return True
    except (Refused, StoreError):
        pass  # A CONNECT is refused for this once its client can be told why.
    if asked.command == "CONNECT":
        return False
    ex.method, ex.target = asked.command, Target("tcp", ex.target.host if not ex.flaw else asked.host, asked.port, "")
    if asked.command == "UDP":
        ex.fields["url"] = f"udp://{ex.target.authority}"
    detail = f"SOCKS5 {asked.command} is not carried, and no rule can allow it: only outgoing TCP connections are"
    await chain.trace.conclude(ex, Refused(Refusal(Violation.PROTOCOL_NOT_ALLOWED, detail, firm=True)))
    await linger(sock, _socks_reply(_BAD_COMMAND))
    return True


async def _read_socks(sock: socket.socket) -> Opening:
    credential = await _read_login(sock)
    version, command, _, kind = await _take(sock, 4)
    if version != _SOCKS5:
        await _hang_up(sock, _socks_reply(_FAILED))
    if kind == _NAME:
        host = (await _take_counted(sock)).decode(errors="replace")
        host = host[1:-1] if host.startswith("[") and host.endswith("]") and ":" in host else host
    elif kind in (_IPV4, _IPV6):
        host = str(ipaddress.ip_address(await _take(sock, 4 if kind == _IPV4 else 16)))
    else:
        await _hang_up(sock, _socks_reply(_BAD_ADDRESS))
    port = int.from_bytes(await _take(sock, 2))
    return Opening(join_authority(host, port), credential, Socks(_COMMANDS.get(command, "UNKNOWN"), host, port))


async def _read_login(sock: socket.socket) -> str | None:
    """Any login is taken here and checked with the destination, so that the record of a bad one says where it led."""
    send = asyncio.get_running_loop().sock_sendall
    await _take(sock, 1)
    methods = await _take_counted(sock)
    if _PASSWORD not in methods:
        if _NO_LOGIN not in methods:
            await _hang_up(sock, bytes([_SOCKS5, _NO_METHOD]))
        await send(sock, bytes([_SOCKS5, _NO_LOGIN]))
        return None
    await send(sock, bytes([_SOCKS5, _PASSWORD]))
    if await _take(sock, 1) != b"\1":
        await _hang_up(sock, b"\1\1")
    user, password = await _take_counted(sock), await _take_counted(sock)
    await send(sock, b"\1\0")
    # A client with no login may offer this method all the same, and send its account's name with no password.
    return f"Basic {base64.b64encode(user + b':' + password).decode()}" if password else None


async def _take(sock: socket.socket, size: int) -> bytes:
    if not size:
        return b""
    await peek(sock, lambda data: len(data) >= size)
    return sock.recv(size)


async def _take_counted(sock: socket.socket) -> bytes:
    return await _take(sock, (await _take(sock, 1))[0])


def _socks_reply(code: int) -> bytes:
    """The address that it ends with is all zeros: the proxy's own is none of the client's business."""
    return bytes([_SOCKS5, code, 0, _IPV4]) + bytes(6)


async def _hang_up(sock: socket.socket, last_words: bytes) -> NoReturn:
    await linger(sock, last_words)
    raise EOFError("the client did not ask for a connection in a way that can be read")
