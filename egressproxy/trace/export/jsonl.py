"""One record a line, with every field.

msgspec reads and writes JSON several times faster than the standard library. A record that it would not give the very
same bytes for, or that is damaged or unfinished, is left to the reader and to `dumps`.
"""

from collections.abc import Iterator
from itertools import batched
from typing import Any

import msgspec

from egressproxy.trace.chain import Envelope
from egressproxy.trace.export.fields import dumps
from egressproxy.trace.export.selection import Selection
from egressproxy.trace.record import BLANK


class _Body(Envelope, forbid_unknown_fields=True):
    data: dict[str, Any]


def _as_python_spells(number: str) -> float | msgspec.Raw:
    """The two differ only where Python writes an exponent."""
    value = float(number)
    return value if 1e-4 <= value < 1e16 else msgspec.Raw(dumps(value))


_decode = msgspec.json.Decoder(_Body, float_hook=_as_python_spells).decode
_encode = msgspec.json.Encoder().encode


def render(selection: Selection) -> Iterator[str]:
    assembled = selection.reader.assembled
    for rows in batched(selection.stored(), 32):
        lines = [_quickly(first, last) or dumps(assembled(first, last, writer)) for _, first, last, writer in rows]
        yield "\n".join(lines) + "\n"


def _quickly(verdict: str, outcome: str | None) -> str | None:
    try:
        body = _decode(verdict)
        record = BLANK | body.data
        if outcome is not None:
            record |= _decode(outcome).data
        record["id"], record["time"] = body.ref, body.time
        line = _encode(record).decode("ascii")
    except (msgspec.MsgspecError, ValueError, TypeError, RecursionError):
        return None
    return None if record["duration_ms"] is None or record["interrupted"] or "\x7f" in line else line
