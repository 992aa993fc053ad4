"""One HTML file with no script and nothing loaded from outside.

Totals count every selected record. Lists are capped, since nobody reads a million rows, and each says what it left out.
"""

import base64
import hashlib
import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import resources
from itertools import islice
from typing import Any

import jinja2
from markupsafe import Markup

from egressproxy.text import format_size, printable
from egressproxy.trace.export.fields import Json, authority, microseconds, product_version
from egressproxy.trace.export.selection import Selection

# Per violation type, so that a flood of one kind cannot push a graver one off the page.
GROUPS_PER_VIOLATION = 100
DESTINATIONS_COUNTED = 20_000
DESTINATIONS_SHOWN = 100
CALLS_SHOWN = 200
RECORDS_PER_CALL = 50
_BARS = 96
_TEXT_LIMIT = 400


@dataclass
class Tally:
    example: Json
    verdicts: Counter[str] = field(default_factory=Counter)
    bytes_out: int = 0
    bytes_in: int = 0
    last: str = ""

    def add(self, record: Json) -> None:
        self.verdicts[record["verdict"]] += 1
        self.bytes_out += record["bytes_out"] or 0
        self.bytes_in += record["bytes_in"] or 0
        self.last = max(self.last, record["time"])

    @property
    def count(self) -> int:
        return self.verdicts.total()


class Timeline:
    """Counts over time, in bars that double in width whenever the span outgrows them."""

    def __init__(self) -> None:
        self.seconds = 1
        self._bars: dict[int, Counter[str]] = {}
        self._low = self._high = 0

    def add(self, record: Json) -> None:
        at = microseconds(record["time"]) // 1_000_000 // self.seconds
        if at not in self._bars:
            self._bars[at] = Counter()
            self._low, self._high = min(self._bars), max(self._bars)
        self._bars[at][record["verdict"]] += 1
        while self._high - self._low >= _BARS:
            wider: dict[int, Counter[str]] = {}
            for index, counts in self._bars.items():
                wider.setdefault(index // 2, Counter()).update(counts)
            self._bars, self._low, self._high, self.seconds = wider, self._low // 2, self._high // 2, self.seconds * 2

    def bars(self) -> list[tuple[str, Counter[str]]]:
        return [
            (datetime.fromtimestamp(index * self.seconds, UTC).isoformat(), self._bars.get(index, Counter()))
            for index in range(self._low, self._high + 1)
        ]


class Summary:
    def __init__(self) -> None:
        self.total = Tally({})
        self.first = ""
        self.timeline = Timeline()
        self.refusals: dict[str, dict[tuple[Any, ...], Tally]] = {}
        self.destinations: dict[tuple[Any, ...], Tally] = {}

    def add(self, record: Json) -> None:
        self.total.add(record)
        self.first = min(self.first or record["time"], record["time"])
        self.timeline.add(record)
        place = (record["tool"], authority(record))
        if record["host"]:
            _count(self.destinations, place, record, DESTINATIONS_COUNTED, {"tool": place[0], "host": place[1]})
        if record["verdict"] != "allow":
            groups = self.refusals.setdefault(record["violation_type"] or "", {})
            subject = (record["package"] or {}).get("name") or (None if record["host"] else record["detail"])
            _count(groups, (*place, record["verdict"], subject), record, GROUPS_PER_VIOLATION, record)


def _count(tallies: dict[tuple[Any, ...], Tally], key: tuple[Any, ...], record: Json, cap: int, example: Json) -> None:
    if key not in tallies and len(tallies) < cap:
        tallies[key] = Tally(example)
    if key in tallies:
        tallies[key].add(record)


def render(selection: Selection) -> Iterator[str]:
    summary = Summary()
    for record, _ in selection.records_and_calls():
        summary.add(record)
    call_count = 0

    def rank(call: Json) -> tuple[bool, bool, str]:
        nonlocal call_count
        call_count += 1
        return call["refused"] > 0, call["records"] > 0, call["opened"]

    calls = heapq.nlargest(CALLS_SHOWN, selection.calls(), key=rank)
    groups = [group for kind in summary.refusals.values() for group in kind.values()]
    folder = resources.files(__package__)
    style = folder.joinpath("report.css").read_text("utf-8")
    yield from _template(folder.joinpath("report.html").read_text("utf-8")).generate(
        style=Markup(style),
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        version=product_version(),
        made=datetime.now(UTC).isoformat(),
        filters=selection.described,
        summary=summary,
        bars=summary.timeline.bars(),
        # A missing rule is the everyday refusal, so all other kinds come first.
        groups=sorted(groups, key=lambda group: (group.example["violation_type"] == "not_allowed", -group.count)),
        destinations=heapq.nlargest(DESTINATIONS_SHOWN, summary.destinations.values(), key=lambda tally: tally.count),
        calls=calls,
        call_count=call_count,
        command=selection.command,
        records_of=lambda call: list(islice(selection.records_of(call), RECORDS_PER_CALL)),
    )


def _template(source: str) -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, finalize=_text)
    environment.filters |= {"size": lambda size: format_size(size or 0), "number": "{:,}".format, "when": _when}
    environment.filters |= {"authority": authority}
    return environment.from_string(source)


def _text(value: Any) -> Any:
    """Runs on every value before it is escaped: markup is autoescape's job, invisible characters are ours."""
    if value is None:
        return ""
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return printable(value[:_TEXT_LIMIT]) + ("…" if len(value) > _TEXT_LIMIT else "")


def _when(time: str) -> str:
    return time[:19].replace("T", " ")
