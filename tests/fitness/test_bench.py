"""`servecheck bench`. The clock is a fake that the worker advances, so no test depends on the machine's speed."""

import gc
import socket
import tracemalloc
from dataclasses import replace

import pytest

from benchmarks import bench as benchmark
from servecheck.conformance.dspk.deployment import bench, timed_connection
from servecheck.conformance.dspk.deployment.bench import DEADLINE, Bench
from servecheck.conformance.dspk.live.audit import TrafficAudit
from servecheck.conformance.settings import Settings
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.messages import NEW_GEN
from servecheck.reference.dspk.worker import Worker
from servecheck.spec.dspk.layouts import EntryFlag, FrameStatus, Op
from tests.fitness.support import TINY, findings
from tests.fitness.workers import Dying, OnStep, Recording
from tests.support import rules_with

SETTING_UP = 4 + 30 * 3
"""The STEPs that fill the slots, and the warm-up."""
PROBES = 40
"""The STEPs with which a soak checks for decay."""


@pytest.fixture
def timed(serve, command, clock):
    """Benches a worker that takes `ms(number, step)` for each STEP."""

    def run(ms, *options, status=lambda number: None):
        def event(number, step):
            clock.ms += ms(number, step)
            return status(number)

        micros = iter(range(0, 10**12, 2_000_000))
        url = serve(OnStep(TINY, event, clock=micros.__next__))
        return command("bench", "--worker", url, "--profile", "tiny", *options)

    return run


def test_a_worker_that_takes_5_ms_passes(timed, tmp_path):
    code, report = timed(lambda *_: 5, "--rounds", 2, "--html", tmp_path / "page.html")
    shapes = report["figures"]["shapes"]
    assert (code, DEADLINE in rules_with(report, "passed")) == (0, True)
    decodes = [(requests, rows) for requests in range(1, 5) for rows in range(1, 7)]
    assert [(shape["requests"], shape["rows"]) for shape in shapes] == [*decodes, (1, 8), (2, 8), *[(4, 8)] * 4]
    others = "prefill", "prefill-2", "prefill-4", "mixed-1+3", "mixed-3+1", "rebuild"
    assert {f"{DEADLINE}[{name}]" for name in ("4x6", *others)} <= {case["id"] for case in report["cases"]}
    keys = "rounds", "p50_ms", "p99_ms", "worst_ms", "deadline_ms", "worker_p50_ms"
    assert {tuple(shape[key] for key in keys) for shape in shapes} == {(2, 5, 5, 5, 50, 2)}
    assert (tmp_path / "page.html").read_text().count("<svg") == 3


def test_a_worker_that_takes_80_ms_fails_early(timed):
    code, report = timed(lambda *_: 80)
    assert (code, rules_with(report, "failed"), len(findings(report, DEADLINE))) == (1, {DEADLINE}, 30)
    assert "expected a p99 of at most 50 ms, got 80 ms" in report["out"]
    assert report["figures"]["round_trips"]["seconds"] < bench.GIVE_UP_SECONDS + 1
    assert timed(lambda *_: 80, "--rounds", 1, "--deadline-ms", 80)[0] == 0


def test_one_slow_shape_is_named(timed):
    code, report = timed(lambda _, step: 60 if (len(step.entries), step.header.n_rows) == (3, 15) else 1, "--rounds", 2)
    assert (code, [each["where"] for each in findings(report, DEADLINE)]) == (1, ["3 requests of 5 rows"])


def starts_afresh(step):
    return [bool(entry.req_flags & NEW_GEN) for entry in step.entries]


@pytest.mark.parametrize(
    ("is_slow", "shapes"),
    [
        (lambda step: step.header.n_rows == 4 * TINY.window, {"prefill-4", "rebuild"}),
        (lambda step: all(each.req_flags & EntryFlag.RESYNC for each in step.entries), {"rebuild"}),
        (lambda step: starts_afresh(step) == [True, True], {"prefill-2"}),
        (lambda step: len(set(starts_afresh(step))) == 2, {"mixed-1+3", "mixed-3+1"}),
    ],
)
def test_a_slow_rebuild_or_a_slow_batch_with_prefills_fails(timed, is_slow, shapes):
    code, report = timed(lambda _, step: 60 if is_slow(step) else 1, "--rounds", 1)
    failed = {case["id"] for case in report["cases"] if case["status"] == "failed"}
    assert (code, failed) == (1, {f"{DEADLINE}[{shape}]" for shape in shapes})


def test_a_rebuild_is_timed_on_a_new_connection(serve, command, clock):
    class SlowAfterHello(Recording):
        def handle(self, frame):
            after_hello = self.exchanges and codec.decode_frame(self.exchanges[-1].request)[0].op == Op.HELLO
            clock.ms += 60 if after_hello else 1
            return super().handle(frame)

    code, report = command("bench", "--worker", serve(SlowAfterHello(TINY)), "--profile", "tiny", "--rounds", 1)
    (finding,) = findings(report, DEADLINE)
    assert (code, finding["where"]) == (1, "a rebuild of 4 windows of 8 rows, as after a timeout")


def test_the_warm_up_is_reported_apart(timed):
    code, report = timed(lambda number, _: 3000 if number <= SETTING_UP else 1, "--rounds", 1)
    figures = report["figures"]
    assert (code, figures["warm_up"]["worst_ms"], figures["round_trips"]["worst_ms"]) == (0, 3000, 1)
    assert {shape["warm_up_ms"] for shape in figures["shapes"]} == {3000}


def test_judging_is_outside_the_timed_span(timed, clock, monkeypatch):
    add = TrafficAudit.add
    monkeypatch.setattr(TrafficAudit, "add", lambda *given: (setattr(clock, "ms", clock.ms + 500), add(*given))[1])
    assert timed(lambda *_: 1, "--rounds", 1)[1]["figures"]["round_trips"]["worst_ms"] == 1


def test_a_soak_shows_drift_and_errors(timed):
    code, report = timed(
        lambda number, _: 10 if number < 480 else 20,
        *("--duration", 9),
        status=lambda number: FrameStatus.INTERNAL * (number == 700),
    )
    figures, over_time = report["figures"], report["tables"]["over_time"]
    assert (figures["drift"]["first_p50_ms"], figures["drift"]["last_p50_ms"]) == (10, 20)
    assert figures["round_trips"]["seconds"] == pytest.approx(9, abs=0.03)
    assert [span["from_second"] for span in over_time if span["failed"]] == [pytest.approx(7.5, abs=0.3)]
    assert (code, findings(report, DEADLINE)[0]["actual"].endswith("without an answer")) == (1, True)


@pytest.mark.parametrize(("late", "expected"), [({50}, 0), ({50, 70}, 1)])
def test_one_round_in_100_may_be_late(serve, command, clock, late, expected):
    class Pausing(Recording):
        def handle(self, frame):
            clock.ms += 51 if len(self.exchanges) in late else 1
            return super().handle(frame)

    worker = Pausing(TINY)
    code, report = command("bench", "--worker", serve(worker), "--ping")
    assert (code, report["figures"]["shapes"][0]["p99_ms"]) == (expected, 51 if expected else 1)
    assert {codec.decode_frame(each.request)[0].op for each in worker.exchanges} == {Op.PING}


@pytest.mark.parametrize("scheme", ["tcp", "ofl"])
def test_the_traffic_has_rollbacks_and_keeps_the_client_rules(serve, command, clock, scheme):
    worker = Recording(TINY, sampled=scheme == "ofl")
    assert command("bench", "--worker", serve(worker, scheme), "--profile", "tiny", "--rounds", 2)[0] == 0
    frames = [codec.decode_frame(each.request) for each in worker.exchanges]
    ends, rollbacks, reuses, audit = {}, 0, 0, TrafficAudit()
    for entry in (
        entry for header, body in frames if header.op == Op.STEP for entry in codec.decode_step(body).entries
    ):
        reuses += bool(entry.req_flags & NEW_GEN) and entry.slot in ends
        rollbacks += not entry.req_flags & NEW_GEN and entry.first_pos < ends[entry.slot]
        ends[entry.slot] = entry.anchor_pos
    assert (reuses, rollbacks > 10) == (5 * 15, True)
    first_step = [header.op for header, _ in frames].index(Op.STEP)
    assert [finding for exchange in worker.exchanges[first_step - 1 :] for finding in audit.add(exchange)] == []


def test_the_shapes_follow_the_limits(serve, command, clock):
    url = serve(Worker(replace(TINY, max_slots=12, max_rows_per_step=12, window=3, num_spec=1)))
    code, report = command("bench", "--worker", url, "--profile", "tiny", "--rounds", 1)
    shapes = [(shape["requests"], shape["rows"]) for shape in report["figures"]["shapes"]]
    assert (code, shapes[-10:]) == (0, [(4, 1), (4, 2), (8, 1), (12, 1), (1, 3), (2, 3), *[(12, 1)] * 4])


def test_every_reply_is_judged(timed):
    code, report = timed(lambda *_: 1, "--rounds", 4, status=lambda number: FrameStatus.CAPACITY * (number == 20))
    assert (code, rules_with(report, "failed")) == (1, {"dspk.step.accept"})


def test_it_goes_on_after_a_dropped_connection(timed):
    def status(number):
        if number == 20:
            raise ConnectionAbortedError

    code, report = timed(lambda *_: 1, "--rounds", 2, status=status)
    assert (code, rules_with(report, "failed"), report["errors"]) == (1, {"dspk.frame.one-reply"}, [])
    assert (report["figures"]["warm_up"]["failed"], report["figures"]["round_trips"]["rounds"]) == (1, 60)


def test_it_gives_up_on_a_worker_that_answers_no_step(serve, command):
    def drop(*_):
        raise ConnectionAbortedError

    url = serve(OnStep(TINY, drop))
    code, report = command("bench", "--worker", url, "--profile", "tiny")
    assert (code, "left 3 requests in a row unanswered" in report["err"]) == (1, True)


def test_a_crash_during_a_soak_leaves_the_figures_so_far(command, clock):
    with Dying(TINY, steps=2 * PROBES + SETTING_UP + 60) as url:
        code, report = command("bench", "--worker", url, "--profile", "tiny", "--duration", 600)
    assert (code, rules_with(report, "failed")) == (1, {"dspk.frame.survives"})
    assert f"the worker at {url} died after" in report["err"]
    assert report["figures"]["round_trips"]["rounds"] == 60
    assert "p99 ms" in report["out"]


def test_ctrl_c_leaves_the_figures_so_far(timed, monkeypatch):
    def add(timeline, seconds, ms):
        if seconds > 0.0295:
            raise KeyboardInterrupt

    monkeypatch.setattr(bench.Timeline, "add", add)
    code, report = timed(lambda *_: 1, "--duration", 600)
    assert (code, report["verdict"], report["figures"]["round_trips"]["rounds"]) == (130, "not-run", 31)


@pytest.mark.parametrize("ping", [[], ["--ping"]])
def test_nothing_listens(command, ping):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        code, report = command("bench", "--worker", f"tcp://127.0.0.1:{unused.getsockname()[1]}", *ping)
    assert (code, "connection refused" in report["err"], report["out"]) == (2, True, "")


@pytest.mark.parametrize(
    "words", ["--rounds 1 --duration 1", "--rounds 0", "--duration nan", "--deadline-ms 0", "--timeout 0"]
)
def test_bad_options(serve, command, words):
    code, report = command("bench", "--worker", serve(), "--profile", "tiny", *words.split())
    assert (code, words.split()[0] in report["err"]) == (2, True)


@pytest.mark.slow
def test_a_soak_takes_flat_memory(serve, clock):
    def event(*_):
        clock.ms += 7

    def note_memory(share):
        if (quarter := int(4 * share)) not in held:
            gc.collect()
            held[quarter] = tracemalloc.get_traced_memory()[0]

    worker, held = timed_connection.TimedConnection(Settings(worker=serve(OnStep(TINY, event)), profile="tiny")), {}
    tracemalloc.start()
    report = Bench(worker, 50).run(None, 42, note_memory, ping=False)
    tracemalloc.stop()
    assert (report.exit_code, held[4] - held[1] < 100_000) == (0, True), held


@pytest.mark.slow
def test_the_benchmark_runs(capsys):
    benchmark.main(["--rounds", "1", "--turns", "1"])
    assert capsys.readouterr().out.count("of 27 shapes") == 2
