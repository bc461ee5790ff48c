"""The report as JUnit XML."""

from xml.etree.ElementTree import Element, SubElement, tostring

from servecheck.conformance.explain import explain_case
from servecheck.conformance.results import CaseResult, Report, Status
from servecheck.reference.text import printable

MAX_MESSAGE = 2000


def report_junit(report: Report) -> str:
    """A `testcase` for each case that ran, and one named `run` for any problem with the run as a whole."""
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="servecheck", time=f"{sum(c.seconds for c in report.cases):.3f}")
    _add_properties(suite, verdict=report.verdict_line)
    problems = report.problems
    # The cases that a run never reached are left out, if something else keeps it from looking green.
    ended_early = bool(problems) or report.verdict is Status.FAILED
    for case in report.cases:
        if not (ended_early and case.status is Status.NOT_RUN and not case.reason):
            _add_case(suite, report, case)
    if problems:
        message = "; ".join(printable(problem, MAX_MESSAGE) for problem in problems)
        element = SubElement(suite, "testcase", classname="servecheck", name="run", time="0")
        SubElement(element, "error", message=message).text = message
    counted = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    for attribute, path in counted.items():
        suite.set(attribute, str(len(suite.findall(path))))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _add_case(suite: Element, report: Report, case: CaseResult) -> None:
    section = case.all_rules[0].rpartition(".")[0]
    element = SubElement(suite, "testcase", classname=section, name=printable(case.id), time=f"{case.seconds:.3f}")
    _add_properties(element, case=case.id, rules=" ".join(case.rules))
    if case.status is Status.PASSED:
        return
    if report.fails(case.status):
        tag = "failure"
    else:
        tag = "error" if case.status is Status.NOT_RUN and not case.is_blocked else "skipped"
    summary = "; ".join(f"{finding.rule}: {finding}" for finding in case.findings) or case.reason
    message = printable(f"{case.status}: {summary}", MAX_MESSAGE)
    # GitLab shows an element's text but not its message.
    SubElement(element, tag, message=message).text = "\n".join(explain_case(report.settings, case)) or message


def _add_properties(element: Element, **values: str) -> None:
    properties = SubElement(element, "properties")
    for name, value in values.items():
        SubElement(properties, "property", name=name, value=printable(value))
