"""Requests to a mirror. Redirects are followed here, so that a client is never sent around the gate.

A request leaves only for the mirror's own origin or one of its `files` hosts, and a credential only for the first.
The policy's `deny` holds at every hop.
"""

import asyncio
import base64
import contextlib
import os
import string
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import IO, Any
from urllib.parse import quote, urljoin

import aiohttp
from cachetools import TTLCache

from egressproxy.files import decode_text
from egressproxy.net.door import Route
from egressproxy.net.failure import UpstreamFailure
from egressproxy.net.fetcher import Fetcher
from egressproxy.policy.decide import denial
from egressproxy.policy.names import HostPattern, Target
from egressproxy.policy.paths import readings
from egressproxy.policy.sections.mirrors import Mirror, Place
from egressproxy.refusal import Refusal, Refused, Violation
from egressproxy.store.room import spare_the_trace

_MAX_REDIRECTS = 8
_REDIRECTS = (301, 302, 303, 307, 308)
_BUSY_SECONDS = 3600
_CHUNK = 256 * 1024
_BATCH = 1024 * 1024


class MirrorError(UpstreamFailure):
    """The mirror could not or would not answer. This is no verdict on the package."""

    def __init__(self, message: str, status: int = 502, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message, status)
        self.headers = dict(headers or {})


class TooLarge(Exception):
    pass


@dataclass(frozen=True, slots=True)
class MirrorAccess:
    """A mirror as one client may use it."""

    mirror: Mirror
    authorization: str | None = field(default=None, repr=False)
    """The client's own header, and only if the client addressed it to this mirror."""
    on_route: Callable[[Route], None] | None = field(default=None, repr=False, compare=False)
    """Told how each host that is asked on this client's behalf is reached."""

    def __str__(self) -> str:
        return f"the {self.mirror.ecosystem} mirror"


class Upstream:
    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._busy: TTLCache[str, bool] = TTLCache(64, _BUSY_SECONDS)

    def was_busy(self, mirror: Mirror) -> bool:
        """Whether it has lately answered 429 or 503."""
        return mirror.url in self._busy

    @contextlib.asynccontextmanager
    async def open(
        self,
        source: MirrorAccess,
        url: str,
        headers: Mapping[str, str],
        *,
        method: str = "GET",
        data: bytes | None = None,
        decompress: bool = False,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """The response at the end of any redirects."""
        mirror, previous = source.mirror, source.mirror.root
        for _ in range(_MAX_REDIRECTS):
            if (target := reachable(mirror, url)) is None or (previous.scheme, target.scheme) == ("https", "http"):
                raise Refused(_elsewhere(source, url))
            policy = self._fetcher.policy
            if (denied := denial(policy, None, target, method)) and policy.enforces(denied):
                raise Refused(denied)
            sent = {"accept-encoding": "gzip" if decompress else "identity", **headers}
            if _origin(target) == _origin(mirror.root) and (secret := _secret(mirror) or source.authorization):
                sent["authorization"] = secret
            # Signed links break when they are normalised, so only what HTTP cannot carry is escaped.
            exact = quote(target.url, safe=string.punctuation, errors="replace")
            named = any(place.host == HostPattern(target.host) for place in (mirror.home, *mirror.files))
            async with self._fetcher.request(
                method,
                exact,
                granted=named,
                headers=sent,
                on_route=source.on_route,
                data=data,
                auto_decompress=decompress,
            ) as response:
                if response.status in (429, 503):
                    self._busy[mirror.url] = True
                if response.status not in _REDIRECTS or "location" not in response.headers or data is not None:
                    yield response
                    return
                url, previous = _joined(target.url, response.headers["location"]), target
        raise MirrorError(f"{source} redirected more than {_MAX_REDIRECTS} times")

    async def small(self, source: MirrorAccess, url: str, limit: int, what: str) -> bytes:
        async with self.open(source, url, {}, decompress=True) as response:
            require_success(source, response, what)
            return await read(response, limit, what)


def reachable(mirror: Mirror, url: str) -> Target | None:
    """Where the gate may fetch a link of this mirror, if anywhere."""
    try:
        scheme, _, rest = url.partition("://")
        authority, slash, path = rest.partition("/")
        target = Target.from_url(f"{scheme}://{authority.rpartition('@')[2]}{slash}{path}")
    except ValueError:
        return None
    if mirror.home.holds(target.host, target.port):
        # A mirror behind a load balancer often links to itself with the wrong scheme.
        return replace(mirror.root, path=target.path)
    return target if any(_inside(place, target) for place in mirror.files) else None


def require_success(source: MirrorAccess, response: aiohttp.ClientResponse, what: str) -> None:
    status = response.status
    if status == 200:
        return
    if status in (404, 410):
        raise MirrorError(f"{source} does not have {what}", 404)
    if status == 401 and source.mirror.credentials:
        raise MirrorError(f"{source} rejected the proxy's credentials, which are named at {source.mirror.where}")
    passed = {name: response.headers[name] for name in ("www-authenticate", "retry-after") if name in response.headers}
    raise MirrorError(f"{source} answered {status} for {what}", status if status in (401, 403, 429) else 502, passed)


async def chunks(response: aiohttp.ClientResponse, limit: int) -> AsyncIterator[bytes]:
    if (response.content_length or 0) > limit:
        raise TooLarge
    size = 0
    async for chunk in response.content.iter_chunked(_CHUNK):
        size += len(chunk)
        if size > limit:
            raise TooLarge
        yield chunk


async def spool(stream: AsyncIterator[bytes], file: IO[bytes], digests: Collection[Any]) -> None:
    """Writes and hashes off the event loop, in batches large enough to be worth the hand-over."""

    def take(batch: list[bytes]) -> None:
        data = b"".join(batch)
        spare_the_trace(file.fileno())
        file.write(data)
        for digest in digests:
            digest.update(data)

    batch: list[bytes] = []
    size = 0
    async for chunk in stream:
        batch.append(chunk)
        size += len(chunk)
        if size >= _BATCH:
            await asyncio.to_thread(take, batch)
            batch, size = [], 0
    take(batch)


async def read(response: aiohttp.ClientResponse, limit: int, what: str) -> bytes:
    try:
        return b"".join([chunk async for chunk in chunks(response, limit)])
    except TooLarge:
        raise MirrorError(f"{what} is larger than the limit of {limit:,} bytes") from None


def _inside(place: Place, target: Target) -> bool:
    """However the server reads the path: on a shared blob store, the next folder is somebody else's."""
    if not place.holds(target.host, target.port) or not target.path.startswith(place.prefix):
        return False
    folder = readings(place.prefix)[-1]
    return all(path[: len(folder)] == folder for path in readings(target.path))


def _joined(base: str, location: str) -> str:
    try:
        return urljoin(base, location)
    except ValueError:
        return location


def _origin(target: Target) -> tuple[str, str, int]:
    return target.scheme, target.host, target.port


def _elsewhere(source: MirrorAccess, url: str) -> Refusal:
    scheme, _, rest = url.partition("://")
    host = rest.partition("/")[0].rpartition("@")[2][:100]
    why = "and that leaves TLS" if reachable(source.mirror, url) else "which is not among its `files` hosts"
    # Audit mode cannot relax this: there is nothing to serve without asking that host.
    detail = f"{source} points to {scheme[:10]}://{host}, {why}"
    return Refusal(Violation.OFF_MIRROR, detail, source.mirror.where, firm=True)


def _secret(mirror: Mirror) -> str | None:
    if (credentials := mirror.credentials) is None:
        return None
    try:
        secret = decode_text(credentials.file.read_bytes()) if credentials.file else os.environ[credentials.env or ""]
    except (OSError, KeyError, UnicodeDecodeError):
        secret = ""
    secret = secret.strip()
    if not secret or not secret.isprintable():
        raise MirrorError(f"the proxy has no usable secret for the {mirror.ecosystem} mirror at {mirror.where}")
    if credentials.username is None:
        return f"Bearer {secret}"
    return "Basic " + base64.b64encode(f"{credentials.username}:{secret}".encode()).decode()
