"""What a database must offer. Every failure is a StoreError."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol


class Event(NamedTuple):
    """One row of the trace. `body` is what is hashed; the other columns repeat parts of it, for the indexes."""

    writer: str
    n: int
    type: str
    ref: str
    time: str
    session: str | None
    call_id: str | None
    tool: str | None
    host: str | None
    verdict: str | None
    violation_type: str | None
    body: str
    hash: str


class Entry(NamedTuple):
    space: str
    key: str
    value: str | None
    """JSON, or None for an entry that was deleted."""
    expires: float | None


class Backend(Protocol):
    async def append(self, events: Sequence[Event]) -> None:
        """Commit all of these or none."""

    async def put(self, entries: Sequence[Entry]) -> None: ...

    async def changes(self, since: int) -> tuple[int, list[Entry]]:
        """The entries written after version `since`, and the version to ask from next time."""

    async def purge(self, now: float) -> None:
        """Drop entries that have expired."""

    async def close(self) -> None: ...


class Source(Protocol):
    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> Iterator[tuple[Any, ...]]:
        """Stream the result of a query with `?` placeholders."""

    def close(self) -> None: ...
