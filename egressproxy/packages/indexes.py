"""Answers a request for a package's index with the mirror's current page, in the form that the client asked for.

A page that needs no change is relayed with the mirror's own bytes and validators. Any other is written once for each
way that clients see it, and kept, so that asking again costs a conditional request and no parsing.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

from egressproxy.packages import artifacts, links, npm, protocols, pypi, read_ahead
from egressproxy.packages.cache import Blob, key_of
from egressproxy.packages.downloads import limits_of
from egressproxy.packages.entry import BadIndex, IndexEntry, show_date
from egressproxy.packages.gate import FULL, Gate
from egressproxy.packages.grammar import Kind
from egressproxy.packages.inspect import Malformed, read_files
from egressproxy.packages.pages import Page
from egressproxy.packages.request import PackageRequest, PackageResponse
from egressproxy.packages.routing import page_url
from egressproxy.packages.upstream import MirrorError, spool
from egressproxy.packages.verdict import held_until

# Raise this whenever a page would be written differently: the stored ones are then written again.
_WRITING_VERSION = 3
_RECORDED_VERSIONS = 20


async def index(gate: Gate, request: PackageRequest) -> PackageResponse:
    if request.route.mirror.ecosystem == "pypi":
        return await (_release_api if request.route.ask.kind is Kind.RELEASE else _project)(gate, request)
    try:
        return await _packument(gate, request)
    except MirrorError as error:
        # A mirror's link to a tarball can have the shape of `name/version`.
        if error.status == 404 and request.route.ask.version and protocols.is_npm_client(request.headers):
            return await artifacts.unnamed(gate, request, error)
        raise


async def _packument(gate: Gate, request: PackageRequest) -> PackageResponse:
    route, rules, name = request.route, request.rules, request.route.ask.name or ""
    abbreviated = npm.ABBREVIATED_TYPE in request.headers.get("accept", "") and not route.ask.version
    line = gate.read_ahead.asked_for(name) if read_ahead.applies(request) else None
    page = await _page(gate, request, npm.ABBREVIATED if abbreviated else FULL["npm"])
    held, outline = await _held_back(gate, request, page, is_full=not abbreviated)
    gate.required_by.update((("npm", child, version), parent) for parent, child, version in outline.get("pins", ()))
    view = npm.View(
        links.tarball_link(request, name),
        request.enforcing and not _only_shows(request),
        held,
        await gate.attestations.signed_versions(rules, name),
        request.headers.get("user-agent", ""),
        {version for version in held if gate.required_by.get(("npm", name, version))},
    )

    def document() -> npm.Packument:
        return npm.Packument(route.mirror, name, page.url, page.body(rules))

    if held:
        tags = await gate.noted(
            rules, request.source, name, page, ("tags", sorted(held)), lambda: document().tags(held)
        )
        request.record.update({"latest": tags["latest"]} if "latest" in tags else {})

    def write() -> bytes | None:
        if not route.ask.version:
            return document().render(view)
        if (manifest := document().render_version(route.ask.version, view)) is None:
            raise MirrorError(f"{request.source} does not have {name} {route.ask.version}", 404)
        return manifest

    answer = await _answer(gate, request, page, "application/json", write, view.key)
    if line is not None:
        needs = (outline or await _outline(gate, request, page))["needs"]
        answer.read_ahead.extend(gate.read_ahead.plan(request, needs.get(line, needs[""]), partial(_packument, gate)))
    return answer


def _only_shows(request: PackageRequest) -> bool:
    """Someone who vets a package with `npm view` must see its real scripts."""
    return request.headers.get("npm-command") == "view"


async def _project(gate: Gate, request: PackageRequest) -> PackageResponse:
    takes_json = pypi.JSON_TYPE in request.headers.get("accept", "")
    page = await _page(gate, request, FULL["pypi"] if takes_json else pypi.HTML)
    held, _ = await _held_back(gate, request, page, is_full=takes_json)
    # The replaced host would have answered in JSON, and poetry's default source reads nothing else.
    as_json = request.route.replaced and request.headers.get("accept") == pypi.JSON_TYPE
    if as_json:
        page = replace(page, headers={**page.headers, "content-type": pypi.JSON_TYPE})

    def write() -> bytes | None:
        project = pypi.ProjectPage(
            request.route.mirror, request.route.ask.name or "", page.url, page.body(request.rules)
        )
        return project.render(request.target.url, links.file_link(request), held, as_json=as_json)

    return await _answer(gate, request, page, "text/html", write, (sorted(held), as_json))


async def _release_api(gate: Gate, request: PackageRequest) -> PackageResponse:
    """PyPI's JSON API, which pip-audit asks for advisories and poetry for a release's requirements."""
    route = request.route
    try:
        page = await gate.pages.current(
            request.rules, request.source, route.ask.name or "", route.url, "application/json"
        )
    except MirrorError as error:
        if error.status != 404 or not route.replaced:
            raise
        return await _made_from_the_index(gate, request, error)

    def write() -> bytes | None:
        return _with_safe_links(request, page.url, page.body(request.rules))

    return await _answer(gate, request, page, "application/json", write, None)


async def _page(gate: Gate, request: PackageRequest, accept: str) -> Page:
    name = request.route.ask.name or ""
    asked = (request.rules, request.source, name, page_url(request.route.mirror, name), accept)
    return await (
        gate.pages.ahead(*asked) if request.is_ahead else gate.pages.current(*asked, connected=request.connected)
    )


async def _held_back(
    gate: Gate, request: PackageRequest, page: Page, *, is_full: bool
) -> tuple[dict[str, datetime], dict[str, Any]]:
    """When each item that is too new will pass, and the page's outline. The record says so too, as no client will."""
    rules, mirror, name = request.rules, request.route.mirror, request.route.ask.name or ""
    if not request.enforcing or not rules.min_age:
        return {}, {}
    outline = await _outline(gate, request, page)
    if not (is_full or outline["settled"]) and rules.min_age_for(mirror.ecosystem, name):
        outline = await _outline(gate, request, await _page(gate, request, FULL[mirror.ecosystem]))
    now = datetime.now(UTC).timestamp()
    young = {item: when for item, when in outline["young"].items() if when > now}
    admitted = await gate.attestations.admitted(rules, mirror.ecosystem, name) if young else set()
    newest = sorted(young.keys() - admitted, key=young.__getitem__, reverse=True)
    held = {item: datetime.fromtimestamp(young[item], UTC) for item in newest}
    if held:
        by_version = {outline.get("versions", {}).get(item, item): show_date(when) for item, when in held.items()}
        request.record["held_back"] = dict(list(by_version.items())[:_RECORDED_VERSIONS])
    return held, outline


async def _outline(gate: Gate, request: PackageRequest, page: Page) -> dict[str, Any]:
    """What the gate needs to know of a page at each request for it."""
    rules, mirror, name = request.rules, request.route.mirror, request.route.ask.name or ""

    def passes(date: datetime | None) -> datetime | None:
        return held_until(rules, mirror.ecosystem, name, date, datetime.now(UTC))

    def take() -> dict[str, Any]:
        document = gate.read(rules, mirror, name, page)
        young = {item: when.timestamp() for item, date in document.dates() if (when := passes(date))}
        if isinstance(document, pypi.ProjectPage):
            versions = {entry.filename: entry.version for entry in document.entries if entry.filename in young}
            return {"young": young, "versions": versions, "settled": any(date for _, date in document.dates())}
        # The abbreviated form has one date, that of its last change.
        dated = any(date for _, date in document.dates()) or (document.modified and not passes(document.modified))
        depends = {"pins": document.exact_pins(young), "needs": document.needs(young)}
        return {"young": young, "settled": bool(dated), **depends}

    key = ("outline", _WRITING_VERSION, rules.min_age_for(mirror.ecosystem, name))
    return dict(await gate.noted(rules, request.source, name, page, key, take))


async def _answer(
    gate: Gate, request: PackageRequest, page: Page, usual_type: str, write: Callable[[], bytes | None], view: object
) -> PackageResponse:
    """`write` gives None when the mirror's page can go as it is. `view` is all else that it depends on."""
    rules, name = request.rules, request.route.ask.name or ""
    client = (request.target.url, request.enforcing, protocols.client_kind(request.headers))
    key = key_of("written", _WRITING_VERSION, page.digest, page.url, rules.digest, client, view)

    def keep() -> Page:
        headers = {header: value for header, value in page.headers.items() if header not in ("etag", "last-modified")}
        return gate.pages.keep(rules, key, page.url, headers, write() or b"")

    written = gate.pages.stored(key) or await gate.reading(request.source, name, keep)
    sent = written if written.size else page
    headers = {"content-type": usual_type, "etag": f'W/"{sent.digest[:32]}"', **sent.headers}
    # What is held back changes with the clock and the policy, so a client must ask before it uses its copy.
    keeping = "no-store" if _only_shows(request) else "private, no-cache"
    headers |= {"cache-control": keeping, "vary": "Accept, Accept-Encoding"}
    if _has_it(request, headers):
        return PackageResponse(304, {name: value for name, value in headers.items() if not name.startswith("content-")})
    if not sent.compressed or "gzip" in request.headers.get("accept-encoding", ""):
        return artifacts.from_file(request, 200, headers, sent.blob, range(sent.size))

    def inflate() -> Blob:
        # A slow client must not keep a large document in memory.
        with gate.cache.draft() as draft:
            draft.write(sent.body(rules))
            return Blob(draft)

    plain = await gate.reading(request.source, name, inflate)
    del headers["content-encoding"]
    return artifacts.from_file(request, 200, headers, plain, range(plain.size))


def _has_it(request: PackageRequest, headers: dict[str, str]) -> bool:
    if tags := request.headers.get("if-none-match"):
        return headers["etag"].removeprefix("W/") in (tag.strip().removeprefix("W/") for tag in tags.split(","))
    return "last-modified" in headers and request.headers.get("if-modified-since") == headers["last-modified"]


def _with_safe_links(request: PackageRequest, url: str, body: bytes) -> bytes | None:
    """The mirror's answer with its links made safe, or None if it needs no change."""
    link, changed = links.file_link(request), False
    try:
        document = json.loads(body)
        for file in chain(document.get("urls", ()), *document.get("releases", {}).values()):
            wanted = link(file["filename"], urljoin(url, file["url"]).partition("#")[0])
            if wanted != urljoin(request.target.url, file["url"]).partition("#")[0]:
                file["url"], changed = wanted, True
        # poetry would fetch and build these while it resolves. Without the list it reads the wheel, through the gate.
        if request.enforcing and any("@" in each for each in document["info"].get("requires_dist") or ()):
            document["info"]["requires_dist"], changed = None, True
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise BadIndex(f"it is not an answer of the JSON API ({error!r})") from error
    return json.dumps(document).encode() if changed else None


async def _made_from_the_index(gate: Gate, request: PackageRequest, missing: MirrorError) -> PackageResponse:
    """The mirror has no answer, but the host that it replaces would have one for any release that exists."""
    ask = request.route.ask
    project = await gate.index(request.rules, request.source, ask.name or "")
    if not isinstance(project, pypi.ProjectPage):
        raise missing
    if not (entries := project.release(ask.version) if ask.version else project.entries):
        raise missing
    # A 404 would read as "no such release", and an auditor passes over those.
    if not (ask.version and request.headers.get("user-agent", "").startswith("poetry/")):
        raise MirrorError(f"{request.source} has {ask.name}, but does not serve the JSON API that holds its advisories")
    # poetry cannot use its default source without this API. All that it reads there is in the index and the files.
    link = links.file_link(request)
    urls = [_file(entry, link(entry.filename, entry.url)) for entry in entries]
    info: dict[str, Any] = {"name": ask.name, "version": ask.version, "summary": await _summary(gate, request, entries)}
    info |= {"requires_dist": None, "yanked": all(file["yanked"] for file in urls)}
    info |= {key: urls[0][key] for key in ("requires_python", "yanked_reason")}
    return PackageResponse(200, {"content-type": "application/json"}, json.dumps({"info": info, "urls": urls}).encode())


async def _summary(gate: Gate, request: PackageRequest, entries: list[IndexEntry]) -> str:
    """It goes into poetry.lock."""
    from packaging.metadata import parse_email  # Slow to load, and seldom needed.

    entry = min(entries, key=lambda each: (not each.filename.endswith(".whl"), each.listed.get("size") or 0))
    blob = (await gate.downloads.scan(request.rules, request.source, entry)).blob
    wanted = ["PKG-INFO", f"{'-'.join(entry.filename.split('-')[:2])}.dist-info/METADATA"]
    with gate.cache.draft() as copy, suppress(Malformed):
        await spool(blob.stream(range(blob.size)), copy, ())
        copy.flush()
        files = read_files(Path(copy.name), "pypi", entry.filename, wanted, limits_of(request.rules))
        for _, content in await gate.reading(request.source, entry.name, lambda: list(files)):
            return parse_email(content)[0].get("summary", "")
    return ""


def _file(entry: IndexEntry, url: str) -> dict[str, Any]:
    yanked = entry.listed.get("yanked")
    return {
        "filename": entry.filename,
        "url": url,
        "digests": entry.hashes,
        "packagetype": {"whl": "bdist_wheel", "egg": "bdist_egg"}.get(entry.filename[-3:], "sdist"),
        "requires_python": entry.listed.get("requires-python"),
        "size": entry.listed.get("size"),
        "upload_time_iso_8601": entry.listed.get("upload-time"),
        "yanked": bool(yanked),
        "yanked_reason": yanked if isinstance(yanked, str) else None,
    }
