"""Drafts that round: what the report says of the noise, and what the profile's tolerances do."""

import json
import random

import pytest

from servecheck import runner
from servecheck.conformance.evidence.sequential import Bet
from servecheck.conformance.settings import Settings
from servecheck.reports.document import report_document
from tests.mutants.dspk.variant import command
from tests.support import ROOT

SHORT_APPENDS = "route_does_not_matter[row-by-row]"


def run(name, keyword, profile="tiny"):
    return runner.run(["dspk"], Settings(worker_cmd=command(name), profile=str(profile)), keyword=keyword)


def statuses(report):
    return {result.rule.id: result.status for result in report.rules()}


def tiny_with(tmp_path, **tolerances):
    path = tmp_path / "profile.json"
    path.write_text(json.dumps(json.loads((ROOT / "spec/dspk/profiles/tiny.json").read_text()) | tolerances))
    return path


@pytest.mark.parametrize("chance", [1 / 3, 1 / 2, 2 / 3])
def test_bet_is_won_by_chance_no_more_often_than_its_odds_say(chance):
    source = random.Random(0)

    def is_won(rate):
        bet = Bet(chance, odds=20)
        while bet.is_open:
            bet.add(source.random() < rate)
        return bet.won

    assert sum(is_won(chance) for _ in range(2000)) <= 2000 / 20
    assert sum(is_won(0.98) for _ in range(200)) >= 190


@pytest.mark.parametrize(("name", "repeats_exactly"), [("transformer", True), ("transformer-jittery", False)])
def test_report_states_the_noise(name, repeats_exactly):
    noise = report_document(run(name, SHORT_APPENDS))["figures"]["noise"]
    assert (noise["repeat_confidence"] == 0) == repeats_exactly
    assert 0 < noise["shape_confidence"] < noise["allowed_confidence"] < noise["one_row_confidence"]
    assert f"{noise['shape_confidence']:.2g} in confidence" in noise["summary"]


def test_a_failure_far_above_the_noise_gives_both_and_suggests_no_tolerance(tmp_path):
    (finding,) = run("transformer-single-row-one-late", SHORT_APPENDS).cases[0].findings
    assert "a difference of 0.0" in finding.actual and "Rounding explains 0.0" in finding.actual
    assert "_tolerance" not in finding.actual
    lenient = tiny_with(tmp_path, confidence_tolerance=0.2, margin_tolerance=1)
    assert run("transformer-single-row-one-late", SHORT_APPENDS, lenient).exit_code == 0


def test_tolerance_may_be_stricter_than_the_noise(tmp_path):
    (finding,) = run("transformer", SHORT_APPENDS, tiny_with(tmp_path, confidence_tolerance=0)).cases[0].findings
    assert "confidence_tolerance" in finding.actual


def test_no_tolerance_excuses_dead_data(tmp_path):
    lenient = tiny_with(tmp_path, confidence_tolerance=1, margin_tolerance=100)
    report = run("transformer-reads-rolled-back-row-jittery", "no_effect[rolled-back]", lenient)
    assert statuses(report) == {"dspk.draft.dead-data": "failed"}


@pytest.mark.parametrize(
    ("name", "status"), [("transformer-deaf-jittery", "failed"), ("transformer-fading", "undecided")]
)
def test_a_faint_row_is_undecided_but_a_drafter_that_reads_no_row_fails(name, status):
    assert statuses(run(name, "every_row_of_a_full_window")) == {"dspk.draft.live-data": status}


def test_routes_do_not_fail_for_a_dead_row_that_has_failed_already():
    report = run("sees-rolled-back-row", "no_effect[rolled-back] or route_does_not_matter[rolled-back]")
    assert statuses(report) == {"dspk.draft.dead-data": "failed", "dspk.draft.any-route": "not-run"}
