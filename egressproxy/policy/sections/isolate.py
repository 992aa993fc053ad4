"""`isolate:` what a command under `--isolate` sees of the file system, beyond the defaults."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from egressproxy.policy.source import Node

_VARIABLE = re.compile(r"\$(?:\{(\w+)\}|(\w+))")


@dataclass(frozen=True)
class Isolate:
    """Paths as written. They depend on who launches and where, so only a launch can `expand` them."""

    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    hide: tuple[str, ...] = ()
    sockets: tuple[str, ...] = ()


def parse(node: Node | None) -> Isolate:
    options = node.mapping("read", "write", "hide", "sockets") if node else {}
    return Isolate(**{key: tuple(map(_path, value.sequence())) for key, value in options.items()})


def _path(node: Node) -> str:
    if node.value is None:
        raise node.error("this entry is empty", 'write a path; the home folder needs quotes, as in "~"')
    text = node.text()
    if "\0" in text:
        raise node.error("a path cannot hold a NUL character", "remove it")
    if "*" in text:
        raise node.error(f"{text!r} has a wildcard", "name the file or its folder; a folder covers all below it")
    if text.startswith("~") and text.partition("/")[0] != "~":
        raise node.error(f"{text!r} names another user's home folder", "write ~/ for your own, or the full path")
    if os.path.normpath(text) in ("/", "//") or os.path.normpath(text).split("/")[:2] == ["", "proc"]:
        raise node.error(f"{text!r} would undo the sandbox", "list only the folders that the command needs")
    return text


def expand(entries: Iterable[str], *, project: Path, home: Path, env: Mapping[str, str]) -> list[Path]:
    """Absolute paths. An entry whose variable is unset is left out, and a relative one is under the project."""
    paths = []
    for entry in entries:
        if all(env.get(braced or bare) for braced, bare in _VARIABLE.findall(entry)):
            text = _VARIABLE.sub(lambda match: env[match[1] or match[2]], entry)
            paths.append(home / text[1:].lstrip("/") if entry.startswith("~") else project / text)
    return paths
