"""Brings artifacts from a mirror into the cache, each once however many ask.

The digest that each file had when the gate first saw it is kept apart from the cache, and is never evicted.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Collection
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import IO

from egressproxy.errors import EgressError
from egressproxy.fair import PARTY, Slots
from egressproxy.fair.workers import WorkerFailed, Workers
from egressproxy.files import write_atomic
from egressproxy.packages.cache import Blob, Cache, Flights, key_of
from egressproxy.packages.entry import IndexEntry
from egressproxy.packages.inspect import FINDINGS_VERSION, ArchiveLimits, Findings, worker
from egressproxy.packages.routing import mirror_url
from egressproxy.packages.upstream import (
    MirrorAccess,
    TooLarge,
    Upstream,
    chunks,
    reachable,
    require_success,
    spool,
)
from egressproxy.policy.sections.packages import Packages
from egressproxy.refusal import Refusal, Refused, Violation

_SEEN_VERSION = 1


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
        self._scans: Flights[Scan] = Flights()
        # Each thread makes the loop wait for the interpreter, so a call has one at a time.
        self._threads = Slots(2)
        # In a thread, a large archive would keep the interpreter from the proxy's traffic.
        self._workers = Workers(worker.__name__, most=6, kept=1)

    async def close(self) -> None:
        await self._scans.cancel()
        await self._workers.close()

    async def scan(self, rules: Packages, source: MirrorAccess, entry: IndexEntry) -> Scan:
        # The listed digests are in the key, so an index that starts to promise other bytes gets them fetched.
        file = entry.filename if entry.name else entry.url
        key = key_of(source.mirror.url, entry.name, file, dict(entry.hashes), astuple(rules.limits), FINDINGS_VERSION)
        if stored := self._stored_scan(key):
            return stored
        return await self._scans.join(key, lambda: self._fetch_artifact(rules, source, entry, key))

    async def _fetch_artifact(self, rules: Packages, source: MirrorAccess, entry: IndexEntry, key: str) -> Scan:
        async with self._cache.exclusively(key):
            if stored := self._stored_scan(key):
                return stored
            with self._cache.draft() as draft:
                digests = await self._download(rules, source, entry, draft, {"sha256", "sha512", *entry.hashes})
                return await self._examine(rules, entry, key, draft, digests)

    async def _download(
        self, rules: Packages, source: MirrorAccess, entry: IndexEntry, draft: IO[bytes], algorithms: Collection[str]
    ) -> dict[str, str]:
        hashes = {algorithm: hashlib.new(algorithm, usedforsecurity=False) for algorithm in algorithms}
        url = entry.url
        if entry.ecosystem == "npm" and not reachable(source.mirror, url):
            # Some mirrors pass on the public registry's links, and serve the tarballs all the same.
            url = mirror_url(source.mirror, f"{entry.name}/-/{entry.filename}")
        async with self._upstream.open(source, url, {"accept": "*/*"}) as response:
            require_success(source, response, entry.filename)
            try:
                await spool(chunks(response, rules.limits.artifact_size), draft, hashes.values())
            except TooLarge:
                detail = f"{entry.filename} is larger than the limit of {rules.limits.artifact_size:,} bytes"
                rule = rules.lines.get("limits", source.mirror.where)
                raise Refused(Refusal(Violation.PACKAGE_MALFORMED, detail, rule, firm=True)) from None
        return {algorithm: digest.hexdigest() for algorithm, digest in hashes.items()}

    async def _examine(
        self, rules: Packages, entry: IndexEntry, key: str, draft: IO[bytes], digests: dict[str, str]
    ) -> Scan:
        for algorithm, listed in entry.hashes.items():
            if digests[algorithm] != listed:
                # Not kept: a download that was damaged on its way deserves another try.
                problem = f"its {algorithm} is {digests[algorithm][:16]}, but the mirror's index says {listed[:16]}"
                return Scan(Blob(draft), digests, None, problem)
        draft.flush()
        archive = Path(draft.name), entry.ecosystem, entry.filename, limits_of(rules)

        def keep(findings: Findings | None, malformed: str | None) -> Scan:
            blob = self._cache.keep(draft, "blobs", digests["sha256"], rules.cache_size)
            note = [digests, blob.size, findings and findings.to_json(), malformed]
            self._cache.keep_note(key, note, rules.cache_size)
            return Scan(blob, digests, findings, malformed)

        def if_brief() -> Scan | None:
            findings = worker.briefly(*archive)
            return None if findings is None else keep(findings, None)

        if scan := await self._threads.in_thread(PARTY.get(), if_brief):
            return scan
        try:
            found = await self._workers.call(f"{worker.__name__}:fully", *archive, deadline=None)
        except WorkerFailed as failure:
            raise EgressError(f"{entry.filename} could not be inspected: {failure}. Try again.") from None
        return await self._threads.in_thread(PARTY.get(), keep, *found)

    def _stored_scan(self, key: str) -> Scan | None:
        try:
            digests, size, stored, malformed = self._cache.note(key)
            findings = Findings.from_json(stored) if malformed is None else None
            blob = self._cache.open("blobs", digests["sha256"])
        except (ValueError, TypeError, KeyError, AttributeError):
            return None
        # A power cut can leave a file short, since the cache is not synced to disk.
        if blob is None or blob.size != size:
            return None
        self._cache.touch("blobs", digests["sha256"])
        self._cache.touch("scans", key)
        return Scan(blob, digests, findings, malformed)


def limits_of(rules: Packages) -> ArchiveLimits:
    limits = rules.limits
    return ArchiveLimits(
        max_bytes=limits.artifact_size, max_entries=limits.entries, max_expanded_bytes=limits.expanded_size
    )


def first_seen(folder: Path, rules: Packages, entry: IndexEntry, sha256: str) -> str:
    """The digest on record for this file on its mirror, which is `sha256` if there was none."""
    listed = [mirror.url for mirror in rules.mirrors_of(entry.ecosystem)]
    owner, first = _first(folder, key_of(entry.ecosystem, entry.name, entry.filename), entry, sha256)
    if owner is None:
        return first
    # A digest that names no listed mirror is the first mirror's, so that moving a mirror does not clear its past.
    if entry.mirror.url in ([owner] if owner in listed else listed[:1]):
        return first
    return _first(folder, key_of(entry.ecosystem, entry.name, entry.filename, entry.mirror.url), entry, sha256)[1]


def _first(folder: Path, key: str, file: IndexEntry, sha256: str) -> tuple[str | None, str]:
    """The mirror and the digest that are stored under a key, which become this file's if nothing is."""
    path = folder / key[:2] / f"{key}.json"
    try:
        # A power cut can leave a new file empty. That lost the digest already, and must not block the package.
        if not (content := path.read_bytes()):
            path.unlink()
    except FileNotFoundError:
        content = b""
    entry = {"version": _SEEN_VERSION, "package": f"{file.ecosystem}:{file.name}", "filename": file.filename}
    own = json.dumps(entry | {"sha256": sha256, "mirror": file.mirror.url})
    if not content and _create(path, own.encode()):
        return file.mirror.url, sha256
    try:
        entry = json.loads(content or path.read_bytes())
        if entry["version"] != _SEEN_VERSION:
            raise EgressError(f"{path} was written by a newer egressproxy. Upgrade this one.")
        # A digest that names no mirror binds all of them, until one turns out to have those bytes.
        if "mirror" not in entry and entry["sha256"] == sha256:
            write_atomic(path, own)
        return entry.get("mirror"), str(entry["sha256"])
    except (ValueError, KeyError, TypeError) as error:
        raise EgressError(
            f"{path}, the first digest of {file.filename}, is damaged. Delete it to start anew."
        ) from error


def _create(path: Path, content: bytes) -> bool:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
        draft.write(content)
        draft.flush()
        # Unlike a rename, a link fails when another process was first.
        try:
            os.link(draft.name, path)
        except FileExistsError:
            return False
    return True
