"""A file of writes that the database has yet to take: a header line, then one line for each batch.

Its process holds a lock on it. One that nobody holds was left by a process that ended, and is anyone's to send.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from egressproxy.errors import StoreError
from egressproxy.files import locked

FORMAT = 1
MAX_BYTES = 1 << 30


class Spool:
    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self._file = open(descriptor, "rb")  # noqa: SIM115
        self._size = os.fstat(descriptor).st_size
        self._sent = 0

    @classmethod
    def create(cls, folder: Path, trace_id: str) -> "Spool":
        path = folder / f"{trace_id}-{os.urandom(8).hex()}.jsonl"
        # Nobody may find it in the moment between its making and its locking.
        with locked(folder / ".lock"):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        return cls(path, descriptor)

    @classmethod
    def abandoned(cls, folder: Path, trace_id: str) -> Iterator["Spool"]:
        for path in sorted(folder.glob(f"{trace_id}-*.jsonl")):
            with locked(folder / ".lock"):
                try:
                    spool = cls(path, os.open(path, os.O_RDWR))
                except FileNotFoundError:
                    continue
                try:
                    fcntl.flock(spool._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    spool.close()
                    continue
            yield spool

    def add(self, batch: dict[str, Any]) -> None:
        """On disk when this returns. Raises OSError, and then nothing of the batch is."""
        if self._size > MAX_BYTES:
            raise OSError(0, f"it has reached its limit of {MAX_BYTES >> 30} GiB")
        data = "".join(json.dumps(line) + "\n" for line in ([batch] if self._size else [{"version": FORMAT}, batch]))
        descriptor = self._file.fileno()
        try:
            if os.pwrite(descriptor, data.encode(), self._size) < len(data):
                raise OSError(0, "its disk is full")
            os.fsync(descriptor)
        except OSError:
            os.ftruncate(descriptor, self._size)
            raise
        self._size += len(data)

    @property
    def is_sent(self) -> bool:
        return self._sent >= self._size

    def unsent(self, limit: int) -> tuple[list[dict[str, Any]], int]:
        """The next batches, of about `limit` bytes, and the place to give to `mark_sent` afterwards."""
        batches, place, size = list[dict[str, Any]](), self._sent, self._size
        with self.path.open("rb") as file:
            file.seek(place)
            while place < min(size, self._sent + limit):
                line = file.readline()
                if not line.endswith(b"\n"):
                    # Its process died while writing it, so nothing was done on the strength of it.
                    return batches, size
                batches += self._parse(line, place)
                place += len(line)
        return batches, place

    def mark_sent(self, place: int) -> int:
        """Returns how many bytes that adds."""
        added, self._sent = place - self._sent, place
        return added

    def _parse(self, line: bytes, place: int) -> list[dict[str, Any]]:
        try:
            batch = dict(json.loads(line))
            if place == 0 and batch["version"] > FORMAT:
                raise StoreError(f"The spool {self.path} is from a newer release. Upgrade egressproxy to send it.")
        except (ValueError, TypeError, KeyError):
            raise StoreError(f"The spool {self.path} is damaged at byte {place}, and was left as it is.") from None
        return [batch] if place else []

    def close(self) -> None:
        if self.is_sent:
            self.path.unlink(missing_ok=True)
        self._file.close()
