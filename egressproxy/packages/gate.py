"""Gathers the evidence on an artifact and has it judged, for the proxy and for the `packages` commands.

The gate finds a file on its mirror's index page and fetches it from the link there, so it never depends on a client
having asked for metadata.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from egressproxy.fair import PARTY, Slots
from egressproxy.net.fetcher import Fetcher
from egressproxy.packages import pypi
from egressproxy.packages.attestations import Attestations
from egressproxy.packages.cache import Blob, Cache, key_of
from egressproxy.packages.clients import skipping
from egressproxy.packages.downloads import Downloads, first_seen
from egressproxy.packages.entry import BadIndex, IndexEntry, show_date
from egressproxy.packages.filenames import canonical_project, releases_named
from egressproxy.packages.grammar import Ask
from egressproxy.packages.inspect import Findings, Malformed, inspect_npm_metadata, inspect_wheel_metadata
from egressproxy.packages.npm import Packument
from egressproxy.packages.pages import Page, Pages
from egressproxy.packages.pypi import ProjectPage
from egressproxy.packages.read_ahead import ReadAhead
from egressproxy.packages.routing import page_url
from egressproxy.packages.trust import Subject
from egressproxy.packages.upstream import MirrorAccess, MirrorError, Upstream
from egressproxy.packages.verdict import Evidence, PackageVerdict, judge
from egressproxy.policy.sections.mirrors import Mirror
from egressproxy.policy.sections.packages import Packages
from egressproxy.state import State

# A download relies on an index page this recent, so a release that the mirror withdraws stops being served soon.
PAGE_MAX_AGE = 300
# The form of a page that has dates and scripts.
FULL = {"npm": "application/json", "pypi": pypi.ACCEPT}
_READ_AT_ONCE = 8 * 1024
RECORDED_SCRIPTS = 20


@dataclass(frozen=True, slots=True)
class Examined:
    evidence: Evidence
    verdict: PackageVerdict
    blob: Blob
    mirror: Mirror

    @property
    def subject(self) -> Subject:
        return self.evidence.subject

    @property
    def findings(self) -> Findings | None:
        return self.evidence.findings

    def record(self) -> dict[str, Any]:
        """The `package` field of the request's record."""
        subject, findings, date = self.subject, self.findings, self.evidence.date
        record = described(self.mirror, subject.name, subject.version, subject.filename) | {
            "digest": f"sha256:{subject.sha256}",
            "scripts": [str(script) for script in findings.scripts[:RECORDED_SCRIPTS]] if findings else [],
            "signer": self.verdict.signer,
            "inspected": True,
            **({"published": show_date(date)} if date else {"published": None, "undated": True}),
        }
        record |= {"skipped": record["scripts"]} if self.verdict.skipped else {}
        return record | ({"agent_files": list(findings.agent_files)} if findings and findings.agent_files else {})


def described(mirror: Mirror, name: str, version: str | None = None, filename: str | None = None) -> dict[str, Any]:
    """The `package` field for a request whose bytes are not inspected, or not yet."""
    known = {"ecosystem": mirror.ecosystem, "name": name, "version": version, "filename": filename}
    return known | {"mirror": mirror.url, "digest": None, "scripts": [], "signer": None, "inspected": False}


class Gate:
    def __init__(self, state: State, fetcher: Fetcher) -> None:
        self._state = state
        self.cache = Cache(state.package_cache)
        self.upstream = Upstream(fetcher)
        self.attestations = Attestations(self.upstream)
        self.pages = Pages(self.cache, self.upstream)
        self.required_by: LRUCache[tuple[str, str, str], str] = LRUCache(20_000)
        """By ecosystem, name and version: a release that requires exactly it, which a refusal for its age names."""
        self.downloads = Downloads(self.cache, self.upstream)
        self.read_ahead = ReadAhead(self.upstream)
        # A page is in memory only while one of these threads has it.
        self._readers = Slots(3)

    async def close(self) -> None:
        await self.read_ahead.close()
        await asyncio.gather(self.pages.close(), self.downloads.close())

    async def reading[T](self, source: MirrorAccess, name: str, work: Callable[[], T], *, brief: bool = False) -> T:
        """Runs work on an index page off the event loop, unless it is briefer than the hand-over would be."""
        try:
            return work() if brief else await self._readers.in_thread(PARTY.get(), work)
        except BadIndex as error:
            raise MirrorError(f"{source} sent an index of {name} that cannot be read: {error}") from error

    async def noted(
        self, rules: Packages, source: MirrorAccess, name: str, page: Page, about: object, work: Callable[[], Any]
    ) -> Any:
        """The JSON value that `work` takes from a page. It is kept, since a page can take 100 ms to parse."""
        key = key_of("note", source.mirror.url, name, page.url, page.digest, about)

        def take() -> Any:
            self.cache.keep_note(key, value := work(), rules.cache_size)
            return value

        if (value := self.cache.note(key)) is not None:
            return value
        return await self.reading(source, name, take, brief=page.size <= _READ_AT_ONCE)

    @staticmethod
    def read(rules: Packages, mirror: Mirror, name: str, page: Page) -> Packument | ProjectPage:
        return (Packument if mirror.ecosystem == "npm" else ProjectPage)(mirror, name, page.url, page.body(rules))

    async def index(self, rules: Packages, source: MirrorAccess, name: str) -> Packument | ProjectPage | None:
        """A package's whole index, or None if the mirror does not have it."""
        if (page := self._recent_page(source, name) or await self._current_page(rules, source, name)) is None:
            return None
        return await self.reading(source, name, lambda: self.read(rules, source.mirror, name, page))

    async def release(self, rules: Packages, ecosystem: str, name: str, version: str) -> list[IndexEntry]:
        """The files of a release, from the first mirror that has it."""
        name = canonical_project(name) if ecosystem == "pypi" else name
        for source in map(MirrorAccess, rules.mirrors_of(ecosystem)):
            page = await self._current_page(rules, source, name)
            if entries := await self._files(rules, source, page, name, version):
                return entries
        return []

    async def find(self, rules: Packages, source: MirrorAccess, ask: Ask) -> list[IndexEntry]:
        """The index's entries for the file that a client asks for. A Python index may link to one name twice."""
        filename = ask.filename or ""
        readings = releases_named(filename) if source.mirror.ecosystem == "pypi" else [(ask.name, ask.version)]
        for name, version in ((name, version) for name, version in readings if name and version):
            for recent in (True, False):
                page = self._recent_page(source, name) if recent else await self._current_page(rules, source, name)
                files = await self._files(rules, source, page, name, version)
                if found := [file for file in files if file.ecosystem == "npm" or file.filename == filename]:
                    return found
        return []

    async def examine(
        self,
        rules: Packages,
        entry: IndexEntry,
        source: MirrorAccess | None = None,
        core_metadata: bytes | None = None,
        *,
        client_skips: bool = False,
    ) -> Examined:
        source = source or MirrorAccess(entry.mirror)
        scan = await self.downloads.scan(rules, source, entry)
        sha256, sha512 = scan.digests["sha256"], scan.digests["sha512"]
        subject = Subject(entry.ecosystem, entry.name, entry.version, entry.filename, sha256, sha512)
        evidence = Evidence(subject, scan.findings, scan.malformed, published=entry.published)
        if scan.findings and (core_metadata or entry.ecosystem == "npm"):
            try:
                told = (
                    inspect_wheel_metadata(core_metadata) if core_metadata else inspect_npm_metadata({**entry.listed})
                )
                evidence = replace(evidence, findings=scan.findings.merged(told))
            except Malformed as error:
                evidence = replace(evidence, findings=None, malformed=str(error))
        if evidence.findings:
            if client_skips and scan.findings and skipping.can_be_skipped(entry, scan.findings, evidence.findings):
                evidence = replace(evidence, skippable=True)
            evidence = await self._vouched(rules, source, entry, evidence)
        verdict = judge(rules, evidence, datetime.now(UTC))
        if evidence.skippable and evidence.findings and evidence.findings.runs_code and not verdict.refusal:
            skipping.note(self._state, subject, skipped=verdict.skipped)
        return Examined(evidence, verdict, scan.blob, entry.mirror)

    async def _vouched(self, rules: Packages, source: MirrorAccess, entry: IndexEntry, evidence: Evidence) -> Evidence:
        """Adds the evidence that costs a request, where it could change the verdict."""
        subject = evidence.subject
        first = first_seen(self._state.root / "packages" / "seen", rules, entry, subject.sha256)
        evidence = replace(evidence, first_sha256=first)
        needs_date = entry.published is None and rules.min_age_for(entry.ecosystem, entry.name) > 0
        if needs_date or rules.pins_for(entry.ecosystem, entry.name):
            # A Python index writes this link itself. In an npm document, any field may be the publisher's.
            link = entry.listed.get("provenance") if entry.ecosystem == "pypi" else None
            provenance = await self.attestations.provenance(rules, subject, source, link)
            evidence = replace(evidence, provenance=provenance)
        runs_code = evidence.findings is not None and evidence.findings.runs_code
        if isinstance(rules.attestations, Path) or runs_code or judge(rules, evidence, datetime.now(UTC)).refusal:
            evidence = replace(evidence, approval=await self.attestations.approval(rules, subject))
        return evidence

    def _recent_page(self, source: MirrorAccess, name: str) -> Page | None:
        return self.pages.recent(source, page_url(source.mirror, name), FULL[source.mirror.ecosystem], PAGE_MAX_AGE)

    async def _current_page(self, rules: Packages, source: MirrorAccess, name: str) -> Page | None:
        mirror = source.mirror
        try:
            return await self.pages.current(rules, source, name, page_url(mirror, name), FULL[mirror.ecosystem])
        except MirrorError as error:
            if error.status == 404:
                return None
            raise

    async def _files(
        self, rules: Packages, source: MirrorAccess, page: Page | None, name: str, version: str
    ) -> list[IndexEntry]:
        if page is None:
            return []

        def take() -> list[object]:
            return [entry.to_json() for entry in self.read(rules, source.mirror, name, page).release(version)]

        noted = await self.noted(rules, source, name, page, ("files", version), take)
        return [IndexEntry.from_json(source.mirror, each) for each in noted]
