"""Reads an npm package document, and writes the one that a client gets.

These documents reach tens of megabytes, so versions stay as raw JSON until one is needed. What a client gets
differs from the mirror's in at most four ways, each so that nothing runs before the gate has passed a tarball:

- A tarball URL that would lead around the gate, or to another package's verdict, is replaced: see `links`.
- Install scripts are renamed. npm runs the ones in metadata even when its cache spares it the download; without
  them it reads the tarball's, which the gate has seen.
- Git and URL dependencies are withheld unless the version is signed, since clients fetch them while resolving.
- Versions that are too new are held back.
"""

import base64
import binascii
import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from typing import Any
from urllib.parse import urljoin

import msgspec

from egressproxy.packages.entry import HASHES, BadIndex, IndexEntry, parse_date, show_date
from egressproxy.packages.filenames import NPM_NAME, tarball_name
from egressproxy.packages.inspect.manifest import (
    FOLDER_EVENTS,
    INSTALL_EVENTS,
    folder_of,
    foreign_dependencies,
    scripts,
)
from egressproxy.policy.sections.mirrors import Mirror

ABBREVIATED_TYPE = "application/vnd.npm.install-v1+json"
ABBREVIATED = f"{ABBREVIATED_TYPE}; q=1.0, application/json; q=0.8, */*"

_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_DEPENDENCY_FIELDS = ("dependencies", "optionalDependencies", "peerDependencies")
# These take a deprecated version only when nothing else fits. yarn 4 goes by the name of its HTTP library.
_AVOIDS_DEPRECATED = re.compile(r"npm/|yarn/(?!1\.)|got\b")
# These take `latest` when it fits, and otherwise the highest version that does.
_PREFERS_LATEST = re.compile(r"pnpm/|yarn/1\.|bun/", re.IGNORECASE)
_SEMVER = re.compile(r"(\d{1,20})\.(\d{1,20})\.(\d{1,20})(?:-([^+]*))?", re.ASCII)
# A table that has only ordinary names and ranges. Any other is read in full.
_PLAIN_TABLE = re.compile(
    rb'\{(?:\s*+"(?:@[\w.-]++/)?[\w.-]++":\s*+"[\w^~<>=*][\w^~<>=|*+ .-]*+(?<!gz)(?<!tar)",?)*+\s*+\}', re.IGNORECASE
)
_MAYBE_INSTALL_SCRIPT = re.compile(rb'install"\s*:|\\u|__proto__')
_PARENTS = 5
_LINE = re.compile(r"0\.\d{1,9}|\d{1,9}")
_RANGE = re.compile(r"[\w^~<>=|*+ .-]*")
_LINES, _MOST_NEEDS, _LONGEST_NAME = 12, 64, 214


class _Dist(msgspec.Struct):
    tarball: str


class _Glance(msgspec.Struct, rename={"inherited": "__proto__"}):
    """Enough of a version to tell, at a fraction of the cost of reading it, that it needs no change."""

    dist: _Dist
    scripts: msgspec.Raw = msgspec.Raw(b"{}")
    dependencies: msgspec.Raw = msgspec.Raw(b"{}")
    optionalDependencies: msgspec.Raw = msgspec.Raw(b"{}")
    peerDependencies: msgspec.Raw = msgspec.Raw(b"{}")
    inherited: msgspec.Raw = msgspec.Raw()

    def is_plain(self) -> bool:
        tables = (self.dependencies, self.optionalDependencies, self.peerDependencies)
        suspect = self.inherited or _MAYBE_INSTALL_SCRIPT.search(self.scripts)
        return not suspect and all(map(_PLAIN_TABLE.fullmatch, tables))


_GLANCE = msgspec.json.Decoder(_Glance)


@dataclass(frozen=True, slots=True)
class View:
    """How one client is to see a package."""

    link: Callable[[str, str], str]
    """The client's tarball URL, from a version and the mirror's URL."""
    enforcing: bool = True
    held_back: Mapping[str, datetime] = field(default_factory=dict)  # version to when it passes
    signed: Collection[str] = ()
    user_agent: str = ""
    pinned: Collection[str] = ()  # held versions that another package requires exactly

    @property
    def key(self) -> object:
        """What a written document depends on, besides the mirror's and the request."""
        held = {version: passes.timestamp() for version, passes in self.held_back.items()}
        choosing = [bool(kind.match(self.user_agent)) for kind in (_AVOIDS_DEPRECATED, _PREFERS_LATEST) if held]
        return [self.enforcing, held, choosing, sorted(self.signed), sorted(self.pinned)]


class Packument:
    def __init__(self, mirror: Mirror, name: str, url: str, body: bytes) -> None:
        self._mirror, self._name, self._url = mirror, name, url
        try:
            self._fields = _fields(body)
            self._versions = _FIELDS.decode(self._fields.get("versions", b"{}"))
        except (ValueError, RecursionError) as error:
            raise BadIndex(f"it is not an npm package document ({error})") from error
        # Some mirrors ignore case. A pin on the package must hold however a client spells it.
        own = bytes(self._fields.get("name", b"")).decode("ascii", "replace").replace("\\/", "/").strip('"')
        self._name = own if own.lower() == name.lower() else name
        self._times = _object(self._fields.get("time"))
        self._tags = {tag: to for tag, to in _object(self._fields.get("dist-tags")).items() if isinstance(to, str)}

    def entry(self, version: str) -> IndexEntry | None:
        manifest = _object(self._versions.get(version))
        if not isinstance(dist := manifest.get("dist"), dict):
            return None
        filename = tarball_name(self._name, version)
        published = parse_date(self._times.get(version))
        return IndexEntry(
            self._mirror, self._name, version, filename, self._tarball(dist), _hashes(dist), published, manifest
        )

    def release(self, version: str) -> list[IndexEntry]:
        return [entry] if (entry := self.entry(version)) else []

    @property
    def modified(self) -> datetime | None:
        return parse_date(bytes(self._fields.get("modified", b"")).decode("ascii", "replace").strip('"'))

    def exact_pins(self, held_back: Collection[str]) -> list[tuple[str, str, str]]:
        """Each (parent, name, version) that the releases which a client is likeliest to take require exactly."""
        newest = [version for version in self._versions if version not in held_back][-_PARENTS:]
        return [
            (f"npm:{self._name}@{version}", name, spec)
            for version in dict.fromkeys([*newest, self.tags(held_back).get("latest", "")])
            for manifest in [_object(self._versions.get(version))]
            for group in _DEPENDENCY_FIELDS
            for name, spec in _own(manifest.get(group)).items()
            if isinstance(spec, str) and _SEMVER.fullmatch(spec)
        ]

    def needs(self, held_back: Collection[str]) -> dict[str, dict[str, str | None]]:
        """What the last release in each recent line depends on, and under "" what `latest` does."""
        releases = (version for version in self._versions if "-" not in version and version not in held_back)
        lines = list({_line(version): version for version in releases}.items())[-_LINES:]
        lines.append(("", self.tags(held_back).get("latest", "")))
        return {line: _lines_needed(_object(self._versions.get(version))) for line, version in lines}

    def dates(self) -> Iterator[tuple[str, datetime | None]]:
        return ((version, parse_date(self._times.get(version))) for version in self._versions)

    def tags(self, held_back: Collection[str]) -> dict[str, str]:
        """The dist-tags, with each that names a held version moved to the newest like it that is old enough."""
        return {tag: self._stand_in(tag, to, held_back) if to in held_back else to for tag, to in self._tags.items()}

    def render(self, view: View) -> bytes | None:
        """None when the mirror's own bytes will do."""
        tags = self.tags(view.held_back)
        hidden = _hidden(view, tags)
        versions = {version: self._manifest(version, view) for version in self._versions if version not in hidden}
        if not view.held_back and all(raw is self._versions[version] for version, raw in versions.items()):
            return None
        return msgspec.json.encode({**self._fields, "dist-tags": tags, "versions": versions})

    def render_version(self, wanted: str, view: View) -> bytes | None:
        version = self.tags(view.held_back).get(wanted, wanted)
        return bytes(self._manifest(version, view)) if version in self._versions else None

    def _manifest(self, version: str, view: View) -> msgspec.Raw:
        raw = self._versions[version]
        with contextlib.suppress(ValueError, RecursionError):
            glance = _GLANCE.decode(raw)
            listed, is_plain = glance.dist.tarball, version not in view.held_back and glance.is_plain()
            if is_plain and view.link(version, listed) == listed:
                return raw
        manifest = _object(raw)
        before = msgspec.json.encode(manifest)
        if isinstance(dist := manifest.get("dist"), dict):
            dist["tarball"] = view.link(version, self._tarball(dist))
        if view.enforcing:
            _disarm(manifest, version.partition("+")[0] in view.signed)
        if passes := view.held_back.get(version):
            manifest["deprecated"] = f"Too new for this network's package policy until {show_date(passes)}"
        after = msgspec.json.encode(manifest)
        # A version that could not be read goes out empty, since a client might read more in it.
        return raw if manifest and after == before else msgspec.Raw(after)

    def _tarball(self, dist: Mapping[str, Any]) -> str:
        link = str(dist.get("tarball") or "")
        try:
            return link if link.startswith(("https://", "http://")) else urljoin(self._url, link)
        except ValueError:
            return ""

    def _stand_in(self, tag: str, tagged: str, held_back: Collection[str]) -> str:
        ceiling = _precedence(tagged)
        # `latest` may fall back to an earlier major. `next` or `legacy` names one line of releases, and stays on it.
        older = sorted(
            (
                (rank, version)
                for version in self._versions
                if version not in held_back
                and (rank := _precedence(version)) < ceiling
                and (rank[3] >= ceiling[3] if tag == "latest" else (rank[0], rank[3]) == (ceiling[0], ceiling[3]))
            ),
            reverse=True,
        )
        current = (version for _, version in older if not _object(self._versions[version]).get("deprecated"))
        return next(current, older[0][1] if older else tagged)


def _line(text: str) -> str:
    """A guess at the line of compatible releases that a version or a range names, such as `4` or `0.35`."""
    found = None if text.startswith(">") else _LINE.search(text.rpartition("||")[2])
    return found[0] if found else ""


def _lines_needed(manifest: Mapping[str, Any]) -> dict[str, str | None]:
    """The line of each dependency on the registry. None for an optional peer, which npm looks up and does not take."""
    optional = {name for name, meta in _own(manifest.get("peerDependenciesMeta")).items() if _own(meta).get("optional")}
    needs = (
        (name, None if group == "peerDependencies" and name in optional else _line(spec))
        for group in reversed(_DEPENDENCY_FIELDS)
        for name, spec in _own(manifest.get(group)).items()
        if isinstance(spec, str)
        and _RANGE.fullmatch(spec)
        and len(name) <= _LONGEST_NAME
        and re.fullmatch(NPM_NAME, name)
    )
    return dict(islice(needs, _MOST_NEEDS))


def _hidden(view: View, tags: Mapping[str, str]) -> set[str]:
    """The held versions that this client would take unasked. The rest stay, so that pinning one gets its date."""
    if _AVOIDS_DEPRECATED.match(view.user_agent):
        return set()
    hidden = set(view.held_back) - set(tags.values()) - set(view.pinned)
    if _PREFERS_LATEST.match(view.user_agent) and "latest" in tags:
        return {version for version in hidden if _precedence(version) < _precedence(tags["latest"])}
    return hidden


def _fields(body: bytes) -> dict[str, msgspec.Raw]:
    try:
        return _FIELDS.decode(body)
    except msgspec.DecodeError:
        # JavaScript allows half a surrogate pair, and a README cut to length can end in one.
        lenient = json.loads(body.decode("utf-8-sig", "replace"))
        return _FIELDS.decode(json.dumps(lenient, ensure_ascii=False).encode("utf-8", "replace"))


def _object(raw: msgspec.Raw | None) -> dict[str, Any]:
    """A JSON object, or an empty one for anything else: one odd version must not break the rest."""
    try:
        value = msgspec.json.decode(raw) if raw is not None else None
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _hashes(dist: Mapping[str, Any]) -> dict[str, str]:
    hashes = {"sha1": shasum.lower()} if isinstance(shasum := dist.get("shasum"), str) and shasum else {}
    for item in str(dist.get("integrity") or "").split():
        algorithm, _, digest = item.partition("?")[0].partition("-")
        if algorithm in HASHES:
            try:
                hashes[algorithm] = base64.b64decode(digest + "==").hex()
            except (binascii.Error, ValueError):
                hashes[algorithm] = "unreadable"
    return hashes


def _disarm(manifest: dict[str, Any], signed: bool) -> None:
    scripted = any(scripts(manifest, INSTALL_EVENTS))
    # A folder of the tarball is inspected with it, and fetches nothing.
    remote = {name for name, spec in foreign_dependencies(manifest) if not signed and folder_of(name, spec) is None}
    if not scripted and not remote:
        return
    # JavaScript turns this key into inherited ones, which would bring back what is removed here.
    manifest.pop("__proto__", None)
    if scripted:
        declared = _own(manifest.get("scripts")).items()
        # npm turns to the tarball's scripts only if it finds none of these here, `prepare` included.
        manifest["scripts"] = {f"gated:{event}" if event in FOLDER_EVENTS else event: run for event, run in declared}
        manifest["hasInstallScript"] = True
    for group in _DEPENDENCY_FIELDS:
        if remote and group in manifest:
            manifest[group] = {name: spec for name, spec in _own(manifest[group]).items() if name not in remote}


def _own(table: object) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key != "__proto__"} if isinstance(table, dict) else {}


def _precedence(version: str) -> tuple[int, int, int, bool, list[tuple[bool, int, str]]]:
    """Orders versions as semver does. The fourth item is true for a release and false for a pre-release."""
    if not (found := _SEMVER.match(version)):
        return (-1, 0, 0, False, [])
    labels = found[4].split(".") if found[4] else []
    ranks = [(False, len(label), label) if label.isdigit() else (True, 0, label) for label in labels]
    return (int(found[1]), int(found[2]), int(found[3]), not labels, ranks)
