"""The digest that each file name had when the gate first saw it. Unlike the cache, this is never evicted."""

import json
import os
import tempfile
from pathlib import Path

from egressproxy.errors import EgressError
from egressproxy.packages.cache import key_of

_VERSION = 1


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def first_seen(self, ecosystem: str, name: str, filename: str, sha256: str) -> str:
        """The digest on record for this file, which is `sha256` if there was none."""
        key = key_of(ecosystem, name, filename)
        path = self._folder / key[:2] / f"{key}.json"
        try:
            # A power cut can leave a new file empty. That lost the digest already, and must not block the package.
            if not (content := path.read_bytes()):
                path.unlink()
        except FileNotFoundError:
            content = b""
        if not content:
            entry = {"version": _VERSION, "package": f"{ecosystem}:{name}", "filename": filename, "sha256": sha256}
            if _create(path, json.dumps(entry).encode()):
                return sha256
        try:
            entry = json.loads(content or path.read_bytes())
            if entry["version"] != _VERSION:
                raise EgressError(f"{path} was written by a newer egressproxy. Upgrade this one.")
            return str(entry["sha256"])
        except (ValueError, KeyError, TypeError) as error:
            raise EgressError(
                f"{path}, the first digest of {filename}, is damaged. Delete it to start anew."
            ) from error


def _create(path: Path, content: bytes) -> bool:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
        draft.write(content)
        draft.flush()
        # Unlike a rename, a link fails when another process was first.
        try:
            os.link(draft.name, path)
        except FileExistsError:
            return False
    return True
