"""The requests that a mirror may be asked, one strict grammar an ecosystem.

A path is decoded once and must then match in full. Servers accept many more spellings than clients send
(`%2Etgz`, `.tgz/`), so what the client wrote is never forwarded: the gate builds its own URL from an `Ask`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from urllib.parse import unquote

from egressproxy.packages.filenames import (
    NPM_NAME,
    NPM_VERSION,
    PYPI_NAME,
    canonical_project,
    releases_named,
    tarball_name,
)

MAX_PATH = 1024


class Kind(StrEnum):
    INDEX = "index"  # every release of one npm or PyPI package
    RELEASE = "release"  # one npm version, or PyPI's JSON API
    ARTIFACT = "artifact"  # an npm or PyPI file, which is inspected
    CORE_METADATA = "core metadata"  # the `.metadata` file beside a Python distribution
    DOWNLOAD = "download"  # a file of another ecosystem, which is traced and not inspected
    QUERY = "query"  # anything else that a client needs and that holds no package


@dataclass(frozen=True, slots=True)
class Ask:
    kind: Kind
    path: str  # decoded, and relative to the registry's root
    name: str | None = None
    version: str | None = None
    filename: str | None = None


def decode(raw_path: str) -> str | None:
    """The path decoded once, without its query or first slash; None when a server might read it another way."""
    path = unquote(raw_path.partition("?")[0])
    if len(path) > MAX_PATH or not re.fullmatch(r"/[!-~]*", path) or re.search(r"[%\\;?#]|//|/\.\.(?:/|$)", path):
        return None
    # apt asks a flat repository for `/./InRelease`.
    path = re.sub(r"/\.(?=/)", "", path)
    return None if path.endswith("/.") else path[1:]


def parse(ecosystem: str, method: str, path: str) -> Ask | None:
    """What a decoded path below a registry's root asks for, or None when it is no part of an install."""
    if method in ("GET", "HEAD"):
        return _GRAMMARS[ecosystem](path)
    if method == "POST" and ecosystem == "npm" and _NPM_AUDIT.fullmatch(path):
        return Ask(Kind.QUERY, path)
    return None


def parse_file(ecosystem: str, path: str) -> Ask | None:
    """The download that a path ends in, for hosts whose folders follow no known layout."""
    if ecosystem == "pypi":
        return _distribution(path)
    if ecosystem == "npm":
        before, separator, after = path.rpartition("/-/")
        scope, _, base = before.rpartition("/")
        scope = scope.rpartition("/")[2]
        return _tarball(f"{scope}/{base}/-/{after}" if scope.startswith("@") else f"{base}{separator}{after}")
    ask = _GRAMMARS[ecosystem](path)
    return ask if ask and ask.kind is Kind.DOWNLOAD else None


def parse_json_api(path: str) -> Ask | None:
    """PyPI's JSON API, which poetry uses for its default source."""
    found = re.fullmatch(rf"pypi/({PYPI_NAME})(?:/([A-Za-z0-9._!+-]+))?/json/?", path)
    return Ask(Kind.RELEASE, path, canonical_project(found[1]), found[2]) if found else None


_NPM_AUDIT = re.compile(r"-/npm/v1/security/(?:advisories/bulk|audits(?:/quick)?)")
_NPM_QUERY = re.compile(
    rf"-/(?:ping|v1/search|npm/v1/keys|npm/v1/attestations/{NPM_NAME}@{NPM_VERSION}|package/{NPM_NAME}/dist-tags)"
)
_NPM_DOCUMENT = re.compile(rf"({NPM_NAME})(?:/([A-Za-z0-9][A-Za-z0-9._+-]*))?/?")
# Before the file name, Artifactory and GitLab repeat the scope, and Gitea puts the version.
_NPM_TARBALL = re.compile(rf"({NPM_NAME})/-/(?:([^/]+)/)?([^/]+)\.tgz")
_GITHUB_TARBALL = re.compile(rf"download/({NPM_NAME})/({NPM_VERSION})/[0-9a-f]{{40,64}}")


def _tarball(path: str) -> Ask | None:
    if found := _GITHUB_TARBALL.fullmatch(path):
        return Ask(Kind.ARTIFACT, path, found[1], found[2], tarball_name(found[1], found[2]))
    if not (found := _NPM_TARBALL.fullmatch(path)):
        return None
    name, folder, stem = found.groups()
    scope, _, base = name.rpartition("/")
    version = stem.removeprefix(f"{base}-")
    if version == stem or not re.fullmatch(NPM_VERSION, version) or folder not in (None, scope, version):
        return None
    return Ask(Kind.ARTIFACT, path, name, version, tarball_name(name, version))


def _npm(path: str) -> Ask | None:
    if _NPM_QUERY.fullmatch(path):
        return Ask(Kind.QUERY, path)
    if tarball := _tarball(path):
        return tarball
    found = _NPM_DOCUMENT.fullmatch(path)
    # `-` is a real package, and also the folder of the registry's own API.
    if not found or (found[1] == "-" and found[2]):
        return None
    return Ask(Kind.RELEASE if found[2] else Kind.INDEX, path, found[1], found[2])


def _distribution(path: str) -> Ask | None:
    asked = path.rpartition("/")[2]
    filename = asked.removesuffix(".metadata")
    # An npm tarball's name reads as an sdist's too.
    if "/-/" in path and filename.endswith(".tgz"):
        return None
    if not (readings := releases_named(filename)):
        return None
    return Ask(Kind.ARTIFACT if filename == asked else Kind.CORE_METADATA, path, *readings[0], filename)


def _pypi(path: str) -> Ask | None:
    if distribution := _distribution(path):
        return distribution
    found = re.fullmatch(rf"({PYPI_NAME})/?", path)
    return Ask(Kind.INDEX, path, canonical_project(found[1])) if found else None


def _traced(
    download: str, query: str, name: Callable[[re.Match[str]], str] | None = None
) -> Callable[[str], Ask | None]:
    """The grammar of an ecosystem that is not inspected: `download` has groups `name` and `version`."""

    def grammar(path: str) -> Ask | None:
        if found := re.fullmatch(download, path):
            package = name(found) if name else found["name"]
            return Ask(Kind.DOWNLOAD, path, package, found["version"], path.rpartition("/")[2])
        return Ask(Kind.QUERY, path) if re.fullmatch(query, path) else None

    return grammar


_FOLDERS = r"(?:[^/]+/)*"
_SEMVER = r"\d+\.\d+\.\d[\w.+-]*?"
_CONDA_SUBDIR = r"(?:noarch|(?:linux|osx|win|freebsd|zos|emscripten|wasi)-\w+)"

_GRAMMARS: dict[str, Callable[[str], Ask | None]] = {
    "npm": _npm,
    "pypi": _pypi,
    "cargo": _traced(
        rf"{_FOLDERS}(?P<name>[\w-]+?)(?:(?P<folder>/)|-)(?P<version>{_SEMVER})(?(folder)/download|\.crate)",
        r"config\.json|(?:[12]|3/[\w-]|[\w-]{2}/[\w-]{2})/[\w-]+",
    ),
    "go": _traced(
        r"(?P<name>[^@]+)/@v/(?P<version>v[^/]+)\.zip",
        r"[^@]+/(?:@latest|@v/list|@v/[^/]+\.(?:info|mod))|sumdb/[^/]+/(?:supported|latest|lookup/.+|tile/.+)",
        lambda found: re.sub(r"!([a-z])", lambda letter: letter[1].upper(), found["name"]),
    ),
    "maven": _traced(
        # A snapshot's files carry a timestamp where its folder says SNAPSHOT.
        r"(?P<group>.+)/(?P<artifact>[^/]+)/(?P<version>(?P<base>[^/]+?)(?:SNAPSHOT)?)/(?P=artifact)-(?P=base)[^/]*"
        r"(?<!\.pom)(?<!\.module)(?<!\.md5)(?<!\.sha1)(?<!\.sha256)(?<!\.sha512)(?<!\.asc)",
        rf"{_FOLDERS}(?:[^/]+\.(?:pom|module|md5|sha1|sha256|sha512|asc)|(?:maven-metadata|archetype-catalog)\.xml)"
        r"|\.meta/prefixes\.txt",
        lambda found: f"{found['group'].replace('/', '.')}:{found['artifact']}",
    ),
    "rubygems": _traced(
        rf"{_FOLDERS}gems/(?P<name>[\w.-]+?)-(?P<version>\d+\.[\w.-]+|\d+)\.gem",
        r"versions|names|info/[\w.-]*|(?:latest_|prerelease_)?specs\.4\.8(?:\.gz)?|quick/Marshal\.4\.8/[^/]+\.rz"
        r"|api/v1/dependencies(?:\.json)?|",
    ),
    "conda": _traced(
        rf"{_FOLDERS}{_CONDA_SUBDIR}/(?P<name>[^/]+)-(?P<version>[^/-]+)-[^/-]+\.(?:conda|tar\.bz2)",
        rf"{_FOLDERS}[\w.-]+\.(?:json|json\.zst|json\.bz2|jlap|msgpack\.zst)",
    ),
    "apt": _traced(
        rf"{_FOLDERS}(?P<name>[a-z0-9][a-z0-9.+-]+)_(?P<version>[^/_]+?)"
        r"(?:_[a-z0-9-]+\.[ud]?deb|\.dsc|\.diff\.gz|(?:\.orig[\w-]*|\.debian)?\.tar\.\w+(?:\.asc)?)",
        rf"{_FOLDERS}(?:dists/.+|by-hash/\w+/\w+|(?:InRelease|Release|Packages|Sources|Translation-\w+|en)(?:\.\w+)?)",
    ),
}
