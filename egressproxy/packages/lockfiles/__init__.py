"""Reads the releases that a lockfile would install. No package manager is run."""

import re
from pathlib import Path

import yaml

from egressproxy.errors import EgressError
from egressproxy.files import decode_text
from egressproxy.packages.lockfiles import node, python
from egressproxy.packages.lockfiles.machine import Machine
from egressproxy.packages.lockfiles.model import Locked, Lockfile
from egressproxy.packages.lockfiles.requirements import requirements
from egressproxy.text import shorten

__all__ = ["Locked", "Lockfile", "Machine", "read_lockfile"]

MAX_BYTES = 64 << 20
_FORMATS = "package-lock.json, pnpm-lock.yaml, yarn.lock, uv.lock, poetry.lock or a requirements .txt"
# By content first, so that a copy under another name is read too.
_SIGNS = {
    "package-lock.json": r'\A\s*\{[\s\S]*"lockfileVersion"',
    "pnpm-lock.yaml": r"^lockfileVersion:",
    "yarn.lock": r"^(?:__metadata:|# yarn lockfile v1)",
    "poetry.lock": r"^content-hash = ",
    "uv.lock": r"^requires-python = ",
}


def read_lockfile(path: Path, machine: Machine) -> Lockfile:
    text = _text(path)
    kind = next((kind for kind, sign in _SIGNS.items() if re.search(sign, text, re.MULTILINE)), path.name.lower())
    if conflict := re.search(r"^<{7} ", text, re.MULTILINE):
        line = text.count("\n", 0, conflict.start()) + 1
        raise EgressError(f"{path}:{line} has a merge conflict. Resolve it, then try again.")
    try:
        found = _parse(kind, path, text, machine)
    except (ValueError, yaml.YAMLError) as error:
        raise _unreadable(path, kind, shorten(" ".join(str(error).split()), 300)) from error
    except KeyError as error:
        raise _unreadable(path, kind, f"{error} is missing") from error
    except (TypeError, AttributeError, IndexError, RecursionError) as error:
        raise _unreadable(path, kind, "a value is of the wrong kind") from error
    return Lockfile(list(dict.fromkeys(found.releases)), list(dict.fromkeys(found.direct)), found.unpinned)


def _parse(kind: str, path: Path, text: str, machine: Machine) -> Lockfile:
    match kind:
        case "package-lock.json" | "npm-shrinkwrap.json" if path.name != "bun.lock":
            return node.package_lock(text)
        case "pnpm-lock.yaml":
            return node.pnpm_lock(text)
        case "yarn.lock":
            return node.yarn_lock(text)
        case "uv.lock" if not path.name.startswith(("pylock.", "pyproject.")):
            return python.uv_lock(text, machine)
        case "poetry.lock":
            return python.poetry_lock(text, machine)
    if kind.endswith((".txt", ".in", ".pip")) or kind.startswith("requirements"):
        return requirements(path, _text, machine)
    raise EgressError(f"{path} is not a lockfile that can be scanned. Give {_FORMATS}.")


def _text(path: Path) -> str:
    try:
        if path.exists() and not path.is_file():
            raise EgressError(f"{path} is not a file. Give {_FORMATS}.")
        if path.stat().st_size > MAX_BYTES:
            raise EgressError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for a lockfile.")
        data = path.read_bytes()
    except OSError as error:
        raise EgressError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        return decode_text(data)
    except UnicodeDecodeError:
        # Names and versions are ASCII, so an older encoding can only have changed a comment.
        return data.decode("latin-1").replace("\r\n", "\n")


def _unreadable(path: Path, kind: str, problem: str) -> EgressError:
    return EgressError(
        f"Cannot read {path} as {kind}: {problem}. Correct it, or have its package manager write it again."
    )
