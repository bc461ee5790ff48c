"""The transformer drafter, and a witness that each of its faulty versions has its fault, apart from any suite."""

import contextlib
import dataclasses
import itertools
import shlex
import subprocess

import numpy as np
import pytest

from servecheck.reference import dspk
from servecheck.reference.dspk.drafter import Batch, Context
from servecheck.reference.dspk.transport import Address, connect
from servecheck.reference.dspk.worker import Worker
from servecheck.reference.dspk.worker.transformer import TransformerDrafter, bf16
from servecheck.spec.dspk.layouts import Op
from tests.dspk.frames import SESSION, TINY, hello_frame, rows_at
from tests.mutants.dspk import drafters
from tests.mutants.dspk.faults.transformer import LIVE, TRANSFORMER
from tests.mutants.dspk.variant import command


def row(seed, size=TINY.row_bytes):
    values = np.random.default_rng(seed).standard_normal(size // 2, np.float32)
    return (values.view(np.uint32) >> 16).astype("<u2").tobytes()


def confidences(drafter, rows, batch=(8, 1), first_pos=0):
    drafter.begin_step(Batch(*batch))
    context = Context([drafter.absorb(each, at) for at, each in enumerate(rows, first_pos)], 5, first_pos + len(rows))
    return np.array([drafter.predict(context, [1] * depth).confidence for depth in range(5)])


def test_bf16_rounds_to_the_nearest():
    values = np.random.default_rng(0).standard_normal(1000, np.float32)
    assert not (bf16(values).view(np.uint32) & 0xFFFF).any()
    assert (abs(bf16(values) - values) <= 2.0 ** (np.frexp(values)[1] - 9)).all()


@pytest.mark.parametrize("profile", [TINY, dspk.load_profile(), dataclasses.replace(TINY, vocab_size=32, hidden=1)])
def test_rounding_follows_the_batch_and_is_less_than_a_row_or_a_swap(profile):
    drafter, rows = TransformerDrafter(profile), [row(seed, profile.row_bytes) for seed in range(9)]
    draft = confidences(drafter, rows[:8])
    assert (confidences(TransformerDrafter(profile), rows[:8]) == draft).all()
    rounding = [abs(confidences(drafter, rows[:8], batch) - draft).mean() for batch in ((9, 1), (8, 2))]
    assert min(rounding) > 0
    for other in [rows[8], *rows[1:8]], rows[7::-1]:
        assert abs(confidences(drafter, other) - draft).mean() > 3 * max(rounding)


def test_only_jitter_changes_a_repeat_and_nothing_changes_an_exact_one():
    rows, jittery, exact = list(map(row, range(8))), drafters.JitteryTransformer(TINY), drafters.ExactTransformer(TINY)
    assert len({confidences(jittery, rows).tobytes() for _ in range(4)}) > 1
    assert (confidences(exact, rows) == confidences(exact, rows, (3, 2))).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [b"\0\0", b"\x80\x7f", b"\x80\xff", b"\xff\xff", b"\x81\x7f", b"\x7f\x7f", b"\1\0"])
@pytest.mark.parametrize("count", [0, 3])
def test_any_window_is_drafted(value, count):
    draft = confidences(TransformerDrafter(TINY), [value * 12] * count, first_pos=1 << 32)
    assert ((draft > 0) & (draft < 1)).all()


def put(rows, first_pos=0, **fields):
    """An entry, with a letter for each of its rows."""
    return rows_at(first_pos, len(rows), **fields), rows


def either(history):
    return history("x"), history("y")


NEWEST = either(lambda x: [[put("abc" + x)]])
SECOND = [[put("abcd")]], [[put("e", slot=1), put("abcd")]]
ROLLED_BACK = either(lambda x: [[put("abc" + x)], [put("", 3)]])
WITNESSES = {
    "newest-unread": NEWEST,
    "ignores-every-row": NEWEST,
    "oldest-unread": either(lambda x: [[put(x + "abcdefg")]]),
    "no-rows-past-16k": either(lambda x: [[put("abc" + x, 16381)]]),
    "mixed-batch-loses-rows": either(lambda x: [[put(x, req_flags=0), put("a", slot=1)], [put("b", 1)]]),
    "mask-off-by-one-in-batch": SECOND,
    "short-append-16-bit": ([[put("abcd", 70000)]], [[put("a", 70000)], [put("bcd", 70001)]]),
    "single-row-one-late": ([[put("ab")]], [[put("a")], [put("b", 1)]]),
    "padding-writes-absent-slot": either(lambda x: [[put("ab")], [put(x, slot=n) for n in (1, 2, 3)], [put("c", 2)]]),
    "reads-entry-before": either(lambda x: [[put(x, slot=1), put("abcd")]]),
    "reads-expired-row": either(lambda x: [[put(x + "abcdefg")], [put("h", 8)]]),
    "reads-rolled-back-row": ROLLED_BACK,
    "q-reads-rolled-back-row": ROLLED_BACK,
    "idle-slot-loses-rows": ([[put("abcd")]], [[put("abc")], *[[put("e", slot=1)]] * 100, [put("d", 3)]]),
    "short-draft-skips-a-row": ([[put("abcd")]], [[put("abcd", n_out=1)]]),
}
"""Two histories whose last drafts must differ if the fault's rule is live-data, and otherwise agree."""


def distance(handle, histories, sampled):
    """How far apart their last drafts begin, over many choices of rows: by q if there is one, else by confidence."""
    seqs, drafts = itertools.count(1), []
    for trial in range(16):
        for side, history in enumerate(histories):
            session = SESSION + side
            handle(hello_frame(next(seqs), session, sampled))
            for batch in history:
                entries, letters = zip(*batch, strict=True)
                rows = b"".join(row([trial, ord(letter)]) for letter in "".join(letters))
                step = dspk.make_step(
                    1, entries, rows, TINY.row_bytes, metas=[dspk.SampleMeta(3, 1)] * len(batch) * sampled
                )
                answer = handle(dspk.encode_frame(Op.STEP, next(seqs), session, dspk.encode_step(step)))
                reply = dspk.decode_step_reply(dspk.decode_frame(answer)[1])
                assert all(each.status < 2 for each in reply.entries)
            drafts.append(reply.trailer.q[-1, 0].max() if sampled else reply.confidence[-1, 0])
    return abs(np.subtract(drafts[::2], drafts[1::2])).mean()


@contextlib.contextmanager
def started(name):
    with subprocess.Popen(shlex.split(command(name)), stdout=subprocess.PIPE, text=True) as process:
        try:
            with contextlib.closing(connect(Address.parse(process.stdout.readline()))) as connection:
                yield lambda frame: connection.send(frame) or connection.receive()
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMER)
def test_faulty_transformer_has_its_fault(name):
    fault, histories = TRANSFORMER[name], WITNESSES[name.removeprefix("transformer-").removesuffix("-jittery")]
    sound = Worker(TINY, sampled=fault.sampled, drafter=getattr(drafters, fault.drafter)(TINY))
    with started(name) as faulty:
        wrong, right = (distance(handle, histories, fault.sampled) for handle in (faulty, sound.handle))
    assert right > 3 * wrong if fault.rule == LIVE else wrong > 3 * right
