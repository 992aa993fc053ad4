"""Writing the trace, with group commit.

Everything passes through the redactor here, so no caller can store a secret by forgetting to.

1. A lone verdict is committed at once. Those that arrive in one turn of the loop share a commit.
2. When more wait than one commit takes, calls take turns, and each call's events keep their order.
3. No outcome is dropped for lack of room. A call's next verdict waits behind its outcomes, which bounds their number.
4. In a trace that was deleted or replaced, a new chain says so, and repeats the policy and all that is still open.
5. Only so many wait behind a commit that hangs, since their clients may have left. The rest fail at once.
"""

import asyncio
import logging
import os
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count
from time import monotonic
from typing import Any, NamedTuple

from egressproxy.errors import StoreError
from egressproxy.secrets.redact import Redactor
from egressproxy.state import State
from egressproxy.store import open_backend
from egressproxy.store.backend import Backend, ChainLost
from egressproxy.store.shared import Shared
from egressproxy.text import shorten, storable, timestamp
from egressproxy.trace.chain import LOST, Head, extend
from egressproxy.trace.job_labels import job_labels
from egressproxy.trace.record import WHOSE, Record, new_id
from egressproxy.trace.upkeep import keep_tallies
from egressproxy.trace.who import Who, machine_name

log = logging.getLogger(__name__)

_BATCH = 256
_OUTCOME_DELAY = 0.02
_RETRY_DELAY = 1.0
_HUNG_SECONDS, _MOST_BEHIND = 2.0, 4096
_LOOK_SECONDS, _LOOKS_A_SWEEP = 0.25, 40
_MAX_TEXT = 8192
_MAX_HEADERS, _MAX_HEADER = 100, 1024
_URLS = frozenset({"url", "rerouted_to"})
_HEADERS = frozenset({"headers", "response_headers"})
# Every other string is redacted. The proxy makes these itself, and a policy's `files` come redacted already.
_SAFE = frozenset(
    {
        *("id", "time", "kind", "verdict", "violation_type", "attribution", "client", "address", "http_version"),
        *("policy_digest", "digests", "files", "user_source", "call_key"),
    }
)
_NAMES = frozenset({"session", "call_id", "tool", "host"})


class _Pending(NamedTuple):
    type: str
    ref: str
    time: str
    data: dict[str, Any]
    committed: "asyncio.Future[None] | None"
    number: int
    call: str | None


class Trace:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._queue: deque[_Pending] = deque()
        self._flusher: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._listeners: list[Callable[[Record], None]] = []
        self._queued = 0
        self._committing_since: float | None = None
        self._behind = 0
        """How many have come to wait since the latest commit began."""
        self._draining = self._crowded = self._hurried = False
        self._flushes: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._policy: _Pending | None = None
        self._calls: dict[str, _Pending] = {}
        self._unfinished: dict[str, _Pending] = {}
        """The verdict that each outcome to come belongs to, by the id that its caller knows."""
        self._opening: list[_Pending] = []
        """What a new chain has yet to begin with."""
        self._orphans: set[str] = set()
        """Open records that a restored copy has in an earlier chain, which no other chain may complete."""
        self.machine = machine_name()
        self.own = Who.account(os.geteuid(), job_labels(os.environ))
        """This process's account, and its CI job or pod."""
        self.whose: Callable[[Record], Who] = lambda _: self.own
        """Is asked about each record that has no `user` field. A proxy looks among its calls."""
        self.labels: dict[str, str] = {}
        """The operator's, for every record and call. No caller can replace one."""
        self.redactor = Redactor()
        self.head = Head(os.urandom(8).hex())
        """The last event that this writer committed."""
        self.failure: StoreError | None = None
        """Why the latest commit failed, until one succeeds."""

    def listen(self, listener: Callable[[Record], None]) -> None:
        """Call `listener` with each record of this process once it is complete: redacted, without empty fields."""
        self._listeners.append(listener)

    def stamp(self, who: Record) -> Record:
        """The `user`, `user_source`, `machine` and `labels` that this writer records for these fields."""
        labels = (who.get("labels") or {}) | self.labels if self.labels else who.get("labels")
        return {"user": who["user"], "user_source": who.get("user_source"), "machine": self.machine, "labels": labels}

    def signature(self) -> Record:
        """Whose this process is, redacted, for its checkpoints."""
        return dict.fromkeys(WHOSE) | self._clean(self.stamp(self.own.fields()))

    async def verdict(self, fields: Record) -> Record:
        """Commit a record's verdict, or raise StoreError. With `duration_ms` set it is complete and has no outcome."""
        who = fields if "user" in fields else self.whose(fields).fields()
        record = self._clean(fields | self.stamp(who))
        ref, time = record.pop("id", None) or new_id(), record.pop("time", None) or timestamp()
        try:
            await self._add("verdict", ref, time, record)
        except asyncio.CancelledError:
            self._unfinished.pop(ref, None)
            raise
        record = {"id": ref, "time": time} | record
        if "duration_ms" in record:
            self._announce(record)
        return record

    def outcome(self, verdict: Record, fields: Record) -> None:
        """Queue the outcome of a record that `verdict` returned. It is committed within a few milliseconds."""
        data = self._clean(fields)
        if "verdict" in data:
            # The index of refusals is on this event, so it needs the columns that refusals are filtered by.
            data |= {name: verdict[name] for name in _NAMES if name in verdict}
        self._queued += 1
        self._queue.append(_Pending("outcome", verdict["id"], timestamp(), data, None, self._queued, _call(verdict)))
        if "verdict" in data:
            # Its client may ask another process why it was cut off.
            self._flush_soon()
        else:
            self._flush_later(_OUTCOME_DELAY)
        self._announce(verdict | data)

    async def record(self, kind: str, verdict: str = "allow", **fields: Any) -> Record:
        """Commit a record that is complete at once, such as a `dns`, `guard` or `admin` one."""
        return await self.verdict({"kind": kind, "verdict": verdict, "attribution": "none", "duration_ms": 0} | fields)

    async def event(self, type_: str, ref: str, data: dict[str, Any]) -> None:
        """Commit an event that is not part of a record: a call, a policy, a checkpoint."""
        await self._add(type_, ref, timestamp(), self._clean(data))

    async def flush(self) -> None:
        """Wait until all that was queued before is committed, or has failed. What comes later does not hold it up."""
        if self._queue or self._draining:
            over = asyncio.get_running_loop().create_future()
            self._flushes.append((self._queued, over))
            self._flush_soon()
            await over

    async def watch(self, is_open: Callable[[str], bool]) -> None:
        """Until cancelled, see that a new trace says what became of the last one, even if no request comes."""
        ended: set[str] = set()
        for turn in count():
            await asyncio.sleep(_LOOK_SECONDS)
            if not turn % _LOOKS_A_SWEEP:
                # These expired, or another process closed them. One that is being opened looks so only once.
                before, ended = ended, {key for key in self._calls if not is_open(key)}
                for key in before & ended:
                    del self._calls[key]
            if self._backend.has_lost_chain():
                with suppress(StoreError):
                    await self.record("admin", detail="the trace is written again")

    async def close(self) -> None:
        await self.flush()
        if self._queue:
            log.error("The outcomes of %d requests could not be written. They read as interrupted.", len(self._queue))
        if self._flusher and self._draining:
            await asyncio.shield(self._flusher)
        if self._timer:
            self._timer.cancel()

    def _clean(self, fields: Record) -> Record:
        redactor, clean = self.redactor, {}
        for name, value in fields.items():
            if value is None:
                continue
            if name in _SAFE or type(value) is int:
                pass
            elif name in _URLS:
                value = shorten(redactor.url(value), _MAX_TEXT)
            elif name in _HEADERS:
                pairs = redactor.headers(value[:_MAX_HEADERS])
                value = [[key[:_MAX_HEADER], text[:_MAX_HEADER]] for key, text in pairs]
            else:
                value = self._redacted(value)
                if name in _NAMES and not value.isprintable():
                    value = storable(value)
            clean[name] = value
        return clean

    def _redacted(self, value: Any) -> Any:
        if type(value) is str and value in self.redactor.harmless:
            return value
        if isinstance(value, dict):
            return {self._redacted(key): self._redacted(item) for key, item in value.items()}
        if isinstance(value, (list, tuple)):
            return [self._redacted(item) for item in value]
        if value is None or isinstance(value, (int, float)):
            return value
        return shorten(self.redactor.text(str(value)), _MAX_TEXT)

    def _add(self, type_: str, ref: str, time: str, data: dict[str, Any]) -> "asyncio.Future[None]":
        since = self._committing_since
        if self._behind >= _MOST_BEHIND and since is not None and monotonic() - since >= _HUNG_SECONDS:
            raise StoreError(str(self._note(StoreError("A write to the trace hangs, and too many wait behind it."))))
        self._behind += 1
        loop = asyncio.get_running_loop()
        committed = loop.create_future()
        self._queued += 1
        self._queue.append(_Pending(type_, ref, time, data, committed, self._queued, _call(data)))
        if self._draining or self._crowded or self._hurried:
            self._flush_soon()
        else:
            # Only once in a turn of the loop, so that a caller who records without a pause lets others run.
            self._draining = self._hurried = True
            loop.call_soon(setattr, self, "_hurried", False)
            self._flusher = asyncio.Task(self._drain(), loop=loop, eager_start=True)
        return committed

    def _announce(self, record: Record) -> None:
        for listener in self._listeners:
            try:
                listener(record)
            except Exception:
                log.exception("A listener of the trace failed")

    def _flush_soon(self) -> None:
        if not self._draining:
            self._draining = True
            self._flusher = asyncio.create_task(self._drain())

    def _flush_later(self, delay: float) -> None:
        def due() -> None:
            self._timer = None
            self._flush_soon()

        self._timer = self._timer or asyncio.get_running_loop().call_later(delay, due)

    async def _drain(self) -> None:
        try:
            while self._queue:
                batch = self._next_batch()
                self._committing_since, self._behind = monotonic(), 0
                try:
                    await self._commit(batch)
                except Exception as error:
                    self._fail(batch, error)
                    return
                finally:
                    self._committing_since = None
                self.failure = None
                waiting = [pending.committed for pending in batch if pending.committed]
                for committed in waiting:
                    if not committed.done():
                        committed.set_result(None)
                if waiting:
                    self._crowded = len(waiting) > 1
                if self._queue:
                    self._end_flushes(self._queue[0].number - 1)
                    await asyncio.sleep(0)
        finally:
            self._draining = False
            self._end_flushes(self._queued)

    def _next_batch(self) -> list[_Pending]:
        waiting = list(self._queue)
        self._queue.clear()
        if len(waiting) <= _BATCH:
            return waiting
        share = _fair_share(sorted(Counter(pending.call for pending in waiting).values()))
        batch, taken = list[_Pending](), dict[str | None, int]()
        for pending in waiting:
            if len(batch) < _BATCH and (had := taken.get(pending.call, 0)) < share:
                taken[pending.call] = had + 1
                batch.append(pending)
            else:
                self._queue.append(pending)
        return batch

    def _end_flushes(self, upto: int) -> None:
        while self._flushes and self._flushes[0][0] <= upto:
            if not (over := self._flushes.popleft()[1]).done():
                over.set_result(None)

    async def _commit(self, batch: list[_Pending]) -> None:
        try:
            await self._append(batch)
        except ChainLost as lost:
            await self._start_again(lost)
            await self._append(batch)
        for pending in batch:
            if pending.type == "outcome":
                self._unfinished.pop(pending.ref, None)
                self._orphans.discard(pending.ref)
            elif pending.type == "call":
                self._calls[pending.ref] = pending
            elif pending.type == "call_end":
                self._calls.pop(pending.ref, None)
            elif pending.type == "policy":
                self._policy = pending
            elif pending.type == "verdict" and "duration_ms" not in pending.data and not _given_up(pending):
                self._unfinished[pending.ref] = pending

    async def _append(self, batch: list[_Pending]) -> None:
        while self._opening:
            await self._extend([pending[:4] for pending in self._opening[:_BATCH]])
            del self._opening[:_BATCH]
        rows = []
        for type_, ref, time, data, *_ in batch:
            if type_ == "outcome":
                if ref in self._orphans:
                    continue
                ref = verdict.ref if (verdict := self._unfinished.get(ref)) else ref
            rows.append((type_, ref, time, data))
        if rows:
            await self._extend(rows)

    async def _extend(self, rows: list[tuple[str, str, str, dict[str, Any]]]) -> None:
        head, events = self.head, []
        for row in rows:
            events.append(event := extend(head, *row))
            head = Head(head.writer, event.n, event.hash)
        await self._backend.append(events)
        self.head = head

    async def _start_again(self, lost: ChainLost) -> None:
        kept = await lost.holds("verdict", [verdict.ref for verdict in self._unfinished.values()])
        kept_calls = await lost.holds("call", list(self._calls))
        old, head = self.head, Head(os.urandom(8).hex())
        await self._backend.announce(head.writer)
        said = f"the trace was deleted or replaced while chain {old.writer} had {old.n} events in it"
        log.error("%s A new chain begins in what is there now.", lost)
        notice: Record = {"kind": "admin", "verdict": "allow", "attribution": "none", "duration_ms": 0, "detail": said}
        notice |= self._clean(self.stamp(self.own.fields()))
        self.head = head
        self._opening = [
            _Pending(LOST, new_id(), timestamp(), {"chain": old.writer, "events": old.n}, None, 0, None),
            _Pending("verdict", new_id(), timestamp(), notice, None, 0, None),
            *([self._policy] if self._policy else []),
            # `revoke` takes only a session that the trace knows.
            *(call for key, call in self._calls.items() if key not in kept_calls),
        ]
        for ref, verdict in self._unfinished.items():
            if verdict.ref in kept:
                self._orphans.add(ref)
            else:
                # Under a new id, since the old one may have been shipped or exported.
                self._orphans.discard(ref)
                data = verdict.data | {"notes": (verdict.data.get("notes") or {}) | {"continues": ref}}
                self._unfinished[ref] = verdict._replace(ref=new_id(), data=data)
                self._opening.append(self._unfinished[ref])

    def _note(self, error: Exception) -> StoreError:
        if self.failure is None:
            log.error("%s Requests are refused until it can be written.", error)
        self.failure = error if isinstance(error, StoreError) else StoreError(f"Cannot write the trace: {error!r}.")
        return self.failure

    def _fail(self, batch: list[_Pending], error: Exception) -> None:
        """Whoever waits is told, and so refuses its request. Outcomes, which nobody waits for, are tried again."""
        self._note(error)
        waiting = sorted([*batch, *self._queue], key=lambda pending: pending.number)
        self._queue = deque(p for p in waiting if p.committed is None and isinstance(error, StoreError))
        if lost := sum(p.committed is None for p in waiting) - len(self._queue):
            log.error("The outcomes of %d requests cannot be stored. They read as interrupted.", lost)
        for pending in waiting:
            if pending.committed and not pending.committed.done():
                pending.committed.set_exception(StoreError(str(self.failure)))
        if self._queue:
            self._flush_later(_RETRY_DELAY)


def _is_open(shared: Shared, key: str) -> bool:
    """By the entries that calls/registry.py keeps."""
    entry = shared.get("calls", key)
    return entry is not None and "closed" not in entry


def _given_up(pending: _Pending) -> bool:
    return bool(pending.committed and pending.committed.cancelled())


def _call(fields: Record) -> str | None:
    """Whose turn an event takes."""
    return fields.get("call_id") or fields.get("session") or fields.get("tool")


def _fair_share(demands: list[int]) -> int:
    """The most that one call may put in a batch, given how much each has waiting, least first."""
    room = _BATCH
    for served, demand in enumerate(demands):
        if demand > (share := room // (len(demands) - served)):
            return max(share, 1)
        room -= demand
    return _BATCH


def with_store[T](state: State, action: Callable[[Trace, Shared], Awaitable[T]]) -> T:
    """For a command that has no event loop of its own."""

    async def run() -> T:
        async with open_store(state) as (trace, shared):
            return await action(trace, shared)

    return asyncio.run(run())


@asynccontextmanager
async def open_store(state: State) -> AsyncIterator[tuple[Trace, Shared]]:
    """For the daemon, and for any command that records or changes something. Running proxies see its changes."""
    backend = await open_backend(state)
    trace, shared = Trace(backend), Shared(backend)
    summing = asyncio.create_task(keep_tallies(state, backend, lambda: trace.head.n))
    watching = asyncio.create_task(trace.watch(partial(_is_open, shared)))
    try:
        await backend.announce(trace.head.writer)
        await shared.sync()
        yield trace, shared
    finally:
        summing.cancel()
        watching.cancel()
        await trace.close()
        await backend.close()
