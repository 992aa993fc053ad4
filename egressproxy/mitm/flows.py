"""Between mitmproxy's flows and the pipeline's exchanges."""

import re
import time
from collections.abc import Iterable

from mitmproxy import http
from mitmproxy.net.http.validate import validate_headers

from egressproxy.net.door import Route
from egressproxy.pipeline.exchange import Entrance, Exchange
from egressproxy.pipeline.message import Headers, Reply
from egressproxy.policy.model import Policy
from egressproxy.policy.names import DEFAULT_PORTS, BadName, Target, split_authority
from egressproxy.refusal import Refusal, Violation

_METHOD = re.compile(rb"[A-Za-z][A-Za-z_-]*")
_PATH = re.compile(rb"/[!-~\x80-\xff]*|\*")
_LINE_BREAK = re.compile(rb"[\0\r\n]")
_OPTIONAL_UPGRADE = re.compile(r"h2c|tls/1\.\d")
_HOP_BY_HOP = ("proxy-authorization", "proxy-connection", "expect", "http2-settings", "trailer")


def attach(flow: http.HTTPFlow, ex: Exchange) -> None:
    # Not in `metadata`, which mitmproxy copies and saves.
    vars(flow)["egressproxy"] = ex


def exchange_of(flow: http.HTTPFlow) -> Exchange:
    found: Exchange = vars(flow)["egressproxy"]
    return found


def headers_from(message: http.Message) -> Headers:
    return Headers([(name.decode("latin-1"), value.decode("latin-1")) for name, value in message.data.headers.fields])


def check_framing(message: http.Message) -> None:
    """Raise ValueError for headers that the next hop could read differently."""
    validate_headers(message)
    if _LINE_BREAK.search(b"".join(name + value for name, value in message.data.headers.fields)):
        raise ValueError("a header holds a line break or a NUL")


def read_request(request: http.Request, entrance: Entrance, policy: Policy, has_body: bool) -> Exchange:
    """Never fails: what is wrong with the request becomes the exchange's `flaw`, and is refused and recorded."""
    data, headers = request.data, headers_from(request)
    names = [("CONNECT", entrance.authority)] if entrance.authority else []
    if entrance.sni:
        names.append(("SNI", entrance.sni))
    http2 = data.http_version == b"HTTP/2.0"
    if data.authority:
        names.append((":authority" if http2 else "URL", data.authority.decode("latin-1")))
    names += [("Host", value) for value in headers.get_all("host")]
    scheme = "https" if entrance.secure or (data.scheme == b"https" and not entrance.authority) else "http"
    written, path = names[0][1] if names else "", data.path.decode("latin-1")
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
    if data.scheme not in (b"", scheme.encode()):
        flaw = flaw or Refusal(Violation.NAME_MISMATCH, f"the connection is {scheme}, but its URL is not")
    websocket = upgrade == "websocket" and data.method == b"GET" and not (has_body or http2)
    ignored = _OPTIONAL_UPGRADE.fullmatch(upgrade) if upgrade else None
    if upgrade and not (ignored or websocket):
        flaw = flaw or Refusal(Violation.PROTOCOL_NOT_ALLOWED, f"an upgrade to {upgrade[:40]!r} is not allowed")
    credential = entrance.credential if entrance.authority else headers.get("proxy-authorization") or None
    headers.remove(*_HOP_BY_HOP)
    if ignored:
        # Java's and Apache's clients offer these with every plain request, and go on when nobody takes them up.
        headers.remove("upgrade", "connection")
    if websocket:
        # Compressed messages could expand without limit before they are checked.
        headers.remove("sec-websocket-extensions")
    method, version = data.method.decode("latin-1").upper(), data.http_version.decode()
    return Exchange(
        policy, entrance, method, target, headers, names, credential, version, has_body, websocket, flaw, status
    )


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
    headers = http.Headers.__new__(http.Headers)
    headers.fields = tuple((name.encode("latin-1"), value.encode("latin-1")) for name, value in pairs)
    return headers


def upstream_request(original: http.Request, ex: Exchange, route: Route, http2: bool) -> http.Request:
    """The request as the origin gets it. The flow keeps the client's, which holds no injected secret."""
    data, target, headers = original.data, ex.target, Headers(ex.headers.pairs)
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
    scheme, fields = target.scheme.encode(), as_fields(headers)
    return http.Request(
        target.host, target.port, data.method, scheme, authority, data.path, version, fields, None, None, 0, None
    )


def apply_response_headers(response: http.Response, headers: Headers) -> None:
    response.data.headers = as_fields(headers)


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
