"""Records scripted conversations with the reference worker, for the vector groups `conversations` and `audits`."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from servecheck.reference.dspk import codec
from servecheck.reference.dspk.capture import Exchange
from servecheck.reference.dspk.messages import NEED_DRAFT, NEW_GEN, Entry, Header, SampleMeta
from servecheck.reference.dspk.profile import load_profile
from servecheck.reference.dspk.worker import Worker
from servecheck.spec.dspk.layouts import EntryStatus, FrameStatus, Op

PROFILE = "tiny"
PARTIAL, STALE, BAD = EntryStatus.PARTIAL_WINDOW, EntryStatus.STALE_GENERATION, EntryStatus.BAD_ENTRY
RESTART = NEW_GEN | NEED_DRAFT
_BF16_EXPONENT = 0x3F


class Sent(NamedTuple):
    """An entry to send, with the status and window_rows that the vector expects for it."""

    entry: Entry
    status: EntryStatus
    window_rows: int | None
    """None for a refused entry, whose window_rows no MUST rule fixes."""


def rows(first: int, anchor: int, then: int | EntryStatus, status: EntryStatus = EntryStatus.OK, **fields: int) -> Sent:
    """An entry with the rows [first, anchor). `then` is its expected window_rows, or its expected error status."""
    entry = Entry(req_flags=NEED_DRAFT, generation=1, first_pos=first, n_rows=anchor - first, anchor_token=7)
    entry = entry._replace(**{"anchor_pos": anchor, **fields})
    return Sent(entry, then, None) if isinstance(then, EntryStatus) else Sent(entry, status, then)


def rollback(anchor: int, then: int | EntryStatus, status: EntryStatus = EntryStatus.OK, **fields: int) -> Sent:
    return rows(anchor, anchor, then, status, **fields)


class Script:
    """Sends requests to the reference worker, valid or not. `expected` lists the results that the script states."""

    def __init__(self, *, sampled: bool = False) -> None:
        self.profile, self.sampled = load_profile(PROFILE), sampled
        self.worker = Worker(self.profile, sampled=sampled)
        self.exchanges: list[Exchange] = []
        self.expected: list[dict[str, Any]] = []
        self.connection, self.session, self.seq, self.step_id = 1, 11, 0, 0

    def raw(self, frame: bytes, status: FrameStatus, **expected: Any) -> None:
        self.exchanges.append(Exchange(self.connection, frame, _without_version(self.worker.handle(frame))))
        self.expected.append({"status": status.name, **expected})

    def frame(self, op: int, body: bytes = b"", **fields: int) -> bytes:
        """Build the next request. `fields` override its header for this request only."""
        self.seq += "seq" not in fields
        header = Header(op=op, seq=self.seq, session=self.session, body_len=len(body))
        return codec.HEADER.pack(header._replace(**fields)) + body

    def send(self, op: int, body: bytes = b"", status: FrameStatus = FrameStatus.OK, **fields: int) -> None:
        self.raw(self.frame(op, body, **fields), status)

    def hello_body(self, **fields: Any) -> bytes:
        return codec.encode_hello(self.profile.hello(sampled=self.sampled)._replace(**fields))

    def hello(self, status: FrameStatus = FrameStatus.OK, **fields: Any) -> None:
        self.send(Op.HELLO, self.hello_body(**fields), status)

    def reconnect(self) -> None:
        self.connection += 1
        self.hello()

    def new_session(self) -> None:
        self.session, self.seq = self.session + 1, 0
        self.hello()

    def reset(self, mask: int) -> None:
        self.send(Op.RESET, codec.encode_reset(mask))

    def step_body(
        self, *sent: Sent, masks: tuple[int, ...] = (), want_margin: bool = False, extra_padding: int = 0, **fields: int
    ) -> bytes:
        """Build a STEP's body with generated rows. `fields` override those of the STEP's header."""
        self.step_id += 1
        entries, row_bytes = [each.entry for each in sent], self.profile.row_bytes
        data = bytearray(hashlib.shake_128(b"%d" % self.step_id).digest(sum(e.n_rows for e in entries) * row_bytes))
        data[1::2] = [_BF16_EXPONENT | byte & 0x80 for byte in data[1::2]]  # finite, and between 0.5 and 2 in size
        metas = [SampleMeta(42 + at, mask) for at, mask in enumerate(masks or [1] * len(sent) * self.sampled)]
        step = codec.make_step(
            self.step_id, entries, data, row_bytes, want_margin=want_margin, metas=metas, extra_padding=extra_padding
        )
        return codec.encode_step(step._replace(header=step.header._replace(**fields)))

    def step(self, *sent: Sent, **options: Any) -> None:
        self.accepted(self.frame(Op.STEP, self.step_body(*sent, **options)), *sent)

    def accepted(self, frame: bytes, *sent: Sent) -> None:
        entries = [{"status": each.status.name, "window_rows": each.window_rows} for each in sent]
        self.raw(frame, FrameStatus.OK, entries=entries)

    def refused(self, status: FrameStatus, *sent: Sent, **options: Any) -> None:
        self.send(Op.STEP, self.step_body(*sent, **options), status)

    def amend(self, **fields: Any) -> None:
        """Change the last exchange, as a network or a faulty worker would."""
        self.exchanges[-1] = replace(self.exchanges[-1], **fields)


def _without_version(reply: bytes) -> bytes:
    """Replace the worker's name in a HELLO reply. It holds the package's version, which must stay out of vectors."""
    header, body = codec.decode_frame(reply)
    if header.op != Op.HELLO or not body:
        return reply
    about = codec.decode_hello_reply(body)._replace(worker_name=b"reference")
    return reply[: codec.HEADER.size] + codec.encode_hello_reply(about)


Definition = Callable[[Script], None]


class Conversation(NamedTuple):
    id: str
    rules: tuple[str, ...]
    catches: str
    define: Definition
    sampled: bool
    greeted: bool

    def played(self) -> Script:
        script = Script(sampled=self.sampled)
        if self.greeted:
            script.hello()
        self.define(script)
        return script


class Catalogue(list[Conversation]):
    def case(
        self, *rules: str, catches: str, sampled: bool = False, greeted: bool = True
    ) -> Callable[[Definition], None]:
        """A decorator that adds a script under its function's name. With `greeted`, an accepted HELLO precedes it."""

        def add(define: Definition) -> None:
            self.append(Conversation(define.__name__.replace("_", "-"), rules, catches, define, sampled, greeted))

        return add
