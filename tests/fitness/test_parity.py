"""`servecheck parity`, against a worker and against a capture."""

import json
import re
from dataclasses import replace
from functools import partial

import pytest

from servecheck.conformance.dspk.deployment.evidence import PARITY
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.transport import Address
from servecheck.reference.dspk.worker import Worker
from servecheck.spec.dspk.layouts import Op
from tests.fitness.drafters import CORRECT, FAULTY, FAULTY_WHEN_SAMPLED, Trusted, predicting, unsure
from tests.fitness.support import SMALL, TINY, findings
from tests.fitness.workers import Dying, Recording, WithoutMargins
from tests.live.support import tapped
from tests.support import ROOT, rules_with

slow = pytest.mark.slow
RELEASED_CAPTURE = ROOT / "tests/fitness/stored/released-capture.jsonl"


@pytest.fixture
def parity(serve, command, small):
    def run(drafter, *options, sampled=False, trusted=Trusted, kind=Worker):
        urls = [serve(kind(SMALL, sampled=sampled, drafter=each(SMALL))) for each in (drafter, trusted)]
        return command("parity", "--worker", urls[0], "--trusted", urls[1], "--profile", small, *options)

    return run


@slow
@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("name", CORRECT)
def test_deployments_that_only_round_differently_pass(parity, name, sampled):
    code, report = parity(CORRECT[name], sampled=sampled)
    assert (code, report["figures"]["agreement"]["skipped"]) == (0, 0), report["out"]
    assert report["figures"]["agreement"]["log10_odds"] < 2


@slow
def test_a_drafter_that_ignores_its_rows_may_round_too(parity):
    assert parity(partial(Trusted, gain=0), trusted=partial(Trusted, gain=0, follows_batch=False))[0] == 0


@slow
@pytest.mark.parametrize(
    ("name", "sampled"), [*((name, False) for name in FAULTY), *((name, True) for name in FAULTY_WHEN_SAMPLED)]
)
def test_another_model_fails_and_is_located(parity, name, sampled):
    drafter, where = (FAULTY_WHEN_SAMPLED if sampled else FAULTY)[name]
    code, report = parity(drafter, sampled=sampled)
    assert (code, rules_with(report, "failed")) == (1, {PARITY})
    assert where in findings(report, PARITY)[0]["where"]


@slow
def test_without_margins_the_tokens_are_compared(parity):
    def next_token(profile):
        drafter = Trusted(profile)
        predict = drafter.predict
        drafter.predict = lambda *given: (made := predict(*given))._replace(ids=made.ids + 1)
        return drafter

    assert parity(CORRECT["never rounds twice alike"], "--drafts", 300, kind=WithoutMargins)[0] == 0
    code, report = parity(next_token, "--drafts", 300, kind=WithoutMargins)
    assert (code, report["figures"]["agreement"]["differing"]) == (1, ["draft_ids"])


def test_other_rounding_passes_with_its_near_ties(parity, tmp_path):
    code, report = parity(CORRECT["never rounds twice alike"], "--drafts", 200, "--html", tmp_path / "page.html")
    agreement, positions = report["figures"]["agreement"], report["figures"]["positions"]
    assert (code, agreement["where"]) == (0, [])
    assert 0 < agreement["near_ties"] == agreement["mismatches"] == sum(row["first_mismatches"] for row in positions)
    assert positions[0]["compared"] == agreement["drafts"] >= 200
    assert positions[0]["agreement"] == 1 - positions[0]["first_mismatches"] / agreement["drafts"]
    assert positions[4]["compared"] < agreement["drafts"] - sum(row["first_mismatches"] for row in positions[:4]) + 1
    assert len(report["tables"]["first_mismatches"]) == agreement["mismatches"]
    assert 0.3 < report["figures"]["confidence"]["times_noise"] < 1.5
    assert (tmp_path / "page.html").read_text().count("<svg") == 5


def test_a_fault_is_located(parity):
    drafter, where = FAULTY["full windows"]
    code, report = parity(drafter, "--drafts", 200)
    assert (code, findings(report, PARITY)[0]["where"]) == (1, where)
    assert "FAILED  dspk.deployment.parity (MUST)" in report["out"]


def test_another_temperature_is_measured(parity):
    code, report = parity(FAULTY_WHEN_SAMPLED["a temperature of 0.73"][0], "--drafts", 120, sampled=True)
    (factor,) = re.findall(r"lie ([\d.]+) times as far apart", findings(report, PARITY)[0]["actual"])
    assert (code, float(factor)) == (1, pytest.approx(0.7 / 0.73, abs=0.005))


def test_a_stated_tolerance_counts(parity, small):
    small.write_text(json.dumps(json.loads(small.read_text()) | {"confidence_tolerance": 0.1}))
    assert parity(unsure(lambda *_: True), "--drafts", 100)[0] == 0


def test_a_hashing_drafter_gets_no_allowance_for_noise(serve, command):
    class Swapped(Worker):
        def handle(self, frame):
            is_step = codec.decode_frame(frame)[0].op == Op.STEP
            return super().handle(frame[:-2] + frame[:-3:-1] if is_step else frame)

    words = "parity", "--trusted", serve(), "--profile", "tiny", "--drafts", 60, "--worker"
    assert command(*words, serve(scheme="ofl"))[0] == 0
    assert command(*words, serve(Swapped(TINY)))[0] == 1


@pytest.mark.parametrize("way", ["same URL", "host name", "proxy", "other transport"])
def test_a_worker_is_not_compared_with_itself(serve, command, way):
    url = serve(worker := Worker(TINY))
    with tapped(Address.parse(url)) as proxy:
        others = url, url.replace("127.0.0.1", "localhost"), proxy.address, serve(worker, "ofl")
        other = others[["same URL", "host name", "proxy", "other transport"].index(way)]
        code, report = command("parity", "--worker", url, "--trusted", other, "--profile", "tiny", "--drafts", 40)
    assert (code, "lead to one worker" in report["err"], PARITY in rules_with(report, "passed")) == (2, True, False)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (Worker(replace(TINY, window=9)), "differ in shape, so they cannot be compared: window is 9 against 8"),
        (Worker(TINY, sampled=True), "sample_mode is sampled against greedy"),
        (Worker(replace(TINY, hidden=8)), "differ in shape: the worker answers CONFIG_MISMATCH to hidden 4"),
    ],
)
def test_workers_that_differ_in_shape(serve, command, other, message):
    code, report = command("parity", "--worker", serve(other), "--trusted", serve(), "--profile", "tiny")
    assert (code, report["verdict"]) == (2, "not-run")
    assert message in report["err"]


def test_workers_with_different_limits_can_be_compared(serve, command):
    modest = serve(Worker(replace(TINY, max_slots=2, max_rows_per_step=3)))
    code, report = command("parity", "--worker", modest, "--trusted", serve(), "--profile", "tiny", "--drafts", 100)
    assert (code, report["figures"]["agreement"]["skipped"]) == (0, 0)
    assert any(row["part"] == "window rows 8" for row in report["tables"]["parts_of_the_traffic"])


@pytest.mark.parametrize(("side", "expected"), [("--worker", 1), ("--trusted", 2)])
def test_a_crash_leaves_the_figures_so_far(serve, command, side, expected):
    urls = {"--worker": serve(), "--trusted": serve()}
    with Dying(TINY, steps=60) as urls[side]:
        code, report = command("parity", "--profile", "tiny", *(word for pair in urls.items() for word in pair))
    assert (code, f"worker at {urls[side]} died after" in report["err"]) == (expected, True)
    assert report["figures"]["agreement"]["drafts"] > 0
    assert PARITY in rules_with(report, "not-run")


def test_a_q_with_an_id_twice_is_the_workers_fault(serve, command):
    def repeats_ids(profile):
        return predicting(lambda made, *_: made._replace(ids=made.ids // 10**5))(profile)

    urls = [serve(Worker(TINY, sampled=True, drafter=each(TINY))) for each in (repeats_ids, Trusted)]
    code, report = command("parity", "--worker", urls[0], "--trusted", urls[1], "--profile", "tiny", "--drafts", 8)
    assert (code, "pp3q.q.ascending" in rules_with(report, "failed")) == (1, True)


def test_missing_drafts_prevent_a_pass(serve, command):
    def fails_far_out(profile):
        return unsure(lambda context, _: 1 / (context.anchor_pos < 1000) < 0)(profile)

    urls = [serve(Worker(TINY, drafter=each(TINY))) for each in (fails_far_out, Trusted)]
    code, report = command("parity", "--worker", urls[0], "--trusted", urls[1], "--profile", "tiny", "--drafts", 40)
    assert (code, "could not be compared: one side gave none" in report["err"]) == (2, True)


@pytest.mark.parametrize("sampled", [False, pytest.param(True, marks=slow)])
def test_a_capture_stands_in_for_the_trusted_worker(serve, command, small, tmp_path, sampled):
    recording, path = Recording(SMALL, sampled=sampled, drafter=Trusted(SMALL)), tmp_path / "capture.jsonl"
    command("bench", "--worker", serve(recording), "--profile", small, "--rounds", 1, "--deadline-ms", 9000)
    recording.write(path)
    renamed = replace(SMALL, drafter_identity=b"another build".ljust(32))
    for drafter, expected in (CORRECT["never rounds twice alike"], 0), (FAULTY["swapped taps"][0], 1):
        url = serve(Worker(renamed, sampled=sampled, drafter=drafter(SMALL)))
        code, report = command("parity", "--worker", url, "--capture", path, "--drafts", 150)
        assert (code, report["errors"]) == (expected, [])
        assert report["figures"]["agreement"]["skipped"] == 0
        assert "was compared up to line" in report["err"]
        assert "different identities" in report["err"]


def test_a_released_capture(serve, command):
    url = serve()
    for _ in range(2):  # the second time, the worker has the capture's session open
        code, report = command("parity", "--worker", url, "--capture", RELEASED_CAPTURE)
        agreement = report["figures"]["agreement"]
        assert (code, agreement["mismatches"], agreement["skipped"]) == (0, 0, 0)
        assert agreement["drafts"] > 30
    assert (
        command("parity", "--worker", serve(Worker(TINY, drafter=Trusted(TINY))), "--capture", RELEASED_CAPTURE)[0] == 1
    )


def test_a_slot_is_not_compared_between_a_lost_reply_and_its_rebuild(serve, command, tmp_path):
    rows = [json.loads(line) for line in RELEASED_CAPTURE.read_text().splitlines()]
    rows[6]["reply"] = None
    (tmp_path / "lost.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    code, report = command("parity", "--worker", serve(), "--capture", tmp_path / "lost.jsonl")
    assert (code, report["figures"]["agreement"]["mismatches"], report["figures"]["agreement"]["skipped"]) == (0, 0, 4)


def test_a_few_drafts_decide_nothing(serve, command):
    url = serve(Worker(TINY, drafter=Trusted(TINY)))
    code, report = command("parity", "--worker", url, "--capture", RELEASED_CAPTURE, "--drafts", 4)
    assert (code, rules_with(report, "undecided")) == (2, {PARITY})


@pytest.mark.parametrize(
    ("lines", "worker", "message"),
    [
        (lambda lines: [each for each in lines if '"4453503101000100' not in each], TINY, "has no accepted HELLO"),
        (lambda lines: [], TINY, "has no accepted HELLO"),
        (lambda lines: lines[:1], TINY, "there is no draft to compare"),
        (lambda lines: [*lines[:5], "{"], TINY, "capture.jsonl, line 6"),
        (list, replace(TINY, hidden=8), "capture.jsonl differ in shape: the worker answers CONFIG_MISMATCH"),
        (list, replace(TINY, num_spec=4), "num_spec is 4 against 5"),
        (list, replace(TINY, max_slots=2), "needs a max_slots of 4"),
    ],
)
def test_captures_that_cannot_be_compared(serve, command, tmp_path, lines, worker, message):
    path = tmp_path / "capture.jsonl"
    path.write_text("".join(lines(RELEASED_CAPTURE.read_text().splitlines(keepends=True))))
    code, report = command("parity", "--worker", serve(Worker(worker)), "--capture", path)
    assert (code, message in report["err"]) == (2, True), report["err"]


@pytest.mark.parametrize("words", [[], ["--trusted", "tcp://127.0.0.1:1", "--capture", "x"]])
def test_exactly_one_trusted_source_is_required(command, words):
    code, report = command("parity", "--worker", "tcp://127.0.0.1:1", *words)
    assert (code, "either --trusted URL or --capture FILE" in report["err"]) == (2, True)
