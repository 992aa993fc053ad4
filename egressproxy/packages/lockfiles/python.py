"""uv.lock and poetry.lock. Both cover every platform, so markers decide which of their releases are installed."""

import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from packaging.utils import canonicalize_name
from packaging.version import Version

from egressproxy.packages.filenames import PYPI_NAME
from egressproxy.packages.lockfiles.machine import Machine
from egressproxy.packages.lockfiles.model import Locked, Lockfile, hash_digests

type _Package = dict[str, Any]


def uv_lock(text: str, machine: Machine) -> Lockfile:
    document = tomllib.loads(text)
    if document["version"] != 1:
        raise ValueError(f"it has format {document['version']}, and this egressproxy reads 1")
    found = Lockfile()
    for package in _installed(document, machine):
        source = package["source"]
        files = [*package.get("wheels", []), *([package["sdist"]] if "sdist" in package else [])]
        if "://" in source.get("registry", ""):
            urls = tuple(file["url"] for file in files if "url" in file)
            found.releases.append(release(package["name"], package["version"], _hashes(files), urls))
        elif url := source.get("git") or source.get("url"):
            found.direct.append(f"{package['name']} from {url}")
    return found


def _installed(document: dict[str, Any], machine: Machine) -> Iterator[_Package]:
    """The packages that the project reaches on this machine, with all of its extras and groups."""
    packages: list[_Package] = document.get("package", [])
    by_name = defaultdict(list)
    for index, package in enumerate(packages):
        by_name[package["name"]].append(index)
    needed = {edge["name"] for package in packages for edge in _edges(package)}
    manifest = document.get("manifest", {})
    named = {*manifest.get("members", []), *(item["name"] for item in manifest.get("requirements", []))}
    pending = [
        index
        for index, package in enumerate(packages)
        if package["name"] in named
        or package["name"] not in needed
        or package["source"].keys() & {"editable", "virtual"}
    ]
    reached = set(pending)
    while pending:
        for edge in _edges(packages[pending.pop()]):
            if machine.meets(edge.get("marker")):
                for index in set(by_name[edge["name"]]) - reached:
                    if edge.get("version") in (None, packages[index].get("version")):
                        reached.add(index)
                        pending.append(index)
    return (packages[index] for index in sorted(reached))


def _edges(package: _Package) -> Iterator[dict[str, Any]]:
    yield from package.get("dependencies", [])
    for table in "optional-dependencies", "dev-dependencies":
        for group in package.get(table, {}).values():
            yield from group


def poetry_lock(text: str, machine: Machine) -> Lockfile:
    document = tomllib.loads(text)
    metadata = document["metadata"]
    if int(metadata.get("lock-version", "1").partition(".")[0]) > 2:
        raise ValueError(f"it has format {metadata['lock-version']}, and this egressproxy reads up to 2")
    found = Lockfile()
    for package in document.get("package", []):
        markers = package.get("markers")
        # A table gives the marker of each group that has one.
        by_group = [markers.get(group) for group in package["groups"]] if isinstance(markers, dict) else [markers]
        source = package.get("source", {})
        if not any(map(machine.meets, by_group)) or source.get("type") in ("directory", "file"):
            continue
        if source.get("type") in ("git", "url"):
            found.direct.append(f"{package['name']} from {source['url']}")
        else:
            files = package.get("files") or metadata.get("files", {}).get(package["name"], [])
            found.releases.append(release(package["name"], package["version"], _hashes(files)))
    return found


def release(name: str, version: str, hashes: list[str], urls: tuple[str, ...] = ()) -> Locked:
    if not re.fullmatch(PYPI_NAME, name):
        raise ValueError(f"{name!r} is not the name of a package")
    return Locked("pypi", canonicalize_name(name), str(Version(version)), urls, hash_digests(hashes))


def _hashes(files: list[dict[str, Any]]) -> list[str]:
    return [file["hash"] for file in files if "hash" in file]
