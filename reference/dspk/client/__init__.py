"""A DSPK client that handles sessions, reconnects and rebuilds. `engine` adds a deadline, a backoff and a breaker."""

import contextlib
import secrets
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.dspk import codec, transport
from servecheck.reference.dspk.client.window import ClientWindow
from servecheck.reference.dspk.messages import APPLIED, NEED_DRAFT, Entry, Header, SampleMeta, StepReply, Terms
from servecheck.reference.dspk.profile import Profile
from servecheck.reference.dspk.transport import Address, Connection, OflConnection
from servecheck.reference.dspk.validation import header_faults, hello_reply_faults, validate_step_reply
from servecheck.reference.errors import ServecheckError
from servecheck.reference.wire import Buffer, CodecError
from servecheck.spec.dspk.layouts import EntryStatus, FrameStatus, Op
from servecheck.spec.layout import name_of

__all__ = ["Client", "Draft", "RefusedError", "Update"]

T = TypeVar("T")
_SESSION_IS_GONE = FrameStatus.NO_SESSION, FrameStatus.STALE_SEQ
_MAX_SESSION = (1 << 32) - 1


class Update(NamedTuple):
    """The input for one slot in one round: its new rows, and the token at `anchor_pos` that the draft continues."""

    slot: int
    rows: Any
    """Any C-contiguous buffer: the rows of the positions that end just before `anchor_pos`. Empty for a rollback."""
    anchor_token: int
    anchor_pos: int
    new: bool = False
    """True if these rows start another request, so that the slot's earlier rows are dropped."""
    draft: bool = True
    n_out: int = 0
    seed: int | None = None
    """In a sampled session: the seed of the draw, or None to draft greedily."""


class Draft(NamedTuple):
    """The worker's answer for one slot. The lists have a value for each draft token, and are empty without a draft."""

    status: EntryStatus
    window_rows: int
    tokens: list[int]
    confidence: list[float]
    margin: list[float] | None
    ids: NDArray[np.int32] | None
    """For a sampled draft, the tokens that each position was drawn from: [N, 32], like `q`."""
    q: NDArray[np.float32] | None


class RefusedError(ServecheckError):
    """The worker refused a request of this `op` with this `status`. `detail` names any HELLO fields that differ."""

    def __init__(self, op: int, status: int, detail: str = "") -> None:
        super().__init__(op, status, detail)
        self.op, self.status, self.detail = op, status, detail

    def __str__(self) -> str:
        return f"the worker answered {name_of(Op, self.op)} with {name_of(FrameStatus, self.status)}{self.detail}"


class Client:
    """One engine's session with a worker. Not thread-safe.

    `url` is the worker's address, `profile` the model's shape, and `sampled` asks for sampled drafts. `timeout` is the
    seconds allowed for each connect, write and reply. `connect` replaces the function that opens a connection.

    Each method connects if it has to. After a lost connection or session it tries again, `retries` times, and then
    raises OSError or RefusedError. A reply that breaks a rule raises CodecError. The client stays usable after each of
    these, and has kept the rows that it was given. A bad `url` raises UsageError.
    """

    def __init__(
        self,
        url: str | Address,
        profile: Profile,
        *,
        sampled: bool = False,
        timeout: float = 10.0,
        retries: int = 1,
        connect: Callable[[Address, float], Connection] = transport.connect,
    ) -> None:
        self._address = url if isinstance(url, Address) else Address.parse(url)
        self._profile, self._sampled, self._hello = profile, sampled, profile.hello(sampled=sampled)
        self._timeout, self._retries, self._connect = timeout, retries, connect
        self._windows = [ClientWindow(profile.window, profile.row_bytes) for _ in range(profile.max_slots)]
        self._connection: Connection | None = None
        self._terms: Terms | None = None
        self._session = secrets.randbelow(_MAX_SESSION) + 1
        self._seq = self._step_id = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection. The next call reconnects, and rebuilds each slot when it is next used."""
        if self._connection:
            self._connection.close()
        self._connection = self._terms = None
        for window in self._windows:
            window.lose_sync()

    def step(self, updates: Sequence[Update], *, want_margin: bool = False) -> list[Draft]:
        """Send the updates, in several STEPs if necessary, and return a draft for each, in order.

        `want_margin` also asks for margins. An invalid update raises ValueError, and then nothing has changed.
        """
        if want_margin and self._sampled:
            raise ValueError("a sampled session has no margins")
        self._keep(updates)
        drafts: list[Draft] = []
        while len(drafts) < len(updates):
            drafts += self._attempt(partial(self._step, updates[len(drafts) :], want_margin))
        return drafts

    def reset(self, slots: Iterable[int]) -> None:
        """Empty these slots, in the client and in the worker. Raises ValueError for a slot that does not exist."""
        emptied = {slot: self._window(slot) for slot in slots}
        body = codec.encode_reset(sum(1 << slot for slot in emptied if slot < 8 * codec.RESET.size))
        for window in emptied.values():
            window.clear()
        self._attempt(lambda terms: self._call(Op.RESET, body))

    def stats(self) -> dict[str, Any]:
        """Return the worker's counters, as the JSON object that it sends."""
        return self._attempt(lambda terms: codec.decode_stats(self._call(Op.STATS)))

    def ping(self) -> None:
        """Return once the worker has answered a PING."""
        self._attempt(lambda terms: self._call(Op.PING))

    def _keep(self, updates: Sequence[Update]) -> None:
        if len({update.slot for update in updates}) < len(updates):
            raise ValueError("a step takes one update for each slot")
        for update, rows in [(update, self._checked_rows(update)) for update in updates]:
            self._windows[update.slot].take(rows, update.anchor_pos, new=update.new)

    def _window(self, slot: int) -> ClientWindow:
        if not 0 <= slot < len(self._windows):
            raise ValueError(f"slot {slot} is not from 0 to {len(self._windows) - 1}")
        return self._windows[slot]

    def _checked_rows(self, update: Update) -> memoryview:
        profile, view = self._profile, memoryview(update.rows)
        if not view.c_contiguous or view.nbytes % profile.row_bytes:
            raise ValueError(f"slot {update.slot}: rows must be contiguous, {profile.row_bytes} bytes each")
        count = view.nbytes // profile.row_bytes
        for name, value, lowest, highest in (
            ("anchor_pos", update.anchor_pos, count, profile.max_model_len),
            ("anchor_token", update.anchor_token, 0, profile.vocab_size - 1),
            ("n_out", update.n_out, 0, 0 if self._sampled and update.n_out != profile.num_spec else profile.num_spec),
            ("seed", update.seed or 0, -(1 << 63), (1 << 63) - 1),
        ):
            if not lowest <= value <= highest:
                raise ValueError(f"slot {update.slot}: {name} {value} is not from {lowest} to {highest}")
        if update.seed is not None and not self._sampled:
            raise ValueError(f"slot {update.slot}: a seed needs a sampled session")
        window = self._window(update.slot)
        if not count and (update.new or not window.lo < update.anchor_pos <= window.end):
            raise ValueError(f"slot {update.slot}: the row at {update.anchor_pos - 1} is neither given nor kept")
        return view.cast("B") if count else memoryview(b"")

    def _attempt(self, action: Callable[[Terms], T]) -> T:
        retries = self._retries
        while True:
            try:
                return action(self._terms or self._open())
            except BaseException as error:
                # After any error, even Ctrl-C, a reply may still arrive and the worker's slots are unknown. So close.
                self.close()
                if session_is_gone := isinstance(error, RefusedError) and error.status in _SESSION_IS_GONE:
                    self._new_session()
                if retries <= 0 or not (session_is_gone or isinstance(error, OSError)):
                    raise
                retries -= 1

    def _new_session(self) -> None:
        self.close()
        self._session = self._session % _MAX_SESSION + 1

    def _open(self) -> Terms:
        self._connection = self._connect(self._address, self._timeout)
        if isinstance(self._connection, OflConnection) and self._connection.grant_faults:
            raise ConnectionRefusedError(f"in the ofl handshake, {self._connection.grant_faults[0]}")
        about = codec.decode_hello_reply(self._call(Op.HELLO, codec.encode_hello(self._hello)))
        for fault in hello_reply_faults(self._hello, about):
            raise fault
        if about.max_slots < len(self._windows):
            raise RefusedError(Op.HELLO, FrameStatus.OK, f", but has only {about.max_slots} slots")
        self._terms = Terms.agreed(self._hello, about)
        return self._terms

    def _call(self, op: Op, *body: Buffer) -> memoryview:
        if self._connection is None:
            raise ConnectionError("not connected")
        self._seq += 1
        self._connection.send(*codec.frame_parts(op, self._seq, self._session, *body))
        header, reply = codec.decode_frame(self._connection.receive())
        for fault in header_faults(Header(op=op, seq=self._seq, session=self._session), header):
            raise fault
        if header.status != FrameStatus.OK:
            raise RefusedError(op, header.status, self._differences(reply) if op == Op.HELLO else "")
        return reply

    def _differences(self, refusal: Buffer) -> str:
        with contextlib.suppress(CodecError):
            faults = hello_reply_faults(self._hello, codec.decode_hello_reply(refusal))
            return "".join(f"; its {fault.field} is {fault.actual}" for fault in faults)
        return ""

    def _step(self, updates: Sequence[Update], want_margin: bool, terms: Terms) -> list[Draft]:
        """Send as many of the updates as one STEP can hold."""
        entries: list[Entry] = []
        rows: list[memoryview] = []
        room = max_rows = min(terms.limits.max_rows, self._profile.max_rows_per_step)
        for update in updates:
            window = self._windows[update.slot]
            if min(window.owed, max_rows) > room:
                break
            entry, views = window.send(max_rows)
            flags = entry.req_flags | (NEED_DRAFT if update.draft else 0)
            own = {"slot": update.slot, "n_out": update.n_out, "anchor_token": update.anchor_token}
            entries.append(entry._replace(req_flags=flags, **own))
            rows, room = rows + views, room - entry.n_rows
        metas = [SampleMeta(update.seed or 0, update.seed is not None) for update in updates[: len(entries)]]
        metas = metas if self._sampled else []
        self._step_id += 1
        # To avoid copying the rows, build the STEP without them, correct its row_bytes, and send them as extra parts.
        step = codec.make_step(self._step_id, entries, b"", 0, want_margin=want_margin, metas=metas)
        step = step._replace(header=step.header._replace(row_bytes=terms.limits.row_bytes))
        reply = codec.decode_step_reply(self._call(Op.STEP, codec.encode_step(step), *rows))
        validate_step_reply(step, reply, terms)
        for entry, result in zip(entries, reply.entries, strict=True):
            window = self._windows[entry.slot]
            if result.status not in APPLIED or result.window_rows < window.end - window.lo:
                window.lose_sync()
            if result.status == EntryStatus.STALE_GENERATION:
                self._new_session()
        return [_draft(reply, index, entry) for index, entry in enumerate(entries)]


def _draft(reply: StepReply, index: int, entry: Entry) -> Draft:
    result, trailer = reply.entries[index], reply.trailer
    count = entry.consumed(result.status, reply.header.num_spec)
    return Draft(
        EntryStatus(result.status),
        result.window_rows,
        reply.draft_ids[index, :count].tolist(),
        reply.confidence[index, :count].tolist(),
        None if reply.margin is None else reply.margin[index, :count].tolist(),
        trailer.ids[index] if trailer and count and trailer.mask[index] else None,
        trailer.q[index] if trailer and count and trailer.mask[index] else None,
    )
