"""Source and lock files that are installed wherever the tests run: Python's library, our dependencies and npm."""

import itertools
import os
import shutil
import sysconfig
from pathlib import Path

import aiohttp

from tests.secrets.wire import select

_SUFFIXES = {".py", ".pyi", ".js", ".cjs", ".mjs", ".ts", ".json", ".c", ".h", ".sh", ".css", ".html", ".md", ".lock"}
_SUFFIXES |= {".toml", ".yaml", ".yml", ".go", ".rs", ".sum"}
_PYTHON = Path(sysconfig.get_path("stdlib"))
FOLDERS = [_PYTHON, Path(aiohttp.__file__).parents[1], Path(shutil.which("npm") or "npm").resolve().parents[1]]


def is_lock_file(path):
    return path.suffix in (".lock", ".sum") or path.stem.endswith("-lock") or path.name == "RECORD"


def files(folders=FOLDERS):
    for root in folders:
        for folder, children, names in os.walk(root):
            children[:] = sorted(child for child in children if child not in ("site-packages", "__pycache__"))
            for path in (Path(folder, name) for name in sorted(names)):
                if (path.suffix in _SUFFIXES or is_lock_file(path)) and path.is_file():
                    yield path


def refused(proxy, origin, paths):
    """Uploads each file as a request's body, and returns those that did not pass."""

    def is_refused(wire, path):
        origin.requests.clear()
        return wire.send(body=path.read_bytes())

    return select(proxy, origin, "ordinary", paths, is_refused)


def holds_a_private_key(path):
    """Judged without the detector: a refusal of such a file is right."""
    lines = [line.strip() for line in path.read_bytes().splitlines()]
    return any(
        line.endswith(b"PRIVATE KEY-----") and b"BEGIN" in line and len(following) in (64, 70, 76)
        for line, following in itertools.pairwise(lines)
    )
