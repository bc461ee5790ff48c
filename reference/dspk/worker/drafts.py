"""How the reference worker turns a drafter's predictions into the values of a STEP reply."""

from collections.abc import Sequence

import numpy as np

from servecheck.reference.dspk.drafter import Context, Drafter
from servecheck.reference.dspk.messages import EntryResult, ReplyHeader, StepReply, Terms
from servecheck.reference.pp3q import Trailer, dyadic24, pick
from servecheck.spec.dspk.layouts import ReplyFlag
from servecheck.spec.pp3q.layouts import SUPPORT


class DraftTable:
    """The arrays of one reply. They are zero until an entry is drafted."""

    def __init__(self, n_req: int, terms: Terms) -> None:
        shape = n_req, terms.num_spec
        self._terms = terms
        self.tokens, self.mask = np.zeros(shape, np.int32), np.zeros(n_req, np.int32)
        self.confidence, self.margin = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        self.ids, self.q = np.zeros((*shape, SUPPORT), np.int32), np.zeros((*shape, SUPPORT), np.float32)

    def draft(self, index: int, drafter: Drafter, context: Context, depth: int, tickets: Sequence[int]) -> None:
        """Fill in one entry: sampled if there are tickets, otherwise greedy."""
        drafted: list[int] = []
        self.mask[index] = bool(tickets)
        for position in range(depth):
            logits, confidence, ids = drafter.predict(context, tuple(drafted))
            at = index, position
            if tickets:
                self.ids[at], self.q[at] = dyadic24(logits, ids)
                token = int(self.ids[at][pick(self.q[at], tickets[position])])
            else:
                token = int(np.argmax(logits) if ids is None else ids[np.argmax(logits)])
            second, best = np.partition(logits, -2)[-2:]
            if not (0 <= token < self._terms.vocab_size and 0 <= confidence <= 1 and np.isfinite(best)):
                raise ValueError(f"the drafter gave token {token}, logit {best} and confidence {confidence}")
            margin = min(best - second, np.finfo(np.float32).max)
            self.tokens[at], self.confidence[at], self.margin[at] = token, confidence, margin
            drafted.append(token)

    def clear(self, index: int) -> None:
        for values in (self.tokens, self.mask, self.confidence, self.margin, self.ids, self.q):
            values[index] = 0

    def reply(self, step_id: int, results: Sequence[EntryResult], want_margin: bool, micros: int) -> StepReply:
        flags = (ReplyFlag.HAS_MARGIN if want_margin else 0) | (ReplyFlag.SAMPLED if self._terms.sampled else 0)
        header = ReplyHeader(step_id, len(results), self._terms.num_spec, flags, micros, micros)
        trailer = Trailer(self.mask, self.ids, self.q) if self._terms.sampled else None
        return StepReply(header, results, self.tokens, self.confidence, self.margin if want_margin else None, trailer)
