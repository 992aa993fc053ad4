"""Notices when a guarded file is replaced from outside.

Editors and git save by renaming a new file over the old one, and the kernel then drops every mount on it.
"""

import os
from collections.abc import Iterable
from pathlib import Path


class Watch:
    def __init__(self, paths: Iterable[Path]) -> None:
        # Holding each file open keeps its inode number from passing to its replacement.
        self._held = {path: _hold(path) for path in paths}

    def replaced(self) -> set[Path]:
        changed = set()
        for path, held in self._held.items():
            try:
                current = path.lstat()
            except OSError:
                continue
            if held is None or not os.path.samestat(current, os.fstat(held)):
                changed.add(path)
                self._held[path] = _hold(path)
                if held is not None:
                    os.close(held)
        return changed

    def close(self) -> None:
        for held in self._held.values():
            if held is not None:
                os.close(held)


def _hold(path: Path) -> int | None:
    try:
        return os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except OSError:
        return None
