"""The client suite's worker. It answers with prepared drafts, since the judge checks the rows on the wire directly."""

import random
from functools import cache

import numpy as np

from servecheck.conformance.client.faulty_worker.injection import ForgetfulWorker
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.messages import APPLIED, EntryResult, Step
from servecheck.reference.dspk.profile import Profile
from servecheck.reference.dspk.worker.drafts import DraftTable
from servecheck.reference.pp3q import dyadic24
from servecheck.spec.dspk.layouts import FrameStatus, StepFlag
from servecheck.spec.pp3q.layouts import SUPPORT

_POSITIONS = 256


class _DraftPool:
    """Random tokens with their confidence and q. Any consecutive N of them make a valid draft."""

    def __init__(self, vocab_size: int) -> None:
        rng = random.Random(0)
        proposals = [
            dyadic24(
                np.array([rng.uniform(0, 8) for _ in range(SUPPORT)], np.float32),
                np.array(rng.sample(range(vocab_size), SUPPORT), np.int32),
            )
            for _ in range(_POSITIONS)
        ]
        self.ids, self.q = map(np.array, zip(*proposals, strict=True))
        self.tokens = np.array([rng.choices(ids.tolist(), q.tolist())[0] for ids, q in proposals])
        self.confidence = np.array([rng.random() for _ in range(_POSITIONS)], np.float32)


_pool = cache(_DraftPool)


class CannedWorker(ForgetfulWorker):
    def __init__(self, profile: Profile, *, sampled: bool) -> None:
        super().__init__(profile, sampled=sampled)
        self._pool, self._drafts = _pool(profile.vocab_size), 0

    def _step(self, session: int, step: Step) -> tuple[FrameStatus, bytes]:
        if not self._fits_mode(step):
            return FrameStatus.MALFORMED, b""
        pool, table, results = self._pool, DraftTable(len(step.entries), self.terms), []
        for index, (entry, rows) in enumerate(zip(step.entries, step.rows_by_entry(), strict=True)):
            slot = self._slots[entry.slot]
            status = slot.apply(entry, rows, self.terms, lambda row, position: None)
            results.append(EntryResult(status, len(slot.rows) * (status in APPLIED), entry.generation))
            if depth := entry.consumed(status, self.terms.num_spec):
                self._drafts += 1
                start = self._drafts * 7 % (_POSITIONS - self.terms.num_spec)
                at, run = (index, slice(depth)), slice(start, start + depth)
                table.tokens[at], table.confidence[at], table.margin[at] = pool.tokens[run], pool.confidence[run], 1
                if step.metas and step.metas[index].mask:
                    table.mask[index], table.ids[at], table.q[at] = 1, pool.ids[run], pool.q[run]
        want_margin = bool(step.header.step_flags & StepFlag.WANT_MARGIN)
        return FrameStatus.OK, codec.encode_step_reply(table.reply(step.header.step_id, results, want_margin, 0))
