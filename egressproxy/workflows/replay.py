"""Which past requests another policy would judge differently."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from egressproxy.control.hindsight import rejudge
from egressproxy.policy.model import Policy
from egressproxy.refusal import Refusal
from egressproxy.trace.record import Record


@dataclass(frozen=True)
class Change:
    record: Record
    verdict: str
    refusal: Refusal | None
    rule: str | None


@dataclass
class Replay:
    policy: Policy
    judged: int = field(default=0, init=False)

    def changes(self, records: Iterable[Record]) -> Iterator[Change]:
        for record in records:
            if (found := rejudge(self.policy, record)) is None:
                continue
            self.judged += 1
            if (verdict := found.verdict(self.policy)) != record["verdict"]:
                rule = found.refusal.rule if found.refusal else found.rule.where if found.rule else None
                yield Change(record, verdict, found.refusal, rule)
