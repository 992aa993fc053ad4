"""Reads a project's page on a Python index, as HTML or JSON, and writes the page that a client gets.

A file that is too new is marked as yanked. Resolvers then pass over it unless it is pinned, and a pinned one is
refused at the download, where clients show the reason.
"""

import html
import json
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from html.parser import HTMLParser
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

from packaging.utils import canonicalize_version
from packaging.version import InvalidVersion, Version

from egressproxy.packages.entry import HASHES, BadIndex, Entry, parse_date, show_date
from egressproxy.packages.filenames import releases_named
from egressproxy.policy.sections.mirrors import Mirror

JSON_TYPE = "application/vnd.pypi.simple.v1+json"
ACCEPT = f"{JSON_TYPE}, application/vnd.pypi.simple.v1+html;q=0.2, text/html;q=0.1"


class ProjectPage:
    def __init__(self, mirror: Mirror, name: str, url: str, body: bytes) -> None:
        self._name = name
        text = body.decode("utf-8-sig", "replace")
        try:
            self._fields, files = _from_json(text) if text.lstrip().startswith("{") else _from_html(text)
            base = urljoin(url, self._fields.pop("base", ""))
            self.entries = [entry for file in files if (entry := _entry(mirror, name, base, file))]
        except (ValueError, TypeError, KeyError, AttributeError, AssertionError, RecursionError) as error:
            raise BadIndex(f"it is not a Python index page ({error!r})") from error

    def release(self, version: str) -> list[Entry]:
        wanted = canonicalize_version(version)
        spellings = {each for each in {e.version for e in self.entries} if canonicalize_version(each) == wanted}
        return [entry for entry in self.entries if entry.version in spellings]

    def render_json(self, link: Callable[[Entry], str], held_back: Mapping[str, datetime]) -> bytes:
        files = list(self._files(self.entries, link, held_back))
        # Version 1.1 promises a size for every file, which an HTML page does not give.
        meta = {"api-version": "1.1" if all("size" in file for file in files) else "1.0"}
        versions = list(dict.fromkeys(entry.version for entry in self.entries))
        page = {"meta": meta, **self._fields, "name": self._name, "versions": versions, "files": files}
        return json.dumps(page).encode()

    def render_html(self, link: Callable[[Entry], str], held_back: Mapping[str, datetime]) -> bytes:
        anchors = "".join(_anchor(file) for file in self._files(self.entries, link, held_back))
        return (
            '<!DOCTYPE html>\n<html><head><meta name="pypi:repository-version" content="1.0">'
            f"<title>Links for {self._name}</title></head><body>\n{anchors}</body></html>\n"
        ).encode("ascii", "xmlcharrefreplace")

    def render_api(
        self, version: str | None, link: Callable[[Entry], str], held_back: Mapping[str, datetime]
    ) -> bytes | None:
        """As much of PyPI's JSON API as an index page tells. Without `requires_dist`, poetry reads the wheel."""
        if version is None:
            usable = (e for e in self.entries if e.filename not in held_back and not e.listed.get("yanked"))
            version = max((entry.version for entry in usable), key=_newness, default="")
        urls = [_api_file(file) for file in self._files(self.release(version), link, held_back)]
        if not urls:
            return None
        yanked = all(file["yanked"] for file in urls)
        info = {"name": self._name, "version": version, "summary": "", "requires_dist": None, "yanked": yanked}
        info |= {"requires_python": urls[0]["requires_python"], "yanked_reason": urls[0]["yanked_reason"]}
        return json.dumps({"info": info, "urls": urls}).encode()

    @staticmethod
    def _files(
        entries: list[Entry], link: Callable[[Entry], str], held_back: Mapping[str, datetime]
    ) -> Iterator[dict[str, Any]]:
        for entry in entries:
            file = {**entry.listed, "filename": entry.filename, "url": link(entry), "hashes": entry.hashes}
            # The gate serves neither signatures nor provenance, and these would name the mirror.
            file.pop("provenance", None)
            file.pop("gpg-sig", None)
            if (passes := held_back.get(entry.filename)) and not file.get("yanked"):
                file["yanked"] = f"Too new for this network's package policy until {show_date(passes)}"
            yield file


def _entry(mirror: Mirror, name: str, base: str, file: dict[str, Any]) -> Entry | None:
    url, fragment = urldefrag(urljoin(base, file["url"]))
    filename = file.get("filename") or unquote(urlsplit(url).path.rpartition("/")[2])
    version = dict(releases_named(filename)).get(name)
    if version is None:
        return None
    hashes = {**_hash(fragment), **(file.get("hashes") or {})}
    hashes = {algorithm.lower(): digest.lower() for algorithm, digest in hashes.items() if algorithm.lower() in HASHES}
    return Entry(mirror, name, version, filename, url, hashes, parse_date(file.get("upload-time")), file)


def _hash(text: str) -> dict[str, str]:
    algorithm, _, digest = text.partition("=")
    return {algorithm: digest} if digest else {}


def _from_json(text: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    page = json.loads(text)
    return {key: page[key] for key in ("project-status",) if key in page}, page["files"]


def _from_html(text: str) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    reader = _Anchors()
    reader.feed(text)
    return {"base": reader.base}, reader.files


class _Anchors(HTMLParser):
    """Turns each link into the object that the JSON form of the page would have."""

    def __init__(self) -> None:
        super().__init__()
        self.base = ""
        self.files: list[dict[str, Any]] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        found = {name: value or "" for name, value in attrs}
        if tag == "base":
            self.base = self.base or found.get("href", "")
        if tag != "a" or "href" not in found:
            return
        file: dict[str, Any] = {"url": found["href"]}
        file |= {key: found[f"data-{key}"] for key in ("requires-python", "upload-time") if found.get(f"data-{key}")}
        if "data-yanked" in found:
            file["yanked"] = found["data-yanked"] or True
        if (metadata := found.get("data-core-metadata", found.get("data-dist-info-metadata", "false"))) != "false":
            file["core-metadata"] = _hash(metadata) or True
        self.files.append(file)


def _anchor(file: Mapping[str, Any]) -> str:
    attributes = {"href": file["url"] + (f"#{digest}" if (digest := _best_hash(file["hashes"])) else "")}
    attributes |= {f"data-{key}": file[key] for key in ("requires-python", "upload-time") if file.get(key)}
    if yanked := file.get("yanked"):
        attributes["data-yanked"] = yanked if isinstance(yanked, str) else ""
    if metadata := file.get("core-metadata"):
        attributes["data-core-metadata"] = (isinstance(metadata, dict) and _best_hash(metadata)) or "true"
    written = " ".join(f'{name}="{html.escape(str(value))}"' for name, value in attributes.items())
    return f"<a {written}>{html.escape(file['filename'])}</a><br>\n"


def _best_hash(hashes: Mapping[str, str]) -> str:
    algorithm = "sha256" if "sha256" in hashes else next(iter(hashes), None)
    return f"{algorithm}={hashes[algorithm]}" if algorithm else ""


def _api_file(file: Mapping[str, Any]) -> dict[str, Any]:
    yanked = file.get("yanked")
    return {
        "filename": file["filename"],
        "url": file["url"],
        "digests": file["hashes"],
        "packagetype": {"whl": "bdist_wheel", "egg": "bdist_egg"}.get(file["filename"][-3:], "sdist"),
        "requires_python": file.get("requires-python"),
        "size": file.get("size"),
        "upload_time_iso_8601": file.get("upload-time"),
        "yanked": bool(yanked),
        "yanked_reason": yanked if isinstance(yanked, str) else None,
    }


def _newness(version: str) -> tuple[bool, Version]:
    try:
        parsed = Version(version)
    except InvalidVersion:
        return (False, Version("0"))
    return (not parsed.is_prerelease, parsed)
