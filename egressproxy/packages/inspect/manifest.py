"""What a package.json, a version in the registry's metadata or an entry of a shrinkwrap asks a client to do."""

import json
import re
from collections.abc import Iterator
from typing import Any

from egressproxy.packages.inspect.limits import MAX_JSON_VALUES, Malformed, quoted

type Manifest = dict[str, Any]

INSTALL_EVENTS = ("preinstall", "install", "postinstall")
# A package that is linked from a folder is built as a checkout is.
FOLDER_EVENTS = (*INSTALL_EVENTS, "prepare")

_NAME = r"(?:@[^@/:\\]+/)?[^@/:\\]+"
_RANGE = r"(?!\s*\.)[^/:\\]*(?<!\.tgz)(?<!\.tar)(?<!\.tar\.gz)"
# Listing what is safe, because every client adds protocols. The last two resolve only within the user's own project.
_FROM_REGISTRY = re.compile(rf"{_RANGE}|npm:{_NAME}(?:@{_RANGE})?|(?:workspace|catalog):[^/:\\]*", re.IGNORECASE)
_PLAIN_NAME = re.compile(_NAME)
_FOLDER = re.compile(r"(?:(?:file|link|portal):|(?=\.))([\w.@+/-]{0,500})(?<!\.tgz)(?<!\.tar)(?<!\.gz)", re.IGNORECASE)


def readings(content: bytes, path: str) -> list[Manifest]:
    """A JSON object as parsers read it: when a key is repeated, most keep the last value and some the first."""
    repeated = False

    def keep_last(pairs: list[tuple[str, Any]]) -> Manifest:
        nonlocal repeated
        found = dict(pairs)
        repeated = repeated or len(found) != len(pairs)
        return found

    if sum(map(content.count, b",[{")) > MAX_JSON_VALUES:
        raise Malformed(f"{quoted(path)} has more than {MAX_JSON_VALUES:,} values")
    text = content.decode("utf-8-sig", "replace")
    try:
        # Numbers are never used, and a long one is slow to convert.
        found = [json.loads(text, object_pairs_hook=keep_last, parse_int=float)]
        if repeated:
            found.append(json.loads(text, object_pairs_hook=lambda pairs: dict(reversed(pairs)), parse_int=float))
    except (ValueError, RecursionError) as error:
        raise Malformed(f"{quoted(path)} is not valid JSON ({error})") from error
    if not isinstance(found[0], dict):
        raise Malformed(f"{quoted(path)} is not a JSON object")
    return found


def table(value: object) -> Manifest:
    """An object's keys as JavaScript sees them after a copy, which turns a `__proto__` key into inherited keys."""
    if isinstance(value, list):
        return {str(index): item for index, item in enumerate(value)}
    found: Manifest = {}
    while isinstance(value, dict):
        for key, item in value.items():
            found.setdefault(key, item)
        value = value.get("__proto__")
    found.pop("__proto__", None)
    return found


def scripts(manifest: Manifest, events: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    declared = table(table(manifest).get("scripts"))
    for event in events:
        if command := declared.get(event):
            yield event, command if isinstance(command, str) else "(not a string)"


def declares_bundle(manifest: Manifest) -> bool:
    manifest = table(manifest)
    return bool(manifest.get("bundleDependencies") or manifest.get("bundledDependencies"))


def foreign_dependencies(manifest: Manifest, *, development: bool = False) -> Iterator[tuple[str, str]]:
    """The name and spec of each dependency that is installed, but not from the registry."""
    manifest = table(manifest)
    peers = table(manifest.get("peerDependenciesMeta"))
    fields = ["dependencies", "optionalDependencies", "peerDependencies"] + ["devDependencies"] * development
    for field in fields:
        for name, spec in _specs(manifest.get(field)):
            if field == "peerDependencies" and table(peers.get(name)).get("optional") is True:
                continue
            if not (_PLAIN_NAME.fullmatch(name) and is_from_registry(spec)):
                yield name, spec


def _specs(value: object) -> Iterator[tuple[str, str]]:
    # Very old packages list "name@spec" strings, which npm still turns into a table.
    if isinstance(value, str):
        value = re.split(r"[\s,]+", value)
    if isinstance(value, list):
        for item in value:
            if isinstance(item, str) and (match := re.match(r"(@?[^@\s<>=]+)[@\s]?(.*)", item.strip(), re.DOTALL)):
                yield match[1], match[2]
        return
    for name, spec in table(value).items():
        while isinstance(spec, list) and spec:  # a client that joins it to the name gets its text
            spec = spec[0]
        if isinstance(spec, str):
            yield name, spec


def is_from_registry(spec: str) -> bool:
    return _FROM_REGISTRY.fullmatch(spec.strip()) is not None


def folder_of(name: str, spec: str) -> str | None:
    """The relative path, if a dependency is on a folder and is spelled so plainly that all clients agree on which."""
    match = _FOLDER.fullmatch(spec)
    return match[1] if match and _PLAIN_NAME.fullmatch(name) else None
