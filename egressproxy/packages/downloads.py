"""Brings index pages and artifacts from a mirror into the cache, each once however many ask."""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import IO

from egressproxy.packages import pypi
from egressproxy.packages.cache import Blob, Cache, key_of
from egressproxy.packages.entry import Entry
from egressproxy.packages.flights import Flights
from egressproxy.packages.inspect import FINDINGS_VERSION, Findings, Limits, Malformed, inspect_artifact
from egressproxy.packages.routing import mirror_url, page_url
from egressproxy.packages.upstream import MirrorError, Source, TooLarge, Upstream, chunks, reachable, require_success
from egressproxy.policy.sections.packages import Packages
from egressproxy.refusal import Refusal, Refused, Violation

# Clients ask for npm's short document, but only the full one has dates and scripts.
_ACCEPT = {"npm": "application/json", "pypi": pypi.ACCEPT}
_BATCH = 1024 * 1024
_MAX_PAGE_HEAD = 16 * 1024


@dataclass(frozen=True, slots=True)
class Page:
    """An index page, stored as one line of JSON and then the body."""

    url: str  # after redirects, since links are relative to it
    etag: str | None
    blob: Blob
    start: int

    @classmethod
    def of(cls, blob: Blob | None) -> "Page | None":
        line = blob.read(0, _MAX_PAGE_HEAD).partition(b"\n")[0] if blob else b""
        try:
            url, etag = json.loads(line)
        except (ValueError, TypeError):
            return None
        return cls(url, etag, blob, len(line) + 1) if blob else None

    def body(self) -> bytes:
        return self.blob.read(self.start)


@dataclass(frozen=True, slots=True)
class Scan:
    """An artifact's bytes and what is in them."""

    blob: Blob
    digests: dict[str, str]
    findings: Findings | None
    malformed: str | None


class Downloads:
    def __init__(self, cache: Cache, upstream: Upstream) -> None:
        self._cache, self._upstream = cache, upstream
        self._pages: Flights[Page] = Flights()
        self._scans: Flights[Scan] = Flights()
        # A pool of its own, so that a queue of large archives holds up nothing but other archives.
        self._scanners = ThreadPoolExecutor(4, thread_name_prefix="package-scan")

    async def close(self) -> None:
        await asyncio.gather(self._pages.cancel(), self._scans.cancel())
        self._scanners.shutdown(wait=False, cancel_futures=True)

    def stored_page(self, source: Source, name: str, max_age: float) -> Page | None:
        key = _page_key(source, name)
        return Page.of(self._cache.open("pages", key)) if 0 <= self._cache.age("pages", key) < max_age else None

    async def page(self, rules: Packages, source: Source, name: str) -> Page:
        """A package's index page as the mirror has it now."""
        key = _page_key(source, name)
        return await self._pages.join(key, lambda: self._fetch_page(rules, source, name, key))

    async def scan(self, rules: Packages, source: Source, entry: Entry) -> Scan:
        # The listed digests are in the key, so an index that starts to promise other bytes gets them fetched.
        key = key_of(
            source.mirror.url, entry.name, entry.filename, dict(entry.hashes), astuple(rules.limits), FINDINGS_VERSION
        )
        if stored := self._stored_scan(key):
            return stored
        return await self._scans.join(key, lambda: self._fetch_artifact(rules, source, entry, key))

    async def _fetch_page(self, rules: Packages, source: Source, name: str, key: str) -> Page:
        stored = Page.of(self._cache.open("pages", key))
        headers = {"accept": _ACCEPT[source.mirror.ecosystem]}
        if stored and stored.etag:
            headers["if-none-match"] = stored.etag
        async with self._upstream.open(source, page_url(source.mirror, name), headers, decompress=True) as response:
            if stored and response.status == 304:
                self._cache.touch("pages", key)
                return stored
            if response.status in (401, 403, 404, 410):
                self._cache.drop("pages", key)
            require_success(source, response, name)
            url, etag = str(response.url.with_query(None)), response.headers.get("etag")
            with self._cache.draft() as draft:
                start = draft.write(json.dumps([url, etag]).encode() + b"\n")
                try:
                    await _spool(chunks(response, rules.limits.metadata_size), draft.write)
                except TooLarge:
                    raise MirrorError(f"the index of {name} is over packages.limits.metadata_size") from None
                blob = await asyncio.to_thread(self._cache.keep, draft, "pages", key, rules.cache_size)
        return Page(url, etag, blob, start)

    async def _fetch_artifact(self, rules: Packages, source: Source, entry: Entry, key: str) -> Scan:
        async with self._cache.exclusively(key):
            if stored := self._stored_scan(key):
                return stored
            with self._cache.draft() as draft:
                digests = await self._download(rules, source, entry, draft, {"sha256", "sha512", *entry.hashes})
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self._scanners, self._examine, rules, entry, key, draft, digests)

    async def _download(
        self, rules: Packages, source: Source, entry: Entry, draft: IO[bytes], algorithms: Collection[str]
    ) -> dict[str, str]:
        hashes = {algorithm: hashlib.new(algorithm, usedforsecurity=False) for algorithm in algorithms}

        def take(chunk: bytes) -> None:
            draft.write(chunk)
            for digest in hashes.values():
                digest.update(chunk)

        url = entry.url
        if entry.ecosystem == "npm" and not reachable(source.mirror, url):
            # Some mirrors pass on the public registry's links, and serve the tarballs all the same.
            url = mirror_url(source.mirror, f"{entry.name}/-/{entry.filename}")
        async with self._upstream.open(source, url, {"accept": "*/*"}) as response:
            require_success(source, response, entry.filename)
            try:
                await _spool(chunks(response, rules.limits.artifact_size), take)
            except TooLarge:
                detail = f"{entry.filename} is larger than the limit of {rules.limits.artifact_size:,} bytes"
                rule = rules.lines.get("limits", source.mirror.where)
                raise Refused(Refusal(Violation.PACKAGE_MALFORMED, detail, rule, firm=True)) from None
        return {algorithm: digest.hexdigest() for algorithm, digest in hashes.items()}

    def _examine(self, rules: Packages, entry: Entry, key: str, draft: IO[bytes], digests: dict[str, str]) -> Scan:
        for algorithm, listed in entry.hashes.items():
            if digests[algorithm] != listed:
                # Not kept: a download that was damaged on its way deserves another try.
                problem = f"its {algorithm} is {digests[algorithm][:16]}, but the mirror's index says {listed[:16]}"
                return Scan(Blob(draft), digests, None, problem)
        draft.flush()
        findings, malformed = None, None
        try:
            findings = inspect_artifact(Path(draft.name), entry.ecosystem, entry.filename, limits_of(rules))
        except Malformed as error:
            malformed = str(error)
        blob = self._cache.keep(draft, "blobs", digests["sha256"], rules.cache_size)
        with self._cache.draft() as note:
            note.write(json.dumps([digests, blob.size, findings and findings.to_json(), malformed]).encode())
            self._cache.keep(note, "scans", key, rules.cache_size)
        return Scan(blob, digests, findings, malformed)

    def _stored_scan(self, key: str) -> Scan | None:
        if (note := self._cache.open("scans", key)) is None:
            return None
        try:
            digests, size, stored, malformed = json.loads(note.read())
            findings = Findings.from_json(stored) if malformed is None else None
            blob = self._cache.open("blobs", digests["sha256"])
        except (ValueError, TypeError, KeyError):
            return None
        # A power cut can leave a file short, since the cache is not synced to disk.
        if blob is None or blob.size != size:
            return None
        self._cache.touch("blobs", digests["sha256"])
        self._cache.touch("scans", key)
        return Scan(blob, digests, findings, malformed)


def limits_of(rules: Packages) -> Limits:
    limits = rules.limits
    return Limits(max_bytes=limits.artifact_size, max_entries=limits.entries, max_expanded_bytes=limits.expanded_size)


def _page_key(source: Source, name: str) -> str:
    """A page fetched with one client's credentials is no proof that another may read the package."""
    return key_of(source.mirror.ecosystem, source.mirror.url, name, source.authorization)


async def _spool(stream: AsyncIterator[bytes], write: Callable[[bytes], object]) -> None:
    """Writes off the event loop, in batches large enough to be worth the hand-over."""
    batch: list[bytes] = []
    size = 0
    async for chunk in stream:
        batch.append(chunk)
        size += len(chunk)
        if size >= _BATCH:
            await asyncio.to_thread(write, b"".join(batch))
            batch, size = [], 0
    write(b"".join(batch))
