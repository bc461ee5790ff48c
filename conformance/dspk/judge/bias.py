"""Looks for tokens that follow a sharper or a flatter q than the one sent, in all draws or in one kind of draw.

Each bet is a likelihood ratio. A kind of draw is told from the request and the entry's status, never from a token, so
the bets on it stay fair. There are many kinds, and each has only its share of one statistic's stake.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.dspk.messages import NEED_DRAFT, Step, StepReply
from servecheck.spec.dspk.layouts import EntryStatus
from servecheck.spec.pp3q.layouts import DEPTHS

_EXPONENTS = np.array([0, 0.5, 0.7, 0.85, 0.93, 1.07, 1.15, 1.43, 2, 4])
_GREEDY_SHARES = np.array([0.02, 0.05, 0.15, 0.5, 0.97])
_BIASES = [
    *(f"tokens that fit q^{power:g} better" for power in _EXPONENTS),
    *("the likeliest token too often" for _ in _GREEDY_SHARES),
]
_MOST_CIRCUMSTANCES = 32
_LOG_KINDS = math.log(_MOST_CIRCUMSTANCES * (max(DEPTHS) + 1) * len(_BIASES))


def circumstances(step: Step, reply: StepReply, index: int) -> list[str]:
    """What sets an entry apart for a worker's batching. The empty one holds for every entry."""
    entry, masks = step.entries[index], [meta.mask for meta in step.metas]
    drafted = [mask for mask, each in zip(masks, step.entries, strict=True) if each.req_flags & NEED_DRAFT]
    partial = reply.entries[index].status == EntryStatus.PARTIAL_WINDOW
    applying = {
        "": True,
        f"in entry {index} of a STEP" if index < 4 else "in entries after the fourth": True,
        f"in slot {entry.slot}" if entry.slot < 4 else "in slots above 3": True,
        f"where the STEP's drafts number {len(drafted) if len(drafted) < 5 else 'over 4'}": True,
        "in the last entry of a STEP": index == len(masks) - 1,
        "in a STEP with a greedy draft": not all(drafted),
        "in a STEP whose first draft is greedy": not drafted[0],
        "in a STEP whose last draft is greedy": not drafted[-1],
        "right behind a greedy entry": index > 0 and not masks[index - 1],
        "in a STEP with an undrafted entry": len(drafted) < len(masks),
        "in entries without rows": not entry.n_rows,
        "in partial windows" if partial else "in complete windows": True,
        "with a negative seed": step.metas[index].seed < 0,
        "past position 32,767": entry.anchor_pos >> 15,
    }
    return [name for name, applies in applying.items() if applies]


class BiasScan:
    STATISTICS = len(_BIASES) + 1

    def __init__(self) -> None:
        self._logs: dict[str, NDArray[np.float64]] = {}
        """For each circumstance, the log e-value by bias and by position in the draft."""

    def add(self, q: NDArray[np.float64], chosen: NDArray[Any], kinds: list[str]) -> None:
        rows, shares = np.arange(len(q)), _GREEDY_SHARES[:, None]
        mass, tilted = q[rows, chosen], np.where(q > 0, q ** _EXPONENTS[:, None, None], 0)
        tilts = tilted[:, rows, chosen] / tilted.sum(axis=2) / mass
        logs = np.log(np.concatenate([tilts, 1 - shares + shares * (chosen == q.argmax(axis=1)) / mass]))
        for kind in kinds:
            if kind not in self._logs:
                self._logs[kind] = np.zeros((len(_BIASES), max(DEPTHS)))
            self._logs[kind][:, : len(q)] += logs

    def evidence(self) -> list[tuple[float, str]]:
        """The log e-value of the best bets, and what each sees."""
        found = [(0.0, "")]
        for kind, logs in self._logs.items():
            bias, position = divmod(int(logs.argmax()), logs.shape[1])
            found.append((logs.max() - _LOG_KINDS, f"{_BIASES[bias]} at position {position} {kind}".strip()))
            totals = logs.sum(axis=1)
            found.append((totals.max() - _LOG_KINDS * bool(kind), f"{_BIASES[totals.argmax()]} {kind}".strip()))
        return found
