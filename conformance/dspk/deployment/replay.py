"""Sending a capture's requests to a worker, to set its drafts beside the recorded ones."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from servecheck.conformance.cases import CannotRun
from servecheck.conformance.dspk.deployment.timed_connection import Line
from servecheck.conformance.dspk.deployment.trials import (
    Place,
    Places,
    Trial,
    are_comparable,
    drafts_from,
    drafts_in,
    require_same_shape,
)
from servecheck.conformance.dspk.session import Draft
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.capture import read_capture
from servecheck.reference.dspk.messages import NEW_GEN, Header, Hello, Step
from servecheck.reference.dspk.profile import Profile
from servecheck.reference.progress import Advance
from servecheck.reference.wire import CodecError
from servecheck.spec.dspk.layouts import FrameStatus, Op

MOST_DRAFTS = 5000


class _Recorded(NamedTuple):
    line: int
    header: Header
    body: memoryview
    reply: memoryview | None
    """None if it was lost."""
    restart: bool
    """The recorder was restarted since the previous request, so the recorded worker's state is unknown."""


class Replay:
    """A refused request has changed nothing, so only the accepted ones are sent, from the first accepted HELLO on."""

    def __init__(self, path: Path, most_drafts: int = MOST_DRAFTS) -> None:
        self.path, self._most_drafts = path, most_drafts
        self.skipped = 0
        self.stopped_at: int | None = None
        """The line after which there were drafts enough."""
        self._drafts: dict[tuple[int, int], tuple[Place, Draft, Draft | None]] = {}
        self._twins: dict[tuple[int, int], Draft | None] = {}
        if not (first := next(self._recorded(), None)):
            raise CannotRun(
                f"{path} has no accepted HELLO, so its model and its windows are unknown; "
                "record from the start of a connection"
            )
        self.hello = codec.decode_hello(first.body)

    def profile(self, tolerances: Profile) -> Profile:
        hello = self.hello
        return replace(
            tolerances,
            hidden=hello.hidden,
            tap_layer_ids=tuple(hello.tap_layer_ids[: hello.n_taps]),
            noise_token_id=hello.noise_token_id,
            vocab_size=hello.vocab_size,
            max_model_len=hello.max_model_len,
        )

    def run(self, worker: Line, advance: Advance) -> None:
        """Plays the capture twice, and advances by its bytes each time."""
        for line, index, place, recorded, draft in self._play(worker, advance, twin=False):
            self._drafts[line, index] = place, recorded, draft
        for line, index, _, _, draft in self._play(worker, advance, twin=True):
            self._twins[line, index] = draft

    def trials(self) -> list[Trial]:
        """If the second play was cut short, the drafts stand in for their twins."""
        trials = []
        for key, (place, recorded, draft) in self._drafts.items():
            twin = self._twins.get(key, draft)
            if draft and twin and are_comparable(recorded, draft, twin):
                trials.append(Trial(place, recorded, draft, twin))
        self.skipped = len(self._drafts) - len(trials)
        return trials

    def _play(
        self, worker: Line, advance: Advance, *, twin: bool
    ) -> Iterator[tuple[int, int, Place, Draft, Draft | None]]:
        places, count, session_id, unsure = Places(), 0, None, set[int]()
        for line, header, body, reply, restart in self._recorded():
            advance(2 * (len(body) + len(reply or b"")))
            step, faults = codec.read_step(body, worker.session.terms.limits) if header.op == Op.STEP else (None, [])
            if reply is None or faults:
                # There is no knowing what the recorded worker made of it.
                unsure.update(entry.slot for entry in (step.entries if step else ()))
                continue
            if header.op == Op.HELLO:
                self._require_fit(worker, hello := codec.decode_hello(body), line)
            if header.session != session_id or restart:
                # Under the recorded id, a worker that uses the keyed draw also draws as the recorded one did.
                worker.restart(session_id := header.session)
            if header.op == Op.HELLO:
                worker.hello(max_model_len=hello.max_model_len)
            elif header.op == Op.RESET:
                worker.request(Op.RESET, body)
            elif step:
                unsure -= {entry.slot for entry in step.entries if entry.req_flags & NEW_GEN}
                placed, drafts = places.of(step, f"line {line}"), drafts_from(worker, step, twin=twin)
                for index, recorded in _recorded_drafts(step, reply).items():
                    count += 1
                    draft = None if recorded.entry.slot in unsure else drafts.get(index)
                    yield line, index, placed[index], recorded, draft
            if count >= self._most_drafts:
                self.stopped_at = line
                return

    def _require_fit(self, worker: Line, hello: Hello, line: int) -> None:
        own, other = worker.session.facts.hello, f"{self.path}, line {line},"
        require_same_shape(own, hello, other)
        for name in ("max_slots", "max_rows_per_step"):
            if getattr(own, name) < getattr(hello, name):
                asked, granted = getattr(hello, name), getattr(own, name)
                raise CannotRun(f"{other} needs a {name} of {asked}, and {worker.name} has {granted}")

    def _recorded(self) -> Iterator[_Recorded]:
        has_begun = restart = False
        with self.path.open("rb") as stream:
            for line, exchange in read_capture(stream, str(self.path)):
                if exchange.restart:
                    has_begun, restart = False, True
                try:
                    header, body = codec.decode_frame(exchange.request or b"")
                    answer, reply = (None, None) if exchange.reply is None else codec.decode_frame(exchange.reply)
                    if header.op == Op.HELLO:
                        codec.decode_hello(body)
                except CodecError:
                    continue
                if answer is None or answer.status == FrameStatus.OK:
                    has_begun |= header.op == Op.HELLO and answer is not None
                    if has_begun and header.op in (Op.HELLO, Op.STEP, Op.RESET):
                        yield _Recorded(line, header, body, reply, restart)
                        restart = False


def _recorded_drafts(step: Step, reply: memoryview) -> dict[int, Draft]:
    with contextlib.suppress(CodecError):
        return drafts_in(step, codec.decode_step_reply(reply))
    return {}
