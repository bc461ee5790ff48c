"""Checks the hidden states that an engine sends. A worker accepts any bytes, and only its drafts get worse."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.dspk.messages import Step
from servecheck.reference.findings import Finding
from servecheck.reference.text import counted

FINITE_ROWS, NONZERO_ROWS = "dspk.client.finite-rows", "dspk.client.nonzero-rows"
_PROBLEMS = {FINITE_ROWS: "a NaN or an infinity", NONZERO_ROWS: "only zeros"}
_WITHOUT_SIGN, _INFINITY = np.uint16(0x7FFF), 0x7F80
"""Bit patterns of a bfloat16. Without the sign bit, every NaN is greater than infinity and every number is less."""


def bad_rows(bits: NDArray[np.uint16]) -> dict[str, NDArray[np.bool_]]:
    """For each rule, which rows of a two-dimensional array of bfloat16 bits break it."""
    largest = (bits & _WITHOUT_SIGN).max(axis=1)
    return {FINITE_ROWS: largest >= _INFINITY, NONZERO_ROWS: largest == 0}


class RowJudge:
    def __init__(self) -> None:
        self.rows = 0
        self.bad: Counter[str] = Counter()
        """For each rule, how many rows have broken it."""

    def observe(self, step: Step) -> Iterator[Finding]:
        """Count the rows of a well-formed STEP. For each rule, yield a finding that names the first bad row."""
        count, row_bytes = step.header.n_rows, step.header.row_bytes
        if not (count and row_bytes) or row_bytes % 2:
            return
        self.rows += count
        for rule, is_bad in bad_rows(np.frombuffer(step.rows, "<u2").reshape(count, -1)).items():
            if bad := int(is_bad.sum()):
                self.bad[rule] += bad
                places = [(entry.slot, entry.first_pos + row) for entry in step.entries for row in range(entry.n_rows)]
                where = "the first in slot {} at position {}".format(*places[int(is_bad.argmax())])
                yield Finding(
                    rule, f"no row with {_PROBLEMS[rule]}", f"{bad} in a STEP of {counted(count, 'row')}", where
                )

    def with_total(self, finding: Finding) -> Finding:
        """The finding with the share of bad rows in all the traffic, in place of the count for its own STEP."""
        bad = self.bad[finding.rule]
        return replace(finding, actual=f"{bad} of {counted(self.rows, 'row')} ({100 * bad / self.rows:.3g}%)")
