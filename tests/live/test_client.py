from dataclasses import replace

import numpy as np
import pytest

from servecheck.reference.dspk import CodecError, codec
from servecheck.reference.dspk.client import Client, RefusedError, Update
from servecheck.reference.dspk.server import serving
from servecheck.reference.dspk.worker import Worker
from servecheck.spec.dspk.layouts import EntryStatus, Op
from tests.live.engine import drive, lossy, workload
from tests.live.support import TINY, Loopback, broken
from tests.mutants.live.faulty import now_and_then_stale

ROW = bytes(TINY.row_bytes)


def wired(profile=TINY, *, sampled=False, retries=1, **options):
    wire = Loopback(Worker(profile, sampled=sampled), **options)
    return Client("tcp://:1", profile, sampled=sampled, retries=retries, connect=wire), wire


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("sampled", "max_rows"), [(False, 32), (True, 32), (False, 10), (False, 5)])
def test_both_judges_pass_it_through_losses(seed, sampled, max_rows):
    profile = replace(TINY, max_rows_per_step=max_rows)
    client, wire = wired(profile, sampled=sampled, retries=seed % 2, fate=lossy(seed))
    drive(client, workload(seed, 60, sampled=sampled))
    assert any(exchange.reply is None for exchange in wire.exchanges)
    assert broken(wire.exchanges) == set()


@pytest.mark.parametrize("seed", range(3))
def test_losses_change_no_draft(seed):
    """The drafts hash the window, so they agree only if each resync carries the right rows."""
    updates, worker, expected = list(workload(seed, 80)), Worker(TINY), []
    worker.handle(codec.encode_frame(Op.HELLO, 1, 1, codec.encode_hello(TINY.hello())))
    for seq, step in enumerate(updates, 2):  # the updates as they are, with no client in between
        entries, data = [], [update.rows[-TINY.window * TINY.row_bytes :] for update in step]
        for update, kept in zip(step, data, strict=True):
            count, flags = len(kept) // TINY.row_bytes, update.new + 2 * update.draft
            place = update.anchor_pos - count, count, update.anchor_token, update.anchor_pos
            entries.append(codec.Entry(update.slot, flags, 0, 0, 1, *place))
        body = codec.encode_step(codec.make_step(seq, entries, b"".join(data), TINY.row_bytes))
        reply = codec.decode_step_reply(worker.handle(codec.encode_frame(Op.STEP, seq, 1, body))[32:])
        expected.append([ids.tolist() * update.draft for ids, update in zip(reply.draft_ids, step, strict=True)])
    client, _ = wired(replace(TINY, max_rows_per_step=12), retries=0, fate=lossy(seed))
    results = drive(client, updates)
    assert 5 < results.count(None) < 60
    for drafts, tokens in zip(results, expected, strict=True):
        assert drafts is None or [draft.tokens for draft in drafts] == tokens


@pytest.mark.parametrize("scheme", ["tcp", "ofl"])
def test_a_sampled_session_over_each_transport(scheme):
    rows = np.ones((3, TINY.row_bytes // 2), np.uint16)
    with (
        serving(Worker(TINY, sampled=True), f"{scheme}://:0") as address,
        Client(str(address), TINY, sampled=True) as client,
    ):
        drawn, greedy = client.step([Update(0, rows, 7, 3, seed=5), Update(1, rows, 7, 3)])
        assert client.stats()["window_rows"] == [3, 3, 0, 0]
        client.reset([1])
        assert client.stats()["window_rows"] == [3, 0, 0, 0]
    assert (drawn.status, drawn.window_rows, drawn.q.shape, greedy.q) == (EntryStatus.OK, 3, (5, 32), None)
    assert all(token in ids for token, ids in zip(drawn.tokens, drawn.ids, strict=True))


def test_it_recovers_from_an_eviction():
    with serving(Worker(TINY)) as address, Client(address, TINY) as client, Client(address, TINY) as intruder:
        client.step([Update(0, ROW * 3, 7, 3)])
        intruder.ping()
        (draft,) = client.step([Update(0, ROW, 7, 4, n_out=2)], want_margin=True)
    assert (draft.status, draft.window_rows, len(draft.tokens), len(draft.margin)) == (EntryStatus.OK, 4, 2, 2)


def test_it_starts_a_new_session_after_stale_generation():
    client, wire = wired(forge=now_and_then_stale)
    statuses = [client.step([Update(0, ROW, 7, anchor)])[0].status for anchor in range(1, 11)]
    assert statuses[-2:] == [EntryStatus.STALE_GENERATION, EntryStatus.OK]
    assert len({codec.decode_frame(exchange.request)[0].session for exchange in wire.exchanges}) == 2


def test_rows_go_out_as_views_and_the_caller_may_reuse_its_buffer():
    client, wire = wired()
    rows = bytearray(b"a" * TINY.row_bytes)
    client.step([Update(0, rows, 7, 1)])
    rows[:] = b"b" * TINY.row_bytes
    client.close()
    client.step([Update(0, rows, 7, 2)])
    assert wire.parts[-1] == b"a" * TINY.row_bytes + rows
    assert wire.parts[-1].obj is client._windows[0]._ring.obj


def test_an_invalid_reply_is_refused_and_the_client_goes_on():
    client, wire = wired(forge=lambda reply: reply[:-1] + b"\x7f" if reply[6] == Op.STEP else reply)
    with pytest.raises(CodecError, match=r"entries\[0\].confidence"):
        client.step([Update(0, ROW, 7, 1)])
    wire.forge = bytes
    assert client.step([Update(0, ROW, 7, 2)])[0].window_rows == 2


def test_a_refused_hello_says_what_differs():
    client = Client("tcp://:1", TINY, connect=Loopback(Worker(replace(TINY, window=16))))
    with pytest.raises(RefusedError, match="HELLO with CONFIG_MISMATCH; its window is 16"):
        client.ping()


@pytest.mark.parametrize(
    "wrong",
    [
        Update(4, ROW, 7, 1),
        Update(-1, ROW, 7, 1),
        Update(0, ROW, 7, 1),
        Update(1, ROW + b"x", 7, 1),
        Update(1, ROW * 2, 7, 1),
        Update(1, ROW, -1, 1),
        Update(1, ROW, 7, TINY.max_model_len + 1),
        Update(1, ROW, 7, 1, n_out=6),
        Update(1, ROW, 7, 1, seed=1),
        Update(1, b"", 7, 1),
        Update(1, np.zeros((2, TINY.row_bytes), np.uint8).T, 7, 2),
    ],
)
def test_a_wrong_update_changes_nothing(wrong):
    client, wire = wired()
    with pytest.raises(ValueError, match="slot"):
        client.step([Update(0, ROW * 2, 7, 2), wrong])
    assert not wire.exchanges
    assert client.step([Update(0, ROW, 7, 3)])[0].window_rows == 1
