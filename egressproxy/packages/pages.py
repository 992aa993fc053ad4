"""The mirrors' index pages, kept as they were sent, so that one which needs no change leaves byte for byte."""

import asyncio
import hashlib
import json
import math
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO

from cachetools import TTLCache

from egressproxy.packages.cache import Blob, Cache, Flights, key_of
from egressproxy.packages.entry import BadIndex
from egressproxy.packages.upstream import MirrorAccess, MirrorError, TooLarge, Upstream, chunks, require_success, spool
from egressproxy.policy.sections.packages import Packages

_KEPT_HEADERS = ("content-type", "content-encoding", "etag", "last-modified", "x-pypi-last-serial", "npm-notice")
_LENGTH_DIGITS = 8
_MOST_AHEAD, _AHEAD_SECONDS = 4096, 10


@dataclass(frozen=True, slots=True)
class Page:
    """On disk: the body, then the other fields as JSON, then the length of that JSON."""

    blob: Blob
    size: int
    url: str  # after redirects, since links are relative to it
    digest: str
    headers: dict[str, str]

    @classmethod
    def of(cls, blob: Blob | None) -> "Page | None":
        if blob is None:
            return None
        try:
            end = blob.size - _LENGTH_DIGITS
            length = int(blob.read(end))
            return cls(blob, end - length, *json.loads(blob.read(end - length, length)))
        except (ValueError, TypeError, OSError):
            return None

    @property
    def compressed(self) -> bool:
        return "content-encoding" in self.headers

    def body(self, rules: Packages) -> bytes:
        stored, limit = self.blob.read(0, self.size), rules.limits.metadata_size
        inflater = zlib.decompressobj(wbits=31)
        try:
            body = inflater.decompress(stored, limit + 1) if self.compressed else stored
        except zlib.error as error:
            raise BadIndex(f"its compression is damaged ({error})") from error
        if len(body) > limit:
            raise BadIndex("it is over packages.limits.metadata_size")
        return body


class Pages:
    def __init__(self, cache: Cache, upstream: Upstream) -> None:
        self._cache, self._upstream = cache, upstream
        self._flights: Flights[Page] = Flights()
        self._ahead: TTLCache[str, tuple[float, asyncio.Future[bool]]] = TTLCache(_MOST_AHEAD, _AHEAD_SECONDS)
        """For each page that waits for its client: when the mirror was asked, and whether it answered."""

    async def close(self) -> None:
        await self._flights.cancel()

    def stored(self, key: str) -> Page | None:
        return Page.of(self._cache.open("pages", key))

    def recent(self, source: MirrorAccess, url: str, accept: str, max_age: float) -> Page | None:
        key = _key(source, url, accept)
        return self.stored(key) if 0 <= self._cache.age("pages", key) < max_age else None

    async def current(
        self, rules: Packages, source: MirrorAccess, name: str, url: str, accept: str, *, connected: float = math.inf
    ) -> Page:
        """A page about a package, as the mirror has it now, or had it when it was read ahead for a connected client.

        A client that connected later may have waited for a release to be published, so the mirror is asked again.
        """
        key = _key(source, url, accept)
        ahead = self._ahead.pop(key, None)
        if ahead and ahead[0] > connected and await asyncio.shield(ahead[1]) and (page := self.stored(key)):
            return page
        return await self._flights.join(key, lambda: self._fetch(rules, source, name, url, accept))

    async def ahead(self, rules: Packages, source: MirrorAccess, name: str, url: str, accept: str) -> Page:
        """As `current`, for a request that is yet to come."""
        page, answered = None, asyncio.get_running_loop().create_future()
        self._ahead[_key(source, url, accept)] = time.monotonic(), answered
        try:
            page = await self._fetch(rules, source, name, url, accept)
            return page
        finally:
            answered.set_result(page is not None)

    def keep(self, rules: Packages, key: str, url: str, headers: Mapping[str, str], body: bytes) -> Page:
        """Stores a page that the gate wrote, compressed if `headers` says so."""
        with self._cache.draft() as draft:
            draft.write(zlib.compress(body, 1, wbits=31) if body and "content-encoding" in headers else body)
            return self._finish(rules, draft, key, url, key, dict(headers))

    async def _fetch(self, rules: Packages, source: MirrorAccess, name: str, url: str, accept: str) -> Page:
        key = _key(source, url, accept)
        stored, asked = self.stored(key), {"accept": accept, "accept-encoding": "gzip"}
        if stored and "etag" in stored.headers:
            asked["if-none-match"] = stored.headers["etag"]
        async with self._upstream.open(source, url, asked) as response:
            if stored and response.status == 304:
                self._cache.touch("pages", key)
                return stored
            if response.status in (401, 403, 404, 410):
                self._cache.drop("pages", key)
            require_success(source, response, name)
            headers = {header: response.headers[header] for header in _KEPT_HEADERS if header in response.headers}
            if (encoding := headers.pop("content-encoding", "identity").lower()) == "gzip":
                headers["content-encoding"] = encoding
            elif encoding != "identity":
                raise MirrorError(f"{source} sent the index of {name} in an encoding that was not asked for")
            digest = hashlib.sha256()
            with self._cache.draft() as draft:
                try:
                    await spool(chunks(response, rules.limits.metadata_size), draft, [digest])
                except TooLarge:
                    raise MirrorError(f"the index of {name} is over packages.limits.metadata_size") from None
                final = str(response.url.with_query(None))
                if stored and (stored.url, stored.digest, stored.headers) == (final, digest.hexdigest(), headers):
                    self._cache.touch("pages", key)
                    return stored
                return await asyncio.to_thread(self._finish, rules, draft, key, final, digest.hexdigest(), headers)

    def _finish(
        self, rules: Packages, draft: IO[bytes], key: str, url: str, digest: str, headers: dict[str, str]
    ) -> Page:
        size, fields = draft.tell(), json.dumps([url, digest, headers]).encode()
        draft.write(fields + b"%0*d" % (_LENGTH_DIGITS, len(fields)))
        return Page(self._cache.keep(draft, "pages", key, rules.cache_size), size, url, digest, headers)


def _key(source: MirrorAccess, url: str, accept: str) -> str:
    """A page fetched with one client's credentials is no proof that another may read the package."""
    return key_of(url, accept, source.authorization)
