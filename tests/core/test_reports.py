import json
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest

from servecheck.conformance.results import CaseResult, Report
from servecheck.conformance.settings import Settings
from servecheck.reference.findings import Finding
from servecheck.reports.html import MAX_FINDINGS_OF_A_RULE, report_html
from tests.support import ROOT

SCHEMA = json.loads((ROOT / "servecheck/reports/report.schema.json").read_text())
STORED = json.loads((Path(__file__).parent / "stored/report-format-1.json").read_text())


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def outputs(lab, tmp_path_factory):
    """Every report of one run in which the implementation's name and answers are hostile."""
    folder = tmp_path_factory.mktemp("reports")
    done = lab.run(
        "passes hostile breaks_must breaks_should cannot_tell does_not_apply has_a_bug",
        *("--gate-cmd", "<script>\x1b[31m\udcff", "--json", "r.json", "--junit", "$HOME.xml", "--html", "r.html"),
        cwd=folder,
    )
    assert done.returncode == 1
    return {path.suffix[1:]: path.read_bytes().decode() for path in folder.iterdir()} | {
        "stdout": done.stdout,
        "stderr": done.stderr,
    }


@pytest.mark.parametrize("name", ["stdout", "stderr", "json", "xml", "html"])
def test_no_control_character_gets_out(outputs, name):
    assert "alert(1)" in outputs[name]
    assert outputs[name].replace("\n", "").isprintable()
    assert name == "json" or len(outputs[name]) < 30_000


def test_the_terminal_shows_markup_as_it_is(outputs):
    assert r"<script>alert(1)</script>]]>&\x1b[31m\x9b\x00\x07\r\n\u202e\ud800[bold]{{ 7 * 7 }}" in outputs["stdout"]


def test_the_page_stands_alone_and_keeps_markup_as_text(outputs):
    page = Page(outputs["html"])
    assert not page.tags & {"script", "link", "img", "iframe"}
    assert all(name != "src" and (name != "href" or value.startswith("#")) for name, value in page.attributes)
    assert r"<script>alert(1)</script>]]>&\x1b[31m" in page.text


def test_the_page_has_verdict_rules_marked_field_and_repeat_command(outputs):
    text = " ".join(Page(outputs["html"]).text.split())
    for part in ("servecheck: FAILED", "It answers <OK>.", "It adds up.", "-k gate:breaks_must", "could not run"):
        assert part in text
    marked = [Page(mark).text for mark in re.findall("<mark>.*?</mark>", outputs["html"])]
    assert "status=BAD" in marked
    assert "status=0" not in marked


def test_the_page_of_a_long_audit_stays_short():
    finding = Finding("dspk.tcp.framing", "a", "b")
    cases = [CaseResult(f"line {n}", (finding.rule,), findings=(finding,)) for n in range(MAX_FINDINGS_OF_A_RULE + 50)]
    html = report_html(Report(Settings(), cases))
    assert (html.count("<dt>Expected"), "50 more cases" in html, "Repeat" in html) == (100, True, False)


def test_json_follows_its_schema_and_loses_nothing(outputs):
    report = json.loads(outputs["json"])
    jsonschema.validate(report, SCHEMA)
    assert report["cases"][1]["findings"][0]["actual"].endswith("\x1b[31m\x9b\x00\x07\r\n\u202e\ud800[bold]{{ 7 * 7 }}")


def test_figures_are_whole_in_json_and_a_sentence_elsewhere(outputs):
    figures = json.loads(outputs["json"])["figures"]
    assert (figures["noise"]["mean"], figures["quiet"]) == (0.25, {"count": 3})
    assert "\nMeasured It hums. <script>" in outputs["stdout"]
    assert "MeasuredIt hums. <script>" in Page(outputs["html"]).text


def test_junit_has_each_case_with_its_id_and_outcome(outputs):
    cases = ElementTree.fromstring(outputs["xml"]).iter("testcase")
    found = {
        next((each.get("value") for each in case.iter("property")), "the run"): [
            child.tag for child in case if child.tag != "properties"
        ]
        for case in cases
    }
    assert found == {
        "gate:passes": [],
        "gate:hostile": ["failure"],
        "gate:breaks_must": ["failure"],
        "gate:breaks_should": ["skipped"],
        "gate:cannot_tell": ["skipped"],
        "gate:does_not_apply": ["skipped"],
        "gate:has_a_bug": ["error"],
        "the run": ["error"],
    }


def members(value, path=""):
    if isinstance(value, dict):
        return {each for key, inner in value.items() for each in members(inner, f"{path}/{key}")}
    if isinstance(value, list):
        return {each for inner in value for each in members(inner, path)}
    return {(path, type(value))}


def test_a_report_of_the_first_release_keeps_its_meaning(outputs):
    jsonschema.validate(STORED, SCHEMA)
    assert members(STORED) <= members(json.loads(outputs["json"]))
