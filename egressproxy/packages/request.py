"""One client request as the gate sees it, and the answer that it gets."""

from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any

from egressproxy.net import door
from egressproxy.packages.routing import MirrorRoute
from egressproxy.packages.upstream import MirrorAccess
from egressproxy.policy.names import Target
from egressproxy.policy.sections.packages import Packages
from egressproxy.refusal import Refusal

type Reading = Callable[[Callable[[], bool]], Coroutine[None, None, None]]
"""Reads one page ahead, if what it is given says that it still may."""


@dataclass(frozen=True, slots=True)
class PackageRequest:
    rules: Packages
    enforcing: bool
    route: MirrorRoute
    method: str
    target: Target
    headers: Mapping[str, str]
    """Names are in lower case."""
    body: bytes | None
    record: dict[str, Any]
    """The `package` field of the request's record, filled in as more is known."""
    skips_scripts: bool
    refuse: Callable[[Refusal], None]
    """Raises, except where audit mode lets the request go on."""
    on_route: Callable[[door.Route], None]
    denied: Callable[[MirrorRoute], Refusal | None]
    """Holds the deny rules against a download, once it is known which mirror has it and what it is."""
    connected: float
    """When the client connected, by the monotonic clock."""
    route_to: Callable[[Target], MirrorRoute | None] | None
    """Where the verdict would send this client's request for another URL. Without it nothing is read ahead."""
    is_ahead: bool = False
    """The client has yet to make this request, and gets no answer to it."""

    @property
    def source(self) -> MirrorAccess:
        root, target = self.route.mirror.root, self.target
        addressed = (target.host, target.port) == (root.host, root.port) and not self.route.mirror.credentials
        return MirrorAccess(self.route.mirror, self.headers.get("authorization") if addressed else None, self.on_route)


@dataclass(frozen=True, slots=True)
class PackageResponse:
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes | AsyncIterator[bytes] = b""
    read_ahead: list[Reading] = field(default_factory=list)
