"""Clients with one bug each. The worker is correct, except where a bug needs a forged STALE_GENERATION to show."""

import contextlib
from typing import NamedTuple

from servecheck.reference.dspk import codec
from servecheck.reference.dspk.client import Client
from servecheck.reference.dspk.client.window import ClientWindow
from servecheck.reference.dspk.messages import NEW_GEN, Terms
from servecheck.reference.dspk.worker import Worker
from servecheck.spec.dspk.layouts import EntryStatus, Op
from tests.live.engine import drive, lossy, workload
from tests.live.support import TINY, Loopback


class Fault(NamedTuple):
    rule: str
    client: type
    forge: object = bytes


def traffic(fault, seed=0):
    wire = Loopback(Worker(TINY), lossy(seed), fault.forge)
    drive(fault.client("tcp://:1", TINY, connect=wire), workload(seed, 60))
    return wire.exchanges


def now_and_then_stale(reply):
    header, body = codec.decode_frame(reply)
    if header.op != Op.STEP or header.status or header.seq % 10:
        return reply
    step = codec.decode_step_reply(body)
    entries = [result._replace(status=EntryStatus.STALE_GENERATION, window_rows=0) for result in step.entries]
    stale = step._replace(entries=entries, draft_ids=step.draft_ids * 0, confidence=step.confidence * 0)
    return codec.HEADER.pack(header) + codec.encode_step_reply(stale)


class SessionZero(Client):
    def _open(self):
        self._session = 0
        return super()._open()


class SeqByConnection(Client):
    def _open(self):
        self._seq = 0
        return super()._open()


class PingTakesNoSeq(Client):
    def _call(self, op, *body):
        self._seq -= op == Op.PING
        return super()._call(op, *body)


class KeepsConnectionAfterTimeout(Client):
    def close(self):
        for window in self._windows:
            window.lose_sync()


class HelloOnlyOnce(Client):
    agreed: Terms | None = None

    def _open(self):
        if not self.agreed:
            self.agreed = super()._open()
        else:
            self._connection, self._terms = self._connect(self._address, self._timeout), self.agreed
        return self.agreed


class Retransmits(Client):
    def _call(self, op, *body):
        with contextlib.suppress(TimeoutError):
            return super()._call(op, *body)
        if op != Op.STEP:
            raise TimeoutError
        self._open()
        return super()._call(op, *body)


class KeepsSession(Client):
    def _new_session(self):
        self.close()


def editing_steps(edit):
    class Editing(Client):
        def _call(self, op, *body):
            if op == Op.STEP:
                body = [codec.encode_step(edit(codec.decode_step(b"".join(body))))]
            return super()._call(op, *body)

    return Editing


def editing_entries(edit):
    return editing_steps(lambda step: step._replace(entries=[edit(entry) for entry in step.entries]))


def with_windows(window):
    class Rewired(Client):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self._windows = [window(TINY.window, TINY.row_bytes) for _ in self._windows]

    return Rewired


class NeverResyncs(ClientWindow):
    def lose_sync(self):
        pass


class ResyncsOnlyNewRows(ClientWindow):
    resync = False

    def lose_sync(self):
        self.resync = True

    def send(self, max_rows):
        entry, rows = super().send(max_rows)
        flags, self.resync = entry.req_flags | NEW_GEN * self.resync, False
        return entry._replace(req_flags=flags), rows


class GenerationByRequest(ClientWindow):
    def clear(self):
        super().clear()
        self._generation = 0


FAULTS = {
    "session-zero": Fault("dspk.client.session", SessionZero),
    "seq-by-connection": Fault("dspk.client.seq", SeqByConnection),
    "ping-takes-no-seq": Fault("dspk.client.seq", PingTakesNoSeq),
    "keeps-connection-after-timeout": Fault("dspk.client.one-outstanding", KeepsConnectionAfterTimeout),
    "hello-only-once": Fault("dspk.client.hello-first", HelloOnlyOnce),
    "slots-from-one": Fault("dspk.client.well-formed", editing_entries(lambda e: e._replace(slot=e.slot + 1))),
    "anchor-is-last-row": Fault(
        "dspk.client.well-formed", editing_entries(lambda e: e._replace(anchor_pos=e.anchor_pos - 1))
    ),
    "private-flag": Fault(
        "dspk.client.reserved-zero", editing_entries(lambda e: e._replace(req_flags=e.req_flags | 8))
    ),
    "dirty-padding": Fault(
        "dspk.client.reserved-zero", editing_steps(lambda step: step._replace(padding=b"\xcc" * len(step.padding)))
    ),
    "generation-by-request": Fault("dspk.client.generation", with_windows(GenerationByRequest)),
    "retransmits": Fault("dspk.client.no-repeat", Retransmits),
    "never-resyncs": Fault("dspk.client.resync", with_windows(NeverResyncs)),
    "resyncs-only-new-rows": Fault("dspk.client.resync", with_windows(ResyncsOnlyNewRows)),
    "resync-without-new-gen": Fault(
        "dspk.client.resync", editing_entries(lambda e: e._replace(req_flags=e.req_flags & ~NEW_GEN))
    ),
    "keeps-session-after-stale": Fault("dspk.client.new-session-after-stale", KeepsSession, now_and_then_stale),
}
