"""The report as JUnit XML."""

from xml.etree import ElementTree

from servecheck.conformance.explain import explain
from servecheck.conformance.results import Report, Status
from servecheck.reference.text import printable


def report_junit(report: Report) -> str:
    """For a run that pytest had no part in. The faults stand in the element's text, which is all that GitLab shows."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="servecheck")
    for case in report.cases:
        element = ElementTree.SubElement(suite, "testcase", classname=case.id.rpartition(".")[0], name=case.id)
        if case.status is not Status.PASSED:
            tag = "failure" if report.fails(case.status) else "error" if case.status is Status.NOT_RUN else "skipped"
            lines = [printable(str(each), 1500) for each in case.findings] or [printable(case.reason)]
            heading = explain(case.findings[0], case.status)[:2] if case.findings else []
            ElementTree.SubElement(element, tag, message=lines[0]).text = "\n".join(heading + lines)
    for counter, path in ("tests", "*"), ("failures", "*/failure"), ("errors", "*/error"), ("skipped", "*/skipped"):
        suite.set(counter, str(len(suite.findall(path))))
    return _with_problems(root, suite, report)


def completed_junit(xml: bytes, report: Report) -> str:
    """pytest's file, completed with what pytest does not know of the run."""
    root = ElementTree.fromstring(xml)
    suite = next(root.iter("testsuite"))
    for skipped in suite.iter("skipped"):
        # pytest escapes only what XML forbids, and gives the path of our test in the text.
        skipped.attrib["message"] = skipped.text = printable(skipped.get("message", ""), 2000)
    for unfinished in suite.findall("testcase"):
        if "name" not in unfinished.attrib:  # the case that Ctrl-C interrupted
            suite.remove(unfinished)
    return _with_problems(root, suite, report)


def _with_problems(root: ElementTree.Element, suite: ElementTree.Element, report: Report) -> str:
    """A run that was cut short, or whose known failures are stale, must not look green to a CI server."""
    if problems := report.problems:
        case = ElementTree.SubElement(suite, "testcase", classname="servecheck", name="run", time="0")
        message = "; ".join(printable(problem, 2000) for problem in problems)
        ElementTree.SubElement(case, "error", message=message).text = message
        for counter in ("tests", "errors"):
            suite.set(counter, str(int(suite.get(counter, 0)) + 1))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
