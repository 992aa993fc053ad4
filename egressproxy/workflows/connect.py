"""A CONNECT tunnel on standard input and output, for programs that know nothing of proxies."""

import base64
import contextlib
import json
import os
import re
import socket
import threading
from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

from egressproxy.errors import EgressError
from egressproxy.policy.names import BadName, canonical_host, join_authority

_CHUNK = 1 << 16
_SECONDS = 60
_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3}) ?([^\r\n]*)")
_OUR_ANSWER = re.compile(rb"\r\nproxy-status: *egressproxy", re.IGNORECASE)


def connect(host: str, port: int, env: Mapping[str, str]) -> None:
    try:
        authority = join_authority(canonical_host(host), port)
    except BadName as error:
        raise EgressError(f"Cannot connect: {error}.") from None
    with _open(authority, env) as proxy:
        head, blank, first = _read_head(proxy, authority).partition(b"\r\n\r\n")
        if not ((status := _STATUS.match(head)) and status[1].startswith(b"2")):
            raise _refusal(proxy, authority, head + blank + first)
        proxy.settimeout(None)
        threading.Thread(target=_send_input, args=(proxy,), daemon=True).start()
        with contextlib.suppress(ConnectionError):
            data = first or proxy.recv(_CHUNK)
            # The proxy may accept a CONNECT and refuse once it has seen which protocol follows.
            if _STATUS.match(data) and _OUR_ANSWER.search(data.partition(b"\r\n\r\n")[0]):
                raise _refusal(proxy, authority, data)
            while data:
                data = data[os.write(1, data) :] or proxy.recv(_CHUNK)


def _open(authority: str, env: Mapping[str, str]) -> socket.socket:
    url = env.get("https_proxy") or env.get("HTTPS_PROXY")
    if not url:
        raise EgressError("HTTPS_PROXY is not set. Run this inside `egressproxy run` or `egressproxy agent`.")
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        address = parts.hostname, parts.port or 80
        if parts.scheme != "http" or not parts.hostname:
            raise ValueError
    except ValueError:  # the text may hold a credential, so it stays out of the message
        raise EgressError("HTTPS_PROXY is not of the form http://HOST:PORT.") from None
    request = f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n"
    if parts.username:
        credential = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        request += f"Proxy-Authorization: Basic {base64.b64encode(credential.encode()).decode()}\r\n"
    try:
        proxy = socket.create_connection(address, _SECONDS)
    except OSError as error:
        raise EgressError(
            f"Cannot reach the proxy at {address[0]}:{address[1]}: {error.strerror or error}. Is it running?"
        ) from error
    proxy.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    proxy.sendall(f"{request}\r\n".encode())
    return proxy


def _read_head(proxy: socket.socket, authority: str) -> bytes:
    data = b""
    while b"\r\n\r\n" not in data:
        if len(data) > _CHUNK or not (more := proxy.recv(_CHUNK)):
            raise EgressError(f"The proxy gave no HTTP answer to CONNECT {authority}. Check HTTPS_PROXY.")
        data += more
    return data


def _refusal(proxy: socket.socket, authority: str, answer: bytes) -> EgressError:
    head, _, body = answer.partition(b"\r\n\r\n")
    status = _STATUS.match(head)
    reason = b" ".join(status.groups()).decode(errors="replace") if status else "its answer is not HTTP"
    length = re.search(rb"\r\ncontent-length: *(\d{1,5})\b", head, re.IGNORECASE)
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        while length and len(body) < int(length[1]) and (more := proxy.recv(_CHUNK)):
            body += more
        problem = json.loads(body)
        reason = f"{problem['error']}\n{problem.get('remediation') or ''}".strip()
    return EgressError(f"No tunnel to {authority}: {reason}")


def _send_input(proxy: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, _CHUNK):
            proxy.sendall(data)
        proxy.shutdown(socket.SHUT_WR)
