"""A published `npm-shrinkwrap.json`, from which npm installs a package's dependencies without asking the registry."""

import re
from collections.abc import Iterator

from egressproxy.packages.inspect import manifest
from egressproxy.packages.inspect.findings import MAX_TEXT, Collector
from egressproxy.packages.inspect.manifest import Manifest, table

PATH = "npm-shrinkwrap.json"

# No user name, backslash or dot segment, so that every URL parser finds the same host and folder. The ending keeps
# out a git host's URL, which npm would clone.
_DOWNLOAD = re.compile(r"https?://[\w.-]+(?::\d+)?(?:/(?!\.)(?:[\w.@~+-]|%2[fF]|%40)+)+\.tgz(?:#[0-9a-f]+)?", re.ASCII)


def inspect(lock: Manifest, found: Collector) -> bool:
    """Collect what the file asks for, and say whether it declares bundled packages."""
    bundles = False
    for name, entry in _entries(lock):
        bundles |= bool(entry.get("inBundle") or entry.get("bundled") or manifest.declares_bundle(entry))
        # npm takes the entry for the package's manifest.
        for event, command in manifest.scripts(entry, manifest.INSTALL_EVENTS):
            found.script(event, PATH, command)
        for dependency, spec in manifest.foreign_dependencies(entry):
            found.dependency(dependency, spec, PATH)
        resolved, version = entry.get("resolved"), entry.get("version")
        if resolved:
            _source(name, resolved if isinstance(resolved, str) else "(not a string)", found)
        elif entry.get("link"):
            found.dependency(name, "a link", PATH)
        if isinstance(version, str) and not manifest.is_from_registry(version):
            _source(name, version, found)
        # The oldest format falls back on the spec that the package was first installed from.
        origin = entry.get("from")
        if not resolved and isinstance(origin, str):
            spec = origin.removeprefix(f"{name}@")
            if spec != name and not manifest.is_from_registry(spec):
                _source(name, spec, found)
    return bundles


def _source(name: str, spec: str, found: Collector) -> None:
    download = len(spec) <= MAX_TEXT and _DOWNLOAD.fullmatch(spec)
    found.dependency(name, spec, PATH, group="locked" if download else "remote")


def _entries(lock: Manifest) -> Iterator[tuple[str, Manifest]]:
    lock = table(lock)
    for location, entry in table(lock.get("packages")).items():
        if location:
            yield location.rpartition("node_modules/")[2], table(entry)
    pending = [lock]
    while pending:
        for name, value in table(pending.pop().get("dependencies")).items():
            entry = table(value)
            pending.append(entry)
            yield name, {**entry, "dependencies": entry.get("requires")}
