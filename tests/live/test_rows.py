"""`tap` and `audit` warn of rows that hold a NaN or only zeros."""

import numpy as np
import pytest

from servecheck.conformance.dspk.live.audit import Side
from servecheck.conformance.dspk.live.rows import FINITE_ROWS, NONZERO_ROWS
from servecheck.conformance.results import Status
from servecheck.reference.dspk.client import Client, Update
from servecheck.reference.dspk.worker import Worker
from tests.live.support import TINY, Loopback, audited

ONE, LARGEST, SMALLEST = 0x3F80, 0xFF7F, 0x0001


def report_of(edit, side=Side.BOTH, strict=False):
    """Five STEPs of two entries with four rows each. `edit` changes the 40 rows."""
    rows, wire = np.full((40, TINY.row_bytes // 2), ONE, np.uint16), Loopback(Worker(TINY))
    edit(rows)
    with Client("tcp://:1", TINY, connect=wire) as client:
        for number, step in enumerate(rows.reshape(5, 2, 4, -1), 1):
            client.step([Update(slot, step[slot], 7, 4 * number, new=number == 1) for slot in (0, 1)])
    return audited(wire.exchanges, side).report("capture", strict=strict)


@pytest.mark.parametrize(
    ("rule", "columns", "value"),
    [
        (FINITE_ROWS, -1, 0x7FC0),
        (FINITE_ROWS, 0, 0xFFFF),
        (FINITE_ROWS, 5, 0xFF80),
        (NONZERO_ROWS, slice(None), 0),
        (NONZERO_ROWS, slice(None), 0x8000),
    ],
)
def test_bad_rows_are_a_warning_that_gives_their_share(rule, columns, value):
    def edit(rows):
        rows[[14, 15, 39], columns] = value

    report = report_of(edit)
    ((finding,),) = [case.findings for case in report.cases if case.findings]
    assert (finding.rule, finding.actual) == (rule, "3 of 40 rows (7.5%)")
    assert finding.where == "connection 1, the first in slot 1 at position 6"
    assert [report.exit_code, *(report_of(edit, side, strict=True).exit_code for side in Side)] == [0, 0, 1, 1]


def test_extreme_values_and_some_zeros_are_fine():
    def edit(rows):
        rows[0], rows[1], rows[1, 3] = LARGEST, 0, SMALLEST

    statuses = {result.rule.id: result.status for result in report_of(edit).rules()}
    assert statuses[FINITE_ROWS] is statuses[NONZERO_ROWS] is Status.PASSED
