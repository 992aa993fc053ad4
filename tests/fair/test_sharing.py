"""The two ways of sharing, by the order in which they serve."""

import asyncio
import base64
import gzip
import os
import random
import threading
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from egressproxy.fair import PARTY, PASS, Slots, turns
from egressproxy.fair.workers import Workers
from egressproxy.secrets.detect import Detector
from egressproxy.secrets.stream import BodyScanner
from tests.guard.scratch import token


def test_a_newcomer_goes_before_a_backlog_and_a_pass_gives_out_only_its_share():
    async def play():
        served, sizes = [], []

        async def one(party):
            await turns().take(party, PASS / 4)
            served.append(party)

        tasks = [asyncio.create_task(one(party)) for party in ["noisy"] * 1500 + ["quiet"]]
        while len(served) < len(tasks):
            before = len(served)
            await asyncio.sleep(0)
            sizes.append(len(served) - before)
        return served.index("quiet"), max(sizes)

    position, largest = asyncio.run(play())
    assert position <= 6 and largest <= 5


def test_parties_get_equal_time_whatever_the_size_and_number_of_their_jobs():
    async def play():
        served = []

        async def one(party, seconds):
            await turns().take(party, seconds)
            served.append(party)

        await asyncio.gather(*(one("large", PASS) for _ in range(200)), *(one("small", PASS / 8) for _ in range(400)))
        return served[:180].count("large")

    assert 19 <= asyncio.run(play()) <= 22


def test_an_idle_proxy_makes_nobody_wait():
    async def play():
        with pytest.raises(StopIteration):
            turns().take("anyone", PASS / 4).send(None)

    asyncio.run(play())


def test_each_party_leaves_slots_for_the_next():
    slots = Slots(16)
    assert [sum(slots.try_take(party) for _ in range(20)) for party in "abcdef"] == [8, 4, 2, 1, 1, 0]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 4), st.none() | st.integers(0, 8)), max_size=20))
def test_no_slot_is_lost_and_no_waiter_forgotten_however_they_are_cancelled(jobs):
    async def passes(count):
        for _ in range(count):
            await asyncio.sleep(0)

    async def hold(slots, party, count):
        async with slots.holding(party):
            assert slots.taken <= 3
            await passes(count)

    async def job(slots, party, count, cancel_after):
        task = asyncio.create_task(hold(slots, party, count))
        if cancel_after is not None:
            await passes(cancel_after)
            task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    async def play():
        slots = Slots(3)
        await asyncio.wait_for(asyncio.gather(*(job(slots, *each) for each in jobs)), 60)
        assert slots.taken == 0

    asyncio.run(play())


def test_a_thread_that_is_given_up_on_still_counts():
    async def play():
        slots, release = Slots(2), threading.Event()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(slots.in_thread("a", release.wait), 0.01)
        assert not slots.try_take("a")
        assert await slots.in_thread("b", abs, -1) == 1
        release.set()
        assert await slots.in_thread("a", abs, -2) == 2

    asyncio.run(play())


@pytest.mark.slow
@pytest.mark.parametrize(("most", "stuck", "quiet"), [(16, 6, "noisy"), (4, 20, "quiet")])
def test_work_in_processes_passes_work_that_hangs(most, stuck, quiet):
    async def play():
        workers = Workers("egressproxy.packages.inspect.worker", most=most, kept=1)
        PARTY.set("noisy")
        hanging = [asyncio.create_task(workers.call("time:sleep", 600, deadline=None)) for _ in range(stuck)]
        await asyncio.sleep(0)
        PARTY.set(quiet)
        try:
            assert await workers.call("os:getpid", deadline=120) != os.getpid()
            assert not any(task.done() for task in hanging)
        finally:
            for task in hanging:
                task.cancel()
            await asyncio.wait(hanging)
            await workers.close()

    asyncio.run(play())


TEXT = b"a line of a log\n" * 500_000


@pytest.mark.parametrize(
    ("coding", "pack"),
    [
        ("", lambda: TEXT),
        ("gzip", lambda: gzip.compress(TEXT)),
        ("gzip, gzip", lambda: gzip.compress(gzip.compress(TEXT))),
        ("", lambda: b"--part\r\n\r\n" + gzip.compress(TEXT)),
    ],
    ids=["plain", "gzip", "gzip twice", "gzip inside"],
)
def test_a_scan_can_be_interrupted_however_far_a_chunk_expands(coding, pack):
    scanned = [0]

    class Counting(Detector):
        def scan(self, data, **options):
            scanned[-1] += len(data)
            return super().scan(data, **options)

    for _ in BodyScanner(Counting(), None, coding).scanning(pack()):
        scanned.append(0)
    assert sum(scanned) >= len(TEXT) and max(scanned) < 100_000


def found_in(data):
    found = []
    BodyScanner(Detector(), SimpleNamespace(found=found.append, unscanned=pytest.fail)).scan(data)
    return {match.value.decode() for match in found}


def test_nothing_hides_where_a_scan_is_interrupted():
    secret = token()
    for before in range(65536 - 60, 65536 + 5):
        assert found_in(TEXT[:before] + f" {secret} and more".encode()) == {secret}
    packed = gzip.compress(random.Random(0).randbytes(150_000).hex(" ").encode() + f" {secret} ".encode())
    assert found_in(b'{"log": "%s", "file": "%s"}' % (TEXT[:60_000], base64.b64encode(packed))) == {secret}


@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes, lambda data: data.hex().encode()])
def test_encoded_gzip_is_read_whole_however_many_windows_it_spans(encode):
    secret = token()
    packed = gzip.compress(random.Random(0).randbytes(1_200_000).hex().encode() + f" {secret} ".encode(), 1)
    assert found_in(b'{"file": "%s", "log": "%s"}' % (encode(packed), TEXT[:200_000])) == {secret}


def test_a_long_credential_in_spaced_hex_is_found_across_windows():
    parts = (b'{"alg":"HS256"}', b'{"sub":"%s"}' % random.Random(0).randbytes(400).hex().encode(), os.urandom(32))
    secret = b".".join(base64.urlsafe_b64encode(part).rstrip(b"=") for part in parts)
    assert found_in(TEXT[:64_000] + secret.hex(" ").encode()) == {secret.decode()}


def test_gzip_that_is_cut_short_does_not_lengthen_the_window():
    reasons, cut = [], base64.b64encode(gzip.compress(TEXT[:5000])[:-20])
    scanner = BodyScanner(Detector(), SimpleNamespace(unscanned=reasons.append))
    assert len(list(scanner.scanning(cut + b" " + TEXT[:1_000_000]))) == 15
    assert reasons == ["embedded gzip data that is too large or cut short"]


def test_passes_are_short_only_while_a_greedy_party_has_company():
    async def largest_pass(parties, newcomer):
        served, sizes = [], []

        async def one(party):
            await turns().take(party, PASS / 16)
            served.append(party)

        tasks = [asyncio.create_task(one(party)) for party in parties]
        await asyncio.sleep(0)
        while len(served) < len(tasks):
            before = len(served)
            if newcomer:
                turns().make_way()
            await asyncio.sleep(0)
            sizes.append(len(served) - before)
        return max(sizes[2:])

    def play(*arguments):
        loop = asyncio.new_event_loop()
        loop.time = lambda: 1.0
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(largest_pass(*arguments))

    assert play(["greedy"] * 200, False) >= 15
    assert play(range(200), True) >= 15
    assert play(["greedy"] * 200, True) <= 2


@pytest.mark.slow
def test_past_half_of_the_cores_a_partys_long_jobs_yield_and_their_processes_are_not_used_again(monkeypatch, tmp_path):
    monkeypatch.setattr("egressproxy.fair.workers._cores", lambda: 2)
    os.mkfifo(pipe := tmp_path / "pipe")
    others, usual = set(psutil.Process().children()), psutil.Process().nice()

    def lowered():
        return sorted(child.nice() > usual for child in set(psutil.Process().children()) - others)

    async def play():
        workers = Workers("egressproxy.packages.inspect.worker", most=8, kept=3)
        jobs = [asyncio.create_task(workers.call("os:open", pipe, os.O_RDONLY, deadline=120)) for _ in range(3)]
        async with asyncio.timeout(120):
            while lowered() != [False, True, True]:
                await asyncio.sleep(0.01)
        writer = os.open(pipe, os.O_RDWR)
        try:
            await asyncio.gather(*jobs)
            assert lowered() == [False]
        finally:
            os.close(writer)
            await workers.close()

    asyncio.run(play())
