"""One request or tunnel on its way through the checks."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from egressproxy.calls.identity import Arrival, Identity
from egressproxy.net.door import Route
from egressproxy.pipeline.message import Headers, Reply
from egressproxy.policy.decide import Decision
from egressproxy.policy.model import Policy
from egressproxy.policy.names import Target
from egressproxy.policy.rules import WEBSOCKET, Rule
from egressproxy.refusal import Refusal, Refused, Violation
from egressproxy.text import timestamp
from egressproxy.trace.record import Record, new_id

HELD_BODY = 256 * 1024
"""A request body of known length up to this is checked whole before anything is resolved or sent."""
RESPONDER_BODY = 16 * 1024 * 1024

_NOBODY = Identity()
_UNDECIDED = Decision(refusal=Refusal(Violation.INTERNAL_ERROR, "the request was not checked"))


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
class Entrance:
    """How a client's connection came in."""

    client: str
    arrival: Arrival
    credential: str | None = None
    """The Proxy-Authorization of its CONNECT."""
    authority: str | None = None
    """The target of its CONNECT, as written."""
    secure: bool = False
    sni: str | None = None


@dataclass(eq=False, slots=True)
class Exchange:
    policy: Policy
    entrance: Entrance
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

    id: str = field(default_factory=new_id)
    time: str = field(default_factory=timestamp)
    started: float = field(default_factory=lambda: time.monotonic())
    identity: Identity = _NOBODY
    decision: Decision = _UNDECIDED
    granted_by: str | None = None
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
    """Hides injected secrets in the parts of a response that no stage sees: its reason phrase and trailers."""
    fields: dict[str, Any] = field(default_factory=dict)
    """Record fields not yet committed. Set one at any time: it lands in the verdict, or else in the outcome."""

    route: Route | None = None
    """Set only when the verdict is committed. Without it nothing is forwarded."""
    reply: Reply | None = None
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
    def rule(self) -> Rule | None:
        """The allow rule that matched."""
        return None if self.decision.refusal else self.decision.rule

    def grant(self, where: str) -> None:
        """Admit a request that no allow rule covers. A deny rule still wins."""
        self.granted_by = where

    def refuse(self, refusal: Refusal) -> None:
        """Raise Refused, unless audit mode relaxes this refusal: then the record says `would_block`."""
        if not (self.policy.audit and refusal.relaxable):
            raise Refused(refusal)
        self.would_block = self.would_block or refusal

    def abort(self, refusal: Refusal) -> None:
        """End this exchange now, wherever it is, and record it as blocked."""
        if self.aborted is None and self.refusal is None and not self.finished:
            self.aborted = refusal
            if self.on_abort:
                self.on_abort(refusal)
