"""pytest's JUnit file, completed with what pytest does not know of the run."""

from xml.etree import ElementTree

from servecheck.conformance.results import Report
from servecheck.reference.text import printable


def completed_junit(xml: bytes, report: Report) -> str:
    """A run that was cut short, or whose known failures are stale, must not look green to a CI server."""
    root = ElementTree.fromstring(xml)
    suite = next(root.iter("testsuite"))
    for skipped in suite.iter("skipped"):
        # pytest escapes only what XML forbids, and gives the path of our test in the text.
        skipped.attrib["message"] = skipped.text = printable(skipped.get("message", ""), 2000)
    for unfinished in suite.findall("testcase"):
        if "name" not in unfinished.attrib:  # the case that Ctrl-C interrupted
            suite.remove(unfinished)
    if problems := report.problems:
        case = ElementTree.SubElement(suite, "testcase", classname="servecheck", name="run", time="0")
        ElementTree.SubElement(case, "error", message="; ".join(printable(problem, 2000) for problem in problems))
        for counter in ("tests", "errors"):
            suite.set(counter, str(int(suite.get(counter, 0)) + 1))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
