"""A quick way through what is plainly in order.

Nothing here names a fault. An event or a block of sums that it cannot vouch for gets the full check.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from operator import itemgetter
from typing import Annotated, Any

import msgspec

from egressproxy.errors import StoreError
from egressproxy.store.backend import Source
from egressproxy.trace.chain import Envelope
from egressproxy.trace.tallies import BLOCK, GRAINS, KEY, Tallies

# Within these bounds a database reads and sums a number as Python does.
_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 48)] | None
LONGEST = 4300
"""A longer body could hold a number that `json` refuses to read and msgspec passes over."""


class Data(msgspec.Struct, gc=False):
    session: str | None = None
    call_id: str | None = None
    tool: str | None = None
    host: str | None = None
    verdict: str | None = None
    violation_type: str | None = None
    port: _Count = None
    bytes_out: _Count = None
    bytes_in: _Count = None
    duration_ms: float | msgspec.UnsetType | None = msgspec.UNSET


class _Body(Envelope):
    data: Data


_decode = msgspec.json.Decoder(_Body).decode


def data_of(row: tuple[Any, ...]) -> Data | None:
    """Of a position and an Event's fields, if the body is an event and the columns agree with it."""
    _, writer, n, type_, ref, time, session, call_id, tool, host, verdict, violation_type, text, _ = row
    try:
        body = _decode(text)
    except (msgspec.MsgspecError, ValueError, TypeError, RecursionError):
        return None
    data = body.data
    placed = body.writer == writer and body.n == n and body.type == type_ and body.ref == ref and body.time == time
    named = data.session == session and data.call_id == call_id and data.tool == tool and data.host == host
    judged = data.verdict == verdict and data.violation_type == violation_type
    return data if placed and named and judged and type(text) is str and type(n) is int else None


Summand = list[Any]
"""A record: the fields of KEY, its bytes out and in, its time, its position, and whether all of that is final."""
_VERDICT, _VIOLATION, _OUT, _IN, _TIME, _POSITION, _FINAL = range(4, 11)
_SUMMED = itemgetter(_OUT, _IN, _TIME, _POSITION)


class Sums:
    """Sums the records as the walk passes them, so that the database need not read them all again.

    It holds two blocks at most. What it finds counts only if the walk finds no fault: each record then has at most one
    outcome, which comes after it.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._blocks: dict[int, list[Summand]] = {}
        self._right: set[int] = set()
        self._current: list[Summand] = []
        self._end = 0

    @cached_property
    def _tallies(self) -> Tallies:
        return Tallies(self._source)

    def begin(self, position: int, time: str, data: Data | None) -> Summand | None:
        """Returns what to pass to `finish` with the record's outcome."""
        if not self._end - BLOCK < position <= self._end:
            block = (position - 1) // BLOCK
            self._settle(before=block - 1)
            self._current, self._end = self._blocks.setdefault(block, []), (block + 1) * BLOCK
        if data is None:
            self._current.append([])
            return None
        final = data.duration_ms is not msgspec.UNSET
        record: Summand = [data.session, data.host, data.port, data.tool, data.verdict, data.violation_type]
        record += (data.bytes_out or 0, data.bytes_in or 0, time, position, final)
        self._current.append(record)
        return record

    @staticmethod
    def finish(record: Summand, data: Data) -> None:
        if data.verdict is not None:
            record[_VERDICT] = data.verdict
        if data.violation_type is not None:
            record[_VIOLATION] = data.violation_type
        if data.bytes_out is not None:
            record[_OUT] = data.bytes_out
        if data.bytes_in is not None:
            record[_IN] = data.bytes_in
        record[_FINAL] = True

    def right(self) -> set[int]:
        """The blocks whose stored sums are those of their records. Ask when the walk is over."""
        self._settle(before=self._end)
        return self._right

    def _settle(self, before: int) -> None:
        for block in [block for block in self._blocks if block < before]:
            records = self._blocks.pop(block)
            # Whatever was done to the rows, the walk must go on to name it.
            with suppress(StoreError, TypeError):
                if block in self._tallies.blocks and all(records) and self._agree(block, records):
                    self._right.add(block)

    def _agree(self, block: int, records: list[Summand]) -> bool:
        stored = [row[2:] for row in self._tallies.stored(block)]
        left_open = {row[-3] for row in stored if row[0] == "open"}
        summed = [record for record in records if record[_POSITION] not in left_open]
        if not all(map(itemgetter(_FINAL), summed)):
            return False
        expected = {*_sums(summed)}
        for _, host, port, tool, *_, time, at, _ in (one for one in records if one[_POSITION] in left_open):
            expected.add(("open", None, host, port, tool, None, None, 0, 0, 0, time, time, at, at, str(at)))
        for session, tool, *row in self._tallies.opened_in(block):
            expected.add(("calls", session, None, None, tool, None, None, *row, None))
        *_, firsts, lasts, lows, highs, _ = zip(*expected, strict=True)
        span = (min(firsts), max(lasts), min(lows), max(highs))
        expected.add(("block", *(None for _ in KEY), 0, 0, 0, *span, None))
        return len(stored) == len(expected) and set(stored) == expected


def _sums(records: list[Summand]) -> Iterator[tuple[Any, ...]]:
    """A Tally's fields from `grain` on."""
    for grain, names in GRAINS.items():
        groups: dict[tuple[Any, ...], list[Summand]] = defaultdict(list)
        for key, record in zip(map(itemgetter(*map(KEY.index, names)), records), records, strict=True):
            groups[key].append(record)
        spread = itemgetter(*(names.index(name) if name in names else -1 for name in KEY))
        for key, group in groups.items():
            sent, received, times, positions = zip(*map(_SUMMED, group), strict=True)
            sums = (len(group), sum(sent), sum(received), min(times), max(times), positions[0], positions[-1])
            yield (grain, *spread((*key, None)), *sums, ",".join(map(str, positions)) if grain == "host" else None)
