"""The server name in a TLS ClientHello, read without taking it from the socket."""

import socket

from mitmproxy.proxy.layers.tls import get_client_hello, parse_client_hello

from egressproxy.net.sockets import HeadTooLarge, peek

HANDSHAKE = b"\x16"
ACCESS_DENIED = b"\x15\x03\x03\x00\x02\x02\x31"


async def server_name(sock: socket.socket) -> str | None:
    """Raises ValueError for a hello that is malformed, or that servers could read in more than one way."""
    try:
        hello = parse_client_hello(await peek(sock, get_client_hello))
    except HeadTooLarge:
        hello = None
    if hello is None:
        raise ValueError("the ClientHello is too large")
    # `hello.sni` is None for a name that it dislikes, which a server may still act on.
    extensions = [body for kind, body in hello.extensions if kind == 0]
    if not extensions:
        return None
    body = extensions[0]
    if len(extensions) > 1 or len(body) < 6 or body[2] != 0 or int.from_bytes(body[3:5]) != len(body) - 5:
        raise ValueError("the ClientHello has more than one server name")
    return body[5:].decode("ascii")
