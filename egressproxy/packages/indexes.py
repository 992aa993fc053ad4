"""Answers a request for a package's index, always from the mirror's current page.

Links stay on the registry that the client asked, so a lockfile made here names no mirror that it was not using.
"""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from urllib.parse import quote, urlsplit

from egressproxy.packages import pypi
from egressproxy.packages.artifacts import from_file
from egressproxy.packages.cache import Blob
from egressproxy.packages.downloads import Page
from egressproxy.packages.entry import Entry, show_date
from egressproxy.packages.filenames import tarball_name
from egressproxy.packages.gate import Gate
from egressproxy.packages.grammar import Kind
from egressproxy.packages.npm import Packument, View
from egressproxy.packages.routing import Route, on_mirror
from egressproxy.packages.upstream import MirrorError
from egressproxy.packages.verdict import held_until
from egressproxy.packages.visit import Answer, Visit

_HELD_IN_MEMORY = 256 * 1024
_RECORDED_VERSIONS = 20


async def index(gate: Gate, visit: Visit) -> Answer:
    ask, source = visit.route.ask, visit.source
    name = ask.name or ""
    page = await gate.downloads.page(visit.rules, source, name)
    is_npm = source.mirror.ecosystem == "npm"
    signed = await gate.vouchers.signed_versions(visit.rules, name) if is_npm else set()

    def render() -> tuple[str, bytes | Blob]:
        content_type, body = _npm(visit, name, page, signed) if is_npm else _pypi(visit, name, page)
        if body is None:
            raise MirrorError(f"{source} does not have {name} {ask.version or ''}".rstrip(), 404)
        if len(body) <= _HELD_IN_MEMORY:
            return content_type, body
        # A slow client must not keep a large document in memory.
        with gate.cache.draft() as draft:
            draft.write(body)
            return content_type, Blob(draft)

    content_type, body = await gate.reading(source, name, render)
    # What is held back changes with the clock and the policy.
    headers = {"content-type": content_type, "cache-control": "private, no-cache", "vary": "Accept"}
    return (
        from_file(visit, 200, headers, body, range(body.size)) if isinstance(body, Blob) else Answer(200, headers, body)
    )


def _npm(visit: Visit, name: str, page: Page, signed: set[str]) -> tuple[str, bytes | None]:
    route = visit.route
    document = Packument(route.mirror, name, page.url, page.body())
    dates = dict(document.dates()) if visit.rules.min_age else {}
    held = _held_back(visit, name, dates, lambda version: version)

    def link(version: str, listed: str) -> str:
        usual = f"{route.base}{name}/-/{tarball_name(name, version)}"
        if listed == usual or route.replaced:
            return usual
        found = on_mirror(visit.rules, "npm", listed)
        same = found and (found.mirror, found.ask.name, found.ask.version) == (route.mirror, name, version)
        return listed if same else usual

    view = View(link, visit.enforcing, held, signed, visit.headers.get("user-agent", ""))
    if held and (latest := document.tags(held).get("latest")):
        visit.record["latest"] = latest
    if route.ask.version:
        return "application/json", document.render_version(route.ask.version, view)
    return "application/json", document.render(view)


def _pypi(visit: Visit, name: str, page: Page) -> tuple[str, bytes | None]:
    route = visit.route
    project = pypi.ProjectPage(route.mirror, name, page.url, page.body())
    versions = {entry.filename: entry.version for entry in project.entries}
    held = _held_back(visit, name, {entry.filename: entry.published for entry in project.entries}, versions.__getitem__)
    # The links of one page share a few hosts, so each is looked at once.
    kept: dict[str, bool] = {}

    def link(entry: Entry) -> str:
        origin = "/".join(entry.url.split("/", 3)[:3])
        if origin not in kept:
            found = on_mirror(visit.rules, "pypi", entry.url)
            kept[origin] = found is not None and found.mirror is route.mirror and (found.replaced or not route.replaced)
        plain = entry.url.partition("?")[0]
        named = plain.endswith((f"/{entry.filename}", f"/{quote(entry.filename)}"))
        return plain if kept[origin] and named else _own_link(route, entry)

    if route.ask.kind is Kind.RELEASE:
        return "application/json", project.render_api(route.ask.version, link, held)
    if pypi.JSON_TYPE in visit.headers.get("accept", ""):
        return pypi.JSON_TYPE, project.render_json(link, held)
    return "text/html", project.render_html(link, held)


def _own_link(route: Route, entry: Entry) -> str:
    """A link on the host that the client asked. It keeps the public index's folders where the mirror does."""
    _, packages, rest = urlsplit(entry.url).path.rpartition("/packages/")
    folders = rest.rpartition("/")[0] if packages else ""
    return "/".join(
        filter(None, [route.base.rstrip("/").removesuffix("/simple"), "packages", folders, quote(entry.filename)])
    )


def _held_back(
    visit: Visit, name: str, dates: Mapping[str, datetime | None], version_of: Callable[[str], str]
) -> dict[str, datetime]:
    """When each item that is too new will pass. The record says so too, since the client will not."""
    now, ecosystem = datetime.now(UTC), visit.route.mirror.ecosystem
    if not visit.enforcing or not visit.rules.min_age_for(ecosystem, name):
        return {}
    held = {
        item: passes for item, date in dates.items() if (passes := held_until(visit.rules, ecosystem, name, date, now))
    }
    if held:
        newest = sorted(held, key=held.__getitem__)[::-1]
        by_version = {version_of(item): show_date(held[item]) for item in newest}
        visit.record["held_back"] = dict(list(by_version.items())[:_RECORDED_VERSIONS])
    return held
