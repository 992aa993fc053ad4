"""One request or tunnel on its way through the checks."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Protocol, TypedDict

from egressproxy.calls.identity import Caller, SandboxInfo
from egressproxy.exchange.message import Headers, Reply
from egressproxy.net.client_certificates import Loaded
from egressproxy.net.door import Route
from egressproxy.policy.model import Policy
from egressproxy.policy.names import Target, is_address, join_authority
from egressproxy.policy.rules import WEBSOCKET
from egressproxy.policy.suggest import Attempt
from egressproxy.refusal import Refusal, Refused, Violation
from egressproxy.text import timestamp
from egressproxy.trace.record import Record, new_id
from egressproxy.verdict import Verdict, name_mismatch

HELD_BODY = 256 * 1024
"""A request body of known length up to this is checked whole before anything is resolved or sent."""
RESPONDER_BODY = 16 * 1024 * 1024

_NOBODY = Caller()
_UNDECIDED = Verdict(Refusal(Violation.INTERNAL_ERROR, "the request was not checked"))


class RecordFields(TypedDict, total=False):
    """What the controls add to a request's record."""

    kind: str
    host: str
    url: str
    headers: list[tuple[str, str]] | None
    address: str | None
    dns: dict[str, Any]
    redirected_from: str
    rerouted_to: str | None
    package: dict[str, Any] | None
    findings: list[dict[str, Any]]
    unscanned: str
    secrets_used: list[str]
    client_certificate: dict[str, str]
    dns_tunnel: str
    notes: dict[str, Any]
    remediation: str
    error: str


class BodyFilter(Protocol):
    """Sees a body as it passes. It may hold bytes back or raise Refused, and must keep the total length."""

    def feed(self, data: bytes, /) -> bytes: ...

    def end(self) -> bytes: ...


def through(filters: list[BodyFilter], data: bytes, *, last: bool = False) -> bytes:
    for body_filter in filters:
        data = body_filter.feed(data) if data else data
        if last:
            data += body_filter.end()
    return data


@dataclass(frozen=True, slots=True)
class ClientInfo:
    """How a client's connection came in."""

    address: str
    sandbox: SandboxInfo
    credential: str | None = None
    """The Proxy-Authorization of its CONNECT."""
    authority: str | None = None
    """The target of its CONNECT, as written."""
    secure: bool = False
    sni: str | None = None
    socks: bool = False
    connected: float = field(default_factory=time.monotonic, compare=False)


@dataclass(eq=False, slots=True)
class Exchange:
    policy: Policy
    client: ClientInfo
    method: str
    target: Target
    """Canonical, with the path as sent. Its scheme is `tcp` for a tunnel."""
    headers: Headers = field(default_factory=Headers)
    """What will be sent. The record has them as the client sent them."""
    names: list[tuple[str, str]] = field(default_factory=list)
    """Every authority that the client named, as written, with where: CONNECT, SNI, Host, :authority or URL."""
    credential: str | None = None
    http_version: str = "HTTP/1.1"
    has_body: bool = False
    websocket: bool = False
    flaw: Refusal | None = None
    """What was found wrong while the request was read."""
    flaw_status: int | None = None
    browser: bool = False
    """Whether it comes from a client that keeps its proxy login back until it is asked for it."""

    id: str = field(default_factory=new_id)
    time: str = field(default_factory=timestamp)
    started: float = field(default_factory=lambda: time.monotonic())
    identity: Caller = _NOBODY
    verdict: Verdict = _UNDECIDED
    refusal: Refusal | None = None
    would_block: Refusal | None = None
    responder: Callable[[], Awaitable[Reply]] | None = None
    """Answers in place of the origin, once the verdict is committed. It may raise Refused or UpstreamFailure."""
    body: bytes = b""
    """The request body, when it was held. It is always held for a responder."""
    request_filters: list[BodyFilter] = field(default_factory=list)
    response_filters: list[BodyFilter] = field(default_factory=list)
    charge: Callable[[int], None] | None = None
    """Is told each amount that a tunnel is about to send, and may raise Refused."""
    mask: Callable[[bytes], bytes] | None = None
    """Hides injected secrets in the parts of a response that no control sees: its reason phrase and trailers."""
    injected_path: bytes | None = None
    """The path and query that the origin gets, if they may hold a secret. Nothing else may read them."""
    client_certificate: Loaded | None = None
    keep_waiting: Callable[[], bool] | None = None
    """Keeps the client's connection from counting as idle, and says whether the client is still there."""
    held_on: frozenset[str] = frozenset()
    """Each `Proposal.asking` that it has waited for."""
    fields: RecordFields = field(default_factory=RecordFields)
    """Record fields not yet committed. Set one at any time: it lands in the verdict, or else in the outcome."""

    route: Route | None = None
    """Set only when the verdict is committed. Without it nothing is forwarded."""
    reply: Reply | None = None
    own_reply: Reply | None = None
    """What a site's addon answers in place of the usual refusal."""
    record: Record | None = None
    status: int | None = None
    response_headers: Headers | None = None
    bytes_out: int = 0
    bytes_in: int = 0
    aborted: Refusal | None = None
    on_abort: Callable[[Refusal], None] | None = None
    finished: bool = False

    @property
    def tool(self) -> str:
        return self.identity.tool or ""

    @property
    def url(self) -> str:
        return self.target.url

    @property
    def is_tunnel(self) -> bool:
        return self.target.scheme == "tcp"

    @property
    def verb(self) -> str:
        """The method as rules name it."""
        return WEBSOCKET if self.websocket else self.method

    @property
    def attempt(self) -> Attempt:
        return Attempt(self.tool, self.target, self.verb, self.headers.pairs)

    @property
    def head_size(self) -> int:
        return len(self.target.path) + sum(len(name) + len(value) for name, value in self.headers)

    @property
    def written_host(self) -> str:
        """The host in the case that the client wrote it in, which base64 needs."""
        host = self.target.host
        for _, name in self.names:
            if not name.startswith(host) and (written := name[: len(host)]).lower() == host:
                return written
        return host

    def disagreement(self) -> Refusal | None:
        refusal = name_mismatch(self.target, self.names, bool(self.client.sandbox.target))
        if refusal and self.client.socks and is_address(self.target.host):
            return replace(refusal, detail=f"{refusal.detail}; use socks5h://, so that the proxy is given the name")
        return refusal

    def note_route(self, route: Route) -> None:
        """Fills in the record's `dns`, and its `address` unless that is refused."""
        if route.proxy:
            via = join_authority(route.proxy.host, route.proxy.port)
            self.fields["dns"] = {"cnames": [], "answers": [], "pinned": False, "upstream_proxy": via}
        elif answer := route.answer:
            self.fields["address"] = None if route.policy.enforces(route.refusal) else answer.addresses[0]
            if not is_address(route.host):
                self.fields["dns"] = {"cnames": answer.cnames, "answers": answer.addresses, "pinned": True}

    def refuse(self, refusal: Refusal) -> None:
        """Raise Refused, unless audit mode relaxes this refusal: then the record says `would_block`."""
        if self.policy.enforces(refusal):
            raise Refused(refusal)
        self.would_block = self.would_block or refusal

    def raise_if_aborted(self) -> None:
        if self.aborted:
            raise Refused(self.aborted)

    def abort(self, refusal: Refusal) -> None:
        """End this exchange now, wherever it is, and record it as blocked."""
        if self.aborted is None and self.refusal is None and not self.finished:
            self.aborted = refusal
            if self.on_abort:
                self.on_abort(refusal)


def attach(flow: object, ex: Exchange) -> None:
    # Not in the flow's `metadata`, which mitmproxy copies and saves.
    setattr(flow, "egressproxy", ex)  # noqa: B010


exchange_of: Callable[[object], Exchange] = attrgetter("egressproxy")
