"""Between mitmproxy's flows and the pipeline's exchanges."""

import re
import time
from collections.abc import Iterable

from mitmproxy import http
from mitmproxy.connection import Client, Server
from mitmproxy.net.http.validate import validate_headers

from egressproxy.calls.browsers import is_browser
from egressproxy.exchange.exchange import ClientInfo, Exchange, attach
from egressproxy.exchange.message import Headers, Reply
from egressproxy.mitm import plain
from egressproxy.mitm.shortcuts import unchecked_headers
from egressproxy.net.door import Route
from egressproxy.net.failure import UpstreamFailure
from egressproxy.policy.decide import unreadable
from egressproxy.policy.model import Policy
from egressproxy.policy.names import DEFAULT_PORTS, BadName, Target, split_authority
from egressproxy.policy.rules import OVERRIDE_HEADERS
from egressproxy.refusal import Refusal, Refused, Violation

_METHOD = re.compile(rb"[A-Za-z][A-Za-z_-]*")
_PATH = re.compile(rb"/[!-~\x80-\xff]*|\*")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
_LINE_BREAK = re.compile(rb"[\0\r\n]")
_OPTIONAL_UPGRADE = re.compile(r"h2c|tls/1\.\d")
_MAX_OVERRIDES = 4
_HOP_BY_HOP = ("proxy-authorization", "proxy-connection", "expect", "http2-settings", "trailer")


def for_tunnel(ex: Exchange) -> http.HTTPFlow:
    """A CONNECT that is relayed undecrypted meets the same addons as any other request."""
    flow = http.HTTPFlow(Client(peername=("", 0), sockname=("", 0)), Server(address=None))
    host, port = ex.target.host, ex.target.port
    flow.request = http.Request(host, port, b"CONNECT", b"", b"", b"", b"HTTP/1.1", (), None, None, 0, None)
    attach(flow, ex)
    return flow


def headers_from(message: http.Message) -> Headers:
    return Headers([(name.decode("latin-1"), value.decode("latin-1")) for name, value in message.data.headers.fields])


def check_framing(message: http.Message) -> None:
    """Raise ValueError for headers that the next hop could read differently."""
    if plain.is_unchanged(message.data.headers):
        return
    validate_headers(message)
    if _LINE_BREAK.search(b"".join(map(b"".join, message.data.headers.fields))):
        raise ValueError("a header holds a line break or a NUL")


def read_request(request: http.Request, client: ClientInfo, policy: Policy, has_body: bool) -> Exchange:
    """Never fails: what is wrong with the request becomes the exchange's `flaw`, and is refused and recorded."""
    data, headers = request.data, headers_from(request)
    names = [("CONNECT", client.authority)] if client.authority else []
    if client.sni:
        names.append(("SNI", client.sni))
    http2 = data.http_version == b"HTTP/2.0"
    if data.authority:
        names.append((":authority" if http2 else "URL", data.authority.decode("latin-1")))
    names += [("Host", value) for value in headers.get_all("host")]
    scheme = "https" if client.secure or (data.scheme == b"https" and not client.authority) else "http"
    written, path = names[0][1] if names else "", _as_text(data.path)
    flaw, status = None, None
    try:
        host, port = split_authority(written)
    except BadName as error:
        host, port, flaw = written[:255], None, Refusal(Violation.NOT_ALLOWED, str(error), firm=True)
    target = Target(scheme, host, port or DEFAULT_PORTS[scheme], path)
    upgrade = headers.get("upgrade").strip().lower()
    try:
        _check_request(request, names)
    except ValueError as error:
        flaw, status = Refusal(Violation.PROTOCOL_NOT_ALLOWED, f"malformed request: {error}", firm=True), 400
    # These heads would take so long to judge that every other request waited for them.
    if refusal := unreadable(target):
        flaw, status = refusal, 414
    elif sum([len(headers.get_all(name)) for name in headers.among(OVERRIDE_HEADERS)]) > _MAX_OVERRIDES:
        detail = f"malformed request: it has more than {_MAX_OVERRIDES} headers that override its method"
        flaw, status = Refusal(Violation.PROTOCOL_NOT_ALLOWED, detail, firm=True), 400
    if data.scheme not in (b"", scheme.encode()):
        flaw = flaw or Refusal(Violation.NAME_MISMATCH, f"the connection is {scheme}, but its URL is not")
    websocket = upgrade == "websocket" and data.method == b"GET" and not (has_body or http2)
    ignored = _OPTIONAL_UPGRADE.fullmatch(upgrade) if upgrade else None
    if upgrade and not (ignored or websocket):
        flaw = flaw or Refusal(Violation.PROTOCOL_NOT_ALLOWED, f"an upgrade to {upgrade[:40]!r} is not allowed")
    credential = client.credential if client.authority else headers.get("proxy-authorization") or None
    browser = not client.authority and is_browser(headers.get("user-agent"), headers.get("proxy-connection"))
    headers.remove(*_HOP_BY_HOP)
    if ignored:
        # Java's and Apache's clients offer these with every plain request, and go on when nobody takes them up.
        headers.remove("upgrade", "connection")
    if websocket:
        # Compressed messages could expand without limit before they are checked.
        headers.remove("sec-websocket-extensions")
    method, version = data.method.decode("latin-1").upper(), data.http_version.decode()
    ex = Exchange(policy, client, method, target, headers, names, credential, version, has_body, websocket)
    ex.flaw, ex.flaw_status, ex.fields["headers"] = flaw, status, headers.pairs or None
    ex.browser = browser
    return ex


def _as_text(path: bytes) -> str:
    """For rules and records: UTF-8, as servers read it, with any other byte as %XX. The origin gets the bytes."""
    if path.isascii():
        return path.decode()
    return _NOT_UTF8.sub(lambda byte: f"%{ord(byte[0]) & 0xFF:02X}", path.decode(errors="surrogateescape"))


def _check_request(request: http.Request, names: list[tuple[str, str]]) -> None:
    data = request.data
    if data.method.upper() == b"CONNECT":
        raise ValueError("CONNECT must be the first request on its connection")
    if not names:
        raise ValueError("it names no host; this is a proxy, so set HTTP_PROXY to it")
    if not _METHOD.fullmatch(data.method) or not _PATH.fullmatch(data.path):
        raise ValueError("its method or path has characters that HTTP does not allow")
    if data.scheme not in (b"", b"http", b"https"):
        raise ValueError("its URL is neither http nor https")
    check_framing(request)


def as_fields(pairs: Iterable[tuple[str, str]]) -> http.Headers:
    return unchecked_headers([(name.encode("latin-1"), value.encode("latin-1")) for name, value in pairs])


def upstream_request(original: http.Request, ex: Exchange, route: Route, http2: bool) -> http.Request:
    """The request as the origin gets it. The flow keeps the client's, which holds no injected secret."""
    data, target, headers = original.data, ex.target, ex.headers.copy()
    authority, version = data.authority if http2 else b"", data.http_version
    if not http2:
        if "host" not in headers:
            headers = Headers([("Host", data.authority.decode("latin-1") or target.authority), *headers])
        if version == b"HTTP/2.0":
            version = b"HTTP/1.1"
            if len(cookies := headers.get_all("cookie")) > 1:
                headers.set("cookie", "; ".join(cookies))
            if ex.has_body and "content-length" not in headers:
                headers.set("transfer-encoding", "chunked")
        if ex.has_body and ex.method in ("GET", "HEAD"):
            # A server that ignores this body would read it as a second request, which nobody checked.
            headers.set("Connection", "close")
        if route.proxy and target.scheme == "http" and route.policy.upstream_proxy:
            authority = target.authority.encode()
            if authorization := route.policy.upstream_proxy.authorization():
                headers.set("Proxy-Authorization", authorization)
    scheme, path, fields = target.scheme.encode(), ex.injected_path or data.path, as_fields(headers)
    return http.Request(
        target.host, target.port, data.method, scheme, authority, path, version, fields, None, None, 0, None
    )


def read_response(response: http.Response, ex: Exchange) -> None:
    """Raises for a response that must not reach the client, whatever the controls would say."""
    status = response.data.status_code
    if status == 407 and ex.route and ex.route.proxy and ex.target.scheme == "http" and not response.is_http2:
        # Passed on, it would ask the client for a login that only the operator can give.
        raise UpstreamFailure(f"the upstream proxy answered 407 for {ex.target.authority}; check its login")
    try:
        check_framing(response)
    except ValueError as error:
        raise UpstreamFailure(f"{ex.target.authority} sent a malformed response: {error}") from None
    if "alt-svc" in (headers := headers_from(response)):
        # It would invite the client to go around the proxy over QUIC.
        headers.remove("alt-svc")
        response.data.headers = as_fields(headers)
    ex.status, ex.response_headers = status, headers
    if status == 101 and not (ex.websocket and headers.get("upgrade").lower() == "websocket"):
        raise Refused(Refusal(Violation.PROTOCOL_NOT_ALLOWED, "the origin switched to a protocol that is not checked"))


def response_from(reply: Reply, ex: Exchange, *, close: bool) -> http.Response:
    headers = Headers(reply.headers)
    headers.remove("transfer-encoding", "connection")
    if "content-length" not in headers and reply.status not in (204, 304):
        if isinstance(reply.body, bytes):
            headers.set("Content-Length", str(len(reply.body)))
        elif ex.http_version == "HTTP/1.1":
            headers.set("Transfer-Encoding", "chunked")
    if close:
        headers.set("Connection", "close")
    reason = reply.phrase.encode("latin-1")
    return http.Response(b"HTTP/1.1", reply.status, reason, as_fields(headers), None, None, time.time(), None)
