"""Gathers the evidence on an artifact and has it judged, for the proxy and for the `packages` commands.

A client's URL only names a file. The gate finds that file on the mirror's index page and fetches it from there,
so a lockfile made against any layout works, and the gate never depends on a client having asked for metadata.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from egressproxy.net.fetcher import Fetcher
from egressproxy.packages.cache import Blob, Cache
from egressproxy.packages.downloads import Downloads, Page
from egressproxy.packages.entry import BadIndex, Entry, show_date
from egressproxy.packages.filenames import canonical_project, releases_named
from egressproxy.packages.grammar import Ask
from egressproxy.packages.inspect import Findings, Malformed, inspect_npm_metadata, inspect_wheel_metadata
from egressproxy.packages.ledger import Ledger
from egressproxy.packages.npm import Packument
from egressproxy.packages.pypi import ProjectPage
from egressproxy.packages.trust import Provenance, Subject
from egressproxy.packages.upstream import MirrorError, Source, Upstream
from egressproxy.packages.verdict import Evidence, Verdict, judge
from egressproxy.packages.vouchers import Vouchers
from egressproxy.policy.sections.mirrors import Mirror
from egressproxy.policy.sections.packages import Packages
from egressproxy.refusal import Refusal
from egressproxy.state import State

# A download relies on an index page this recent, so a release that the mirror withdraws stops being served soon.
PAGE_MAX_AGE = 300
_REMEMBERED_ENTRIES = 256
# Only one version of an npm document is parsed, but every link of a Python page.
_READ_AT_ONCE = {"npm": 128 * 1024, "pypi": 4 * 1024}
_RECORDED_SCRIPTS = 20


@dataclass(frozen=True, slots=True)
class Examined:
    evidence: Evidence
    verdict: Verdict
    blob: Blob

    @property
    def subject(self) -> Subject:
        return self.evidence.subject

    @property
    def findings(self) -> Findings | None:
        return self.evidence.findings

    @property
    def refusal(self) -> Refusal | None:
        return self.verdict.refusal

    @property
    def signer(self) -> str | None:
        return self.verdict.signer

    def record(self) -> dict[str, Any]:
        """The `package` field of the request's record."""
        subject, findings, date = self.subject, self.findings, self.evidence.date
        record = described(subject.ecosystem, subject.name, subject.version, subject.filename) | {
            "digest": f"sha256:{subject.sha256}",
            "scripts": [str(script) for script in findings.scripts[:_RECORDED_SCRIPTS]] if findings else [],
            "signer": self.signer,
            "inspected": True,
            **({"published": show_date(date)} if date else {"published": None, "undated": True}),
        }
        return record | ({"agent_files": list(findings.agent_files)} if findings and findings.agent_files else {})


def described(ecosystem: str, name: str, version: str | None = None, filename: str | None = None) -> dict[str, Any]:
    """The `package` field for a request whose bytes are not inspected, or not yet."""
    known = {"ecosystem": ecosystem, "name": name, "version": version, "filename": filename}
    return known | {"digest": None, "scripts": [], "signer": None, "inspected": False}


class Gate:
    def __init__(self, state: State, fetcher: Fetcher) -> None:
        self.cache = Cache(state.root / "packages" / "cache")
        self.upstream = Upstream(fetcher)
        self.vouchers = Vouchers(self.upstream)
        self.downloads = Downloads(self.cache, self.upstream)
        self._ledger = Ledger(state.root / "packages" / "seen")
        # A page is in memory only while one of these threads has it.
        self._readers = ThreadPoolExecutor(2, thread_name_prefix="package-index")
        self._entries: dict[object, Entry] = {}

    async def close(self) -> None:
        await self.downloads.close()
        self._readers.shutdown(wait=False, cancel_futures=True)

    async def reading[T](self, source: Source, name: str, work: Callable[[], T], *, brief: bool = False) -> T:
        """Runs work on an index page off the event loop, unless it is briefer than the hand-over would be."""
        try:
            return work() if brief else await asyncio.get_running_loop().run_in_executor(self._readers, work)
        except BadIndex as error:
            raise MirrorError(f"{source} sent an index of {name} that cannot be read: {error}") from error

    async def release(self, rules: Packages, ecosystem: str, name: str, version: str) -> list[Entry]:
        """The files of a release, from the first mirror that has it."""
        name = canonical_project(name) if ecosystem == "pypi" else name
        for mirror in rules.mirrors_of(ecosystem):
            if entries := await self._release(rules, Source(mirror), name, version):
                return entries
        return []

    async def find(self, rules: Packages, source: Source, ask: Ask) -> Entry:
        """The index's entry for the file that a client asks for."""
        filename = ask.filename or ""
        readings = releases_named(filename) if source.mirror.ecosystem == "pypi" else [(ask.name, ask.version)]
        for name, version in ((name, version) for name, version in readings if name and version):
            page = self.downloads.stored_page(source, name, PAGE_MAX_AGE)
            if page and (entry := await self._entry(source, page, name, version, filename)):
                return entry
            page = await self._page_if_any(rules, source, name)
            if page and (entry := await self._entry(source, page, name, version, filename)):
                return entry
        raise MirrorError(f"{source} does not have {filename}", 404)

    async def examine(
        self, rules: Packages, entry: Entry, source: Source | None = None, core_metadata: bytes | None = None
    ) -> Examined:
        source = source or Source(entry.mirror)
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
            evidence = await self._vouched(rules, source, entry, evidence)
        return Examined(evidence, judge(rules, evidence, datetime.now(UTC)), scan.blob)

    async def provenance(self, rules: Packages, subject: Subject, mirror: Mirror) -> Provenance:
        return await self.vouchers.provenance(rules, subject, Source(mirror))

    async def _vouched(self, rules: Packages, source: Source, entry: Entry, evidence: Evidence) -> Evidence:
        """Adds the evidence that costs a request, where it could change the verdict."""
        subject = evidence.subject
        first = self._ledger.first_seen(entry.ecosystem, entry.name, entry.filename, subject.sha256)
        evidence = replace(evidence, first_sha256=first)
        needs_date = entry.published is None and rules.min_age_for(entry.ecosystem, entry.name) > 0
        if needs_date or rules.pins_for(entry.ecosystem, entry.name):
            # A Python index writes this link itself. In an npm document, any field may be the publisher's.
            link = entry.listed.get("provenance") if entry.ecosystem == "pypi" else None
            provenance = await self.vouchers.provenance(rules, subject, source, link)
            evidence = replace(evidence, provenance=provenance)
        runs_code = evidence.findings is not None and evidence.findings.runs_code
        if isinstance(rules.attestations, Path) or runs_code or judge(rules, evidence, datetime.now(UTC)).refusal:
            evidence = replace(evidence, approval=await self.vouchers.approval(rules, subject))
        return evidence

    async def _release(self, rules: Packages, source: Source, name: str, version: str) -> list[Entry]:
        page = await self._page_if_any(rules, source, name)
        return await self._files(source, page, name, version) if page else []

    async def _files(self, source: Source, page: Page, name: str, version: str) -> list[Entry]:
        brief = page.blob.size <= _READ_AT_ONCE[source.mirror.ecosystem]
        return await self.reading(source, name, lambda: _files(source.mirror, page, name, version), brief=brief)

    async def _page_if_any(self, rules: Packages, source: Source, name: str) -> Page | None:
        try:
            return await self.downloads.page(rules, source, name)
        except MirrorError as error:
            if error.status == 404:
                return None
            raise

    async def _entry(self, source: Source, page: Page, name: str, version: str, filename: str) -> Entry | None:
        # uv and poetry read one wheel in several ranges, and its index page can have thousands of links.
        key = (source.mirror, page.url, page.blob.stamp, filename)
        if (entry := self._entries.pop(key, None)) is None:
            files = await self._files(source, page, name, version)
            entry = next((file for file in files if file.ecosystem == "npm" or file.filename == filename), None)
        if entry and entry.ecosystem == "pypi":
            self._entries[key] = entry
            if len(self._entries) > _REMEMBERED_ENTRIES:
                del self._entries[next(iter(self._entries))]
        return entry


def _files(mirror: Mirror, page: Page, name: str, version: str) -> list[Entry]:
    if mirror.ecosystem == "pypi":
        return ProjectPage(mirror, name, page.url, page.body()).release(version)
    entry = Packument(mirror, name, page.url, page.body()).entry(version)
    return [entry] if entry else []
