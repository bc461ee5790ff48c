"""Looks for tokens that follow a sharper or a flatter q than the one sent, in all draws or in one group of draws.

A group is defined by the request and the entry's status, never by a drawn token, so the tests stay valid within it.
There are many groups, so the evidence from any one of them is divided by the number of tests on groups.
"""

import math
from collections import defaultdict

import numpy as np

from servecheck.conformance.evidence.draws import BIASES, Array, bias_log_ratios
from servecheck.reference.dspk.messages import NEED_DRAFT, Step, StepReply
from servecheck.spec.dspk.layouts import EntryStatus
from servecheck.spec.pp3q.layouts import DEPTHS

_ALL_DRAWS = ""
_MAX_GROUPS = 32
"""An upper bound on the number of names that `groups_of` can give."""
_LOG_GROUP_TESTS = math.log(_MAX_GROUPS * (max(DEPTHS) + 1) * len(BIASES))


def groups_of(step: Step, reply: StepReply, index: int) -> list[str]:
    """Names the groups to which an entry's draws belong: the situations that a worker's batching may treat apart."""
    entry, masks = step.entries[index], [meta.mask for meta in step.metas]
    drafted = [mask for mask, each in zip(masks, step.entries, strict=True) if each.req_flags & NEED_DRAFT]
    partial = reply.entries[index].status == EntryStatus.PARTIAL_WINDOW
    applying = {
        _ALL_DRAWS: True,
        f"in entry {index} of a STEP" if index < 4 else "in entries after the fourth": True,
        f"in slot {entry.slot}" if entry.slot < 4 else "in slots above 3": True,
        f"where the number of drafts in the STEP is {len(drafted) if len(drafted) < 5 else 'over 4'}": True,
        "in the last entry of a STEP": index == len(masks) - 1,
        "in a STEP with a greedy draft": not all(drafted),
        "in a STEP whose first draft is greedy": not drafted[0],
        "in a STEP whose last draft is greedy": not drafted[-1],
        "directly after a greedy entry": index > 0 and not masks[index - 1],
        "in a STEP with an entry that asks for no draft": len(drafted) < len(masks),
        "in entries without rows": not entry.n_rows,
        "in partial windows" if partial else "in complete windows": True,
        "with a negative seed": step.metas[index].seed < 0,
        "past position 32,767": entry.anchor_pos >> 15,
    }
    return [name for name, applies in applying.items() if applies]


class BiasScan:
    TESTS = len(BIASES) + 1
    """One for each bias over all draws, and one for all the groups together."""

    def __init__(self) -> None:
        self._log_ratios: dict[str, Array] = defaultdict(lambda: np.zeros((len(BIASES), max(DEPTHS))))
        """For each group, the evidence by bias and by position in the draft."""

    def add(self, q: Array, chosen: Array, groups: list[str]) -> None:
        log_ratios = bias_log_ratios(q, chosen)
        for group in groups:
            self._log_ratios[group][:, : len(q)] += log_ratios

    def evidence(self) -> list[tuple[float, str]]:
        """The log likelihood ratios of each group's strongest tests, each with a description of what it has found."""
        found = [(0.0, "")]
        for group, logs in self._log_ratios.items():
            bias, position = divmod(int(logs.argmax()), logs.shape[1])
            found.append((logs.max() - _LOG_GROUP_TESTS, f"{BIASES[bias]} at position {position} {group}".strip()))
            totals, penalty = logs.sum(axis=1), 0 if group == _ALL_DRAWS else _LOG_GROUP_TESTS
            found.append((totals.max() - penalty, f"{BIASES[totals.argmax()]} {group}".strip()))
        return found
