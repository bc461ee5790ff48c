"""Any report can carry plots and tables into its page."""

import re
import subprocess
import sys
from xml.etree import ElementTree

from servecheck.conformance.results import Plot, Report, Table
from servecheck.conformance.settings import Settings
from servecheck.reports.document import report_document
from servecheck.reports.html import report_html

HOSTILE = "</svg><script>alert(1)</script> $\\bad{$ \x1b"


def draw(axes):
    axes.plot([1, 10, 100], [1, 2, 3], label=HOSTILE)
    axes.set(xscale="log", xlabel="tokens")
    axes.legend()


def test_plots_and_rows_stand_in_the_page_as_text():
    table = Table("slow_requests", ("name", "seconds", "cached"), [(HOSTILE, 0.25, None), ("b", 2e-6, 7)])
    report = Report(Settings(), plots=[Plot(HOSTILE, draw), Plot("Again", draw)], tables=[table])
    page = report_html(report)
    assert not re.search(r"<script|http|\x1b", page.replace("http-equiv", ""))
    first, _ = re.findall(r"<svg.*?</svg>", page.replace("xlink:", ""), re.DOTALL)
    assert {"tokens", HOSTILE.replace("\x1b", "\\x1b")} <= set(ElementTree.fromstring(first).itertext())
    ids = re.findall(r' id="([^"]*)"', page)
    assert len(ids) == len(set(ids))
    assert "<td>0.25</td><td>-</td></tr>\n<tr><td>b</td><td>2e-06</td><td>7</td>" in page
    assert report_document(report)["tables"]["slow_requests"][1] == {"name": "b", "seconds": 2e-6, "cached": 7}


def test_a_page_without_plots_does_not_load_matplotlib():
    script = """
import sys
from servecheck.commands.reporting import Report, report_html
from servecheck.conformance.settings import Settings
report_html(Report(Settings()))
sys.exit("matplotlib" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-P", "-c", script]).returncode == 0
