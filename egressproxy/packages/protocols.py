"""Recognises a registry download by its protocol, whatever host it is aimed at.

This reading is as loose as `grammar` is strict: it has to see through every spelling that some server accepts,
while leaving ordinary files (a source archive, a release's `.deb`) to the rules.
"""

import posixpath
import re
from collections.abc import Collection, Mapping
from urllib.parse import unquote

from egressproxy.packages import grammar
from egressproxy.packages.filenames import SOURCE_SUFFIXES, releases_named

_NPM_CLIENT = re.compile(r"(?:npm|pnpm|yarn)/")
# bun, and yarn 4 by the name of its HTTP library. Programs use both too, so only npm's own ending counts.
_SHARED_CLIENT = re.compile(r"Bun/|got\b")
_PYPI_CLIENT = re.compile(r"(?:pip|uv|poetry|pdm|unearth)/", re.IGNORECASE)
_PYPI_FOLDER = re.compile(r"(?:^|/)(?:packages|simple|pypi|\+[ef]|\+simple)/")
# uv fetches interpreters as archives. They are not packages.
_INTERPRETER = re.compile(r"(?:cpython|pypy|graalpy|pyodide)[-0-9]")

# What must be in a path, beyond the file's name, before it counts as that ecosystem's registry.
_LAYOUTS = {
    "cargo": re.compile(r"\.crate$|(?:^|/)crates/"),
    "go": re.compile(r"/@v/"),
    "maven": re.compile(r"\.(?:jar|war|aar|ear)$"),
    "rubygems": re.compile(r"(?:^|/)gems/"),
    "conda": re.compile(r"\.(?:conda|tar\.bz2)$"),
    "apt": re.compile(r"(?:^|/)pool/"),
}


def recognise(ecosystems: Collection[str], raw_path: str, headers: Mapping[str, str]) -> str | None:
    """Which of `ecosystems` this GET downloads from, if any. Header names are in lower case."""
    path = _loosely(raw_path)
    if "npm" in ecosystems and _is_npm(path, headers):
        return "npm"
    if "pypi" in ecosystems and _is_pypi(path, headers):
        return "pypi"
    for ecosystem, layout in _LAYOUTS.items():
        by_client = ecosystem == "apt" and "APT-" in headers.get("user-agent", "")
        if ecosystem in ecosystems and (by_client or layout.search(path)) and grammar.parse_file(ecosystem, path):
            return ecosystem
    return None


def could_be_artifact(raw_path: str) -> bool:
    """Whether an npm or PyPI mirror might answer this path, however it is spelled, with a package."""
    path = _loosely(raw_path).lower()
    return "/-/" in path or any(part.endswith((*SOURCE_SUFFIXES, ".whl", ".egg")) for part in path.split("/"))


def _loosely(raw_path: str) -> str:
    path = unquote(unquote(unquote(raw_path.partition("?")[0]))).replace("\\", "/")
    path = posixpath.normpath("/" + re.sub(r";[^/]*", "", path))
    return path.strip("/ ")[-grammar.MAX_PATH :]


def _is_npm(path: str, headers: Mapping[str, str]) -> bool:
    if "application/vnd.npm.install" in headers.get("accept", "") or headers.get("pacote-req-type") == "packument":
        return True
    if path.lower().endswith(".tgz") and re.search(r"/-/(?:[^/]+/)?[^/]+$", path):
        return True
    agent = headers.get("user-agent", "")
    if _NPM_CLIENT.match(agent):
        return path.lower().endswith((".tgz", ".tar.gz", ".tar"))
    return _SHARED_CLIENT.match(agent) is not None and path.lower().endswith(".tgz")


def _is_pypi(path: str, headers: Mapping[str, str]) -> bool:
    filename = path.rpartition("/")[2].removesuffix(".metadata")
    if "application/vnd.pypi.simple" in headers.get("accept", "") or filename.lower().endswith(".whl"):
        return True
    if _PYPI_CLIENT.match(headers.get("user-agent", "")):
        return filename.endswith(SOURCE_SUFFIXES) and not _INTERPRETER.match(filename)
    # A Go module may be called `simple`, and the zip of a pseudo-version reads as an sdist.
    return bool(_PYPI_FOLDER.search(path) and releases_named(filename) and not grammar.parse_file("go", path))
