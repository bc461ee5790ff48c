"""Valid request frames on the tiny profile."""

from servecheck.reference import dspk
from servecheck.spec.dspk.layouts import EntryFlag, Op

TINY = dspk.load_profile("tiny")
SESSION = 7


def hello_frame(seq, session=SESSION, sampled=False):
    return dspk.encode_frame(Op.HELLO, seq, session, dspk.encode_hello(TINY.hello(sampled=sampled)))


def rows_at(first_pos, n_rows, **fields):
    entry = dspk.Entry(0, EntryFlag.NEED_DRAFT, 0, 0, 5, first_pos, n_rows, 1, first_pos + n_rows)
    return entry._replace(**fields)


def step_frame(seq, *entries, sampled=False, session=SESSION):
    rows = bytes([seq % 256]) * TINY.row_bytes * sum(entry.n_rows for entry in entries)
    step = dspk.make_step(seq, entries, rows, TINY.row_bytes, metas=[dspk.SampleMeta(3, 1)] * len(entries) * sampled)
    return dspk.encode_frame(Op.STEP, seq, session, dspk.encode_step(step))
