"""The worked examples in the prose say what the reference does."""

from dataclasses import replace

from servecheck.reference import dspk, pp3q
from servecheck.reference.dspk.worker import Worker
from servecheck.spec.dspk.layouts import EntryFlag, EntryStatus, Op
from servecheck.spec.prose import prose_path


def test_the_slot_example():
    section = prose_path("dspk").read_text().partition("### A worked example")[2].partition("<!--")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:8]] for line in section.splitlines() if line.startswith("|")][
        2:
    ]
    profile = replace(dspk.load_profile("tiny"), window=4)
    worker = Worker(profile)
    worker.handle(dspk.encode_frame(Op.HELLO, 1, 1, dspk.encode_hello(profile.hello())))
    assert len(rows) == 9
    for seq, (generation, flag, first_pos, n_rows, anchor_pos, status, window_rows) in enumerate(rows, 2):
        flags = EntryFlag.NEED_DRAFT | (EntryFlag[flag] if flag else 0)
        entry = dspk.Entry(0, flags, 0, 0, int(generation), int(first_pos), int(n_rows), 1, int(anchor_pos))
        step = dspk.make_step(seq, [entry], bytes(entry.n_rows * profile.row_bytes), profile.row_bytes)
        body = dspk.decode_frame(worker.handle(dspk.encode_frame(Op.STEP, seq, 1, dspk.encode_step(step))))[1]
        assert dspk.decode_step_reply(body).entries == [(EntryStatus[status], int(window_rows), int(generation))]


def test_the_draw_example():
    prose = " ".join(prose_path("pp3q").read_text().split())
    ids, q = pp3q.dyadic24([2 if token in (1, 3, 4) else -1000 for token in range(40)])
    key = pp3q.draw_key(1, 0, 1, 42)
    tickets = [pp3q.draw_ticket(key, 7, 128 + j) for j in range(2)]
    first, second = (ids[pp3q.pick(q, ticket)] for ticket in tickets)
    assert f"give the key {key:#x}." in prose
    assert f"are {tickets[0]:,} and {tickets[1]:,}." in prose
    assert f"they pick the ids {first} and {second}." in prose
