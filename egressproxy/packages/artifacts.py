"""Answers a request for an npm or PyPI file. No byte of it, and not its size, leaves before the verdict."""

from egressproxy.packages import upstream
from egressproxy.packages.cache import Blob
from egressproxy.packages.entry import Entry
from egressproxy.packages.gate import Examined, Gate
from egressproxy.packages.inspect import Findings, Malformed, inspect_wheel_metadata
from egressproxy.packages.ranges import requested_span
from egressproxy.packages.visit import Answer, Visit

_MAX_CORE_METADATA = 16 * 1024 * 1024
_SENT_WHOLE = 256 * 1024


async def artifact(gate: Gate, visit: Visit) -> Answer:
    examined = await _passed(gate, visit, await gate.find(visit.rules, visit.source, visit.route.ask))
    etag = f'"sha256-{examined.subject.sha256}"'
    headers = {"content-type": "application/octet-stream", "accept-ranges": "bytes", "etag": etag}
    # A client may keep the file, but has to ask again before it uses it, and asking is judged like any request.
    headers["cache-control"] = "private, no-cache"
    if visit.headers.get("if-none-match") == etag:
        return Answer(304, headers)
    size = examined.blob.size
    ranged = visit.method == "GET" and visit.headers.get("if-range", etag) == etag
    span = requested_span(visit.headers.get("range"), size) if ranged else None
    if span is None:
        return from_file(visit, 200, headers, examined.blob, range(size))
    if not span:
        return Answer(416, {"content-range": f"bytes */{size}"})
    headers["content-range"] = f"bytes {span.start}-{span.stop - 1}/{size}"
    return from_file(visit, 206, headers, examined.blob, span)


async def core_metadata(gate: Gate, visit: Visit) -> Answer:
    """The `.metadata` beside a distribution. It runs nothing, but a client fetches the URLs in it while resolving."""
    entry = await gate.find(visit.rules, visit.source, visit.route.ask)
    path, mark, query = entry.url.partition("?")
    what = f"{entry.filename}.metadata"
    async with gate.upstream.open(visit.source, f"{path}.metadata{mark}{query}", {}, decompress=True) as response:
        upstream.require_success(visit.source, response, what)
        content = await upstream.read(response, _MAX_CORE_METADATA, what)
    findings = await gate.reading(visit.source, entry.name, lambda: _findings(content))
    # A server that ignores the ending would send the distribution itself, or a page of its own.
    if findings and findings.name is None:
        raise upstream.MirrorError(f"{visit.source} does not have {what}", 404)
    if findings is None or findings.remote:
        await _passed(gate, visit, entry, metadata=content)
    return Answer(200, {"content-type": "application/octet-stream"}, content)


def from_file(visit: Visit, status: int, headers: dict[str, str], blob: Blob, span: range) -> Answer:
    headers = headers | {"content-length": str(len(span))}
    if visit.method == "HEAD":
        return Answer(status, headers)
    return Answer(status, headers, blob.read(span.start, len(span)) if len(span) <= _SENT_WHOLE else blob.stream(span))


async def _passed(gate: Gate, visit: Visit, entry: Entry, metadata: bytes | None = None) -> Examined:
    examined = await gate.examine(visit.rules, entry, visit.source, metadata)
    visit.record.update(examined.record())
    if examined.refusal:
        visit.refuse(examined.refusal)
    return examined


def _findings(content: bytes) -> Findings | None:
    try:
        return inspect_wheel_metadata(content)
    except Malformed:
        return None
