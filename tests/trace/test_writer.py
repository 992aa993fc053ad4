import asyncio
import json
import sqlite3
from contextlib import closing
from pathlib import PurePath

from hypothesis import example, given
from hypothesis import strategies as st

from egressproxy.errors import StoreError
from egressproxy.state import State
from egressproxy.trace.chain import Head, extend
from egressproxy.trace.writer import Trace, with_store


class Memory:
    def __init__(self):
        self.batches, self.away = [], False

    async def append(self, events):
        if self.away:
            raise StoreError("It is away.")
        self.batches.append(events)

    def order(self):
        return [event for batch in self.batches for event in batch]


def test_a_lone_verdict_is_committed_at_once_and_a_crowd_shares_a_commit():
    async def main():
        turned = []
        asyncio.get_running_loop().call_soon(turned.append, True)
        await trace.record("dns")
        assert len(store.batches) == 1 and not turned
        await trace.record("dns")
        assert turned
        for _ in range(2):
            await asyncio.gather(*(trace.record("dns") for _ in range(16)))
        assert len(store.batches[-1]) == 16

    trace = Trace(store := Memory())
    asyncio.run(main())


def test_a_quiet_call_passes_a_backlog_and_a_noisy_one_waits_behind_its_own_outcomes():
    async def main():
        for number in range(21_000):
            trace.outcome({"id": str(number), "call_id": "noisy"}, {})
        store.away = True
        await trace.flush()
        store.away = False
        await asyncio.gather(trace.record("dns", call_id="noisy"), trace.record("dns", call_id="quiet"))

    trace = Trace(store := Memory())
    asyncio.run(main())
    assert "quiet" in [event.call_id for batch in store.batches[:2] for event in batch]
    assert [event.ref for event in store.order() if event.type == "outcome"] == list(map(str, range(21_000)))
    assert store.order()[-1].call_id == "noisy"
    assert [event.n for event in store.order()] == list(range(1, 21_003))


def test_a_locked_database_holds_the_verdict_and_not_the_loop(tmp_path):
    async def main(trace, _):
        with closing(sqlite3.connect(state.trace, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            verdict = asyncio.create_task(trace.record("dns"))
            for _ in range(5):
                await asyncio.sleep(0.002)
            assert not verdict.done()
            other.execute("ROLLBACK")
            assert [((await verdict)["id"],)] == other.execute("SELECT ref FROM events").fetchall()

    with_store(state := State(tmp_path / "state"), main)


@given(st.integers() | st.text(st.characters(max_codepoint=0x100)))
@example("\x7f")
@example("\ud83d")
@example(10**40)
def test_an_events_text_and_whole_numbers_are_spelled_as_the_standard_library_would(value):
    body = extend(Head("writer"), "verdict", "ref", "time", {"notes": value}).body
    assert json.loads(body)["data"] == {"notes": value}
    assert body == json.dumps(json.loads(body), separators=(",", ":"))


def test_a_value_that_is_not_json_is_stored_as_its_redacted_text():
    trace = Trace(store := Memory())
    asyncio.run(trace.record("admin", notes={"seen": PurePath("/a?token=0123456789abcdef"), "sent": b"x"}))
    assert json.loads(store.order()[0].body)["data"]["notes"] == {"seen": "/a?token=[redacted]", "sent": "b'x'"}
