"""Times in captures, and what `tap` and `audit` report of the traffic."""

import io
import itertools
import json
import random
import time

import pytest

from servecheck.conformance.dspk.entries import entry
from servecheck.conformance.dspk.live.pairing import Pairer
from servecheck.conformance.dspk.live.statistics import TrafficStatistics
from servecheck.conformance.dspk.live.timings import MAX_INTERVALS, Timeline, Timings
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.capture import Exchange, read_capture
from servecheck.reference.dspk.client import Client, Update
from servecheck.reference.dspk.worker import Worker
from servecheck.spec.dspk.layouts import EntryFlag, Op
from tests.fitness.support import TINY
from tests.fitness.test_parity import RELEASED_CAPTURE
from tests.fitness.workers import OnStep
from tests.live.support import tap_command


def counted(*rounds):
    """Each round is a list of entries, followed by None if its reply is lost."""
    worker, statistics = Worker(TINY), TrafficStatistics()
    worker.handle(codec.encode_frame(Op.HELLO, 1, 1, codec.encode_hello(TINY.hello())))
    for seq, planned in enumerate(rounds, 2):
        entries = [each.wire for each in planned if each]
        rows = bytes(sum(each.n_rows for each in entries) * TINY.row_bytes)
        request = codec.encode_frame(
            Op.STEP, seq, 1, codec.encode_step(codec.make_step(seq, entries, rows, TINY.row_bytes))
        )
        statistics.add(Exchange(1, request, worker.handle(request) if planned[-1] else None))
    return statistics


def test_accepted_drafts_are_read_from_the_next_entry():
    statistics = counted(
        [entry(rows=4, new_gen=True), entry(slot=1, rows=4, new_gen=True, draft=False)],
        [
            entry(first_pos=4, rows=3, k_window=4),
            entry(slot=1, first_pos=4, rows=2, n_out=3),
        ],  # a prefill's second part
        [entry(first_pos=7, rows=1), entry(slot=1, first_pos=6, rows=4)],
        [entry(first_pos=6, rows=3), entry(slot=1, first_pos=10, rows=8)],  # a rollback, and more than a draft can give
    )
    assert (statistics.accepted, statistics.offered) == ({2: 1, 0: 1, 3: 1}, 4 + 5 + 3)


def test_failed_rounds_resyncs_and_partial_windows():
    statistics = counted(
        [entry(rows=4, new_gen=True)],
        [entry(first_pos=4, rows=2), None],
        [entry(rows=7, generation=6, new_gen=True)],  # a rebuild, although it lacks RESYNC
        [entry(rows=8, generation=6, new_gen=True, flags=EntryFlag.RESYNC)],
        [entry(first_pos=3, rows=2, generation=7, new_gen=True)],  # another request, after a prefix-cache hit
        [entry(generation=1), entry(slot=1, new_gen=True)],
        [entry(generation=1)],
    )
    assert (statistics.rounds, statistics.failed_rounds) == (7, 2)
    assert (statistics.entries, statistics.resyncs) == (8, 2)
    assert (statistics.drafts, statistics.partial_windows, statistics.accepted) == (5, 1, {1: 1})


def test_a_round_trip_lasts_from_the_first_byte_to_the_last():
    pairer, ping = Pairer(ofl=False), b"\x20\0\0\0" + codec.encode_frame(Op.PING, 1, 1)
    connection = pairer.open()
    for now, event, data in [
        (100.0, pairer.from_client, ping[:9]),
        (100.001, pairer.from_client, ping[9:]),
        (100.004, pairer.from_worker, ping[:9]),
        (100.0075, pairer.from_worker, ping[9:]),
    ]:
        pairer.now = now
        event(connection, data)
    (exchange,) = pairer.ready(0)
    again = Exchange.from_json(exchange.to_json())
    assert (again.sent_at, again.round_trip_ms) == (100, 7.5)


def test_a_reply_that_the_client_did_not_wait_for_is_a_failed_round():
    _, first = next(itertools.islice(read_capture(io.BytesIO(RELEASED_CAPTURE.read_bytes()), ""), 1, None))
    pairer, statistics = Pairer(ofl=False), TrafficStatistics()
    connection, pairer.now = pairer.open(), 1.0
    pairer.from_client(connection, len(first.request).to_bytes(4, "little") + first.request)
    pairer.client_ended(connection)
    pairer.now = 1.08
    pairer.from_worker(connection, len(first.reply).to_bytes(4, "little") + first.reply)
    statistics.add(Exchange.from_json(next(pairer.ready(0)).to_json()))
    assert (statistics.failed_rounds, statistics.round_trips.percentile(100)) == (1, 80)


@pytest.mark.parametrize("value", ["12:00", None, True, -1, 1e300, [1]])
def test_another_recorders_use_of_the_keys_is_ignored(value):
    exchange = Exchange.from_json(
        {"connection": 1, "request": "", "reply": "", "sent_at": value, "round_trip_ms": value}
    )
    assert (exchange.sent_at, exchange.round_trip_ms) == (None, None)


def test_a_released_capture_has_all_but_the_times(command):
    code, report = command("audit", RELEASED_CAPTURE)
    traffic = report["figures"]["traffic"]
    assert (code, sorted(report["figures"])) == (0, ["accepted", "traffic"])
    assert (traffic["rounds"], traffic["failed_rounds"], traffic["resyncs"]) == (21, 0, 2)
    assert "The capture has no times." in report["out"]


def test_the_tap_and_an_audit_of_its_capture_agree(serve, command, tmp_path):
    url, began = serve(OnStep(TINY, lambda *_: time.sleep(0.01))), time.time()
    paths = [tmp_path / name for name in ("capture.jsonl", "tap.json", "page.html")]
    with tap_command(url, "--capture", paths[0], "--json", paths[1]) as tap:
        with Client(str(tap.address), TINY) as client:
            for position in range(3, 18, 3):
                client.step([Update(0, bytes(3 * TINY.row_bytes), 7, position)])
        assert tap.finish()[0] == 0
    figures = command("audit", paths[0], "--html", paths[2])[1]["figures"]
    assert figures == json.loads(paths[1].read_text())["figures"]
    assert (figures["round_trips"]["rounds"], figures["accepted"]["per_round"], figures["accepted"]["share"]) == (
        5,
        2,
        0.4,
    )
    assert figures["round_trips"]["p50_ms"] >= 10
    assert all(began < json.loads(line)["sent_at"] < time.time() for line in paths[0].read_text().splitlines())
    assert paths[2].read_text().count("<svg") == 3


def test_percentiles_are_within_one_percent_and_never_below():
    source, timings = random.Random(0), Timings()
    times = sorted(source.lognormvariate(2, 1) for _ in range(20_000))
    for ms in times:
        timings.add(ms)
    for percent in (50, 99, 100):
        assert 1 <= timings.percentile(percent) / times[200 * percent - 1] < 1.01
    assert timings.later_than(50) == sum(ms > 50 for ms in times)
    assert len(timings.counts) < 3000


def test_a_timeline_merges_its_spans():
    timeline = Timeline()
    for second in range(10_000):
        timeline.add(second, None if second == 9000 else 1)
    assert MAX_INTERVALS / 2 <= len(timeline.intervals) <= MAX_INTERVALS
    assert sum(timings.rounds for _, timings in timeline.in_order(7)) == 10_000
    assert [second for second, timings in timeline.in_order() if timings.failed] == [8960]
