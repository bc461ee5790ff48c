"""Sending a capture's requests to a worker, in order to compare its drafts with the recorded ones."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from servecheck.conformance.cases import CannotRun
from servecheck.conformance.dspk.deployment.compared_drafts import (
    DraftPool,
    Origin,
    OriginTracker,
    drafts_from,
    drafts_in,
    require_same_shape,
)
from servecheck.conformance.dspk.deployment.timed_connection import TimedConnection
from servecheck.conformance.dspk.session import WorkerDraft
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.capture import read_capture
from servecheck.reference.dspk.messages import NEW_GEN, Header, Hello
from servecheck.reference.dspk.profile import Profile
from servecheck.reference.progress import Advance
from servecheck.reference.wire import CodecError
from servecheck.spec.dspk.layouts import FrameStatus, Op


class CaptureReplay:
    """Starts at the first accepted HELLO. Refused requests are left out, since they changed nothing in the worker."""

    def __init__(self, path: Path, max_drafts: int) -> None:
        self.path, self._max_drafts = path, max_drafts
        self.stopped_at: int | None = None
        """The line at which `max_drafts` was reached, if it was."""
        if not (first := next(self._requests(), None)):
            raise CannotRun(
                f"{path} has no accepted HELLO, so its model and its windows are unknown; "
                "record from the start of a connection"
            )
        self.hello = codec.decode_hello(first[2])

    def profile(self, tolerances: Profile) -> Profile:
        """The given profile, with the model's shape taken from the capture."""
        shape = {
            name: getattr(self.hello, name) for name in ("hidden", "noise_token_id", "vocab_size", "max_model_len")
        }
        return replace(tolerances, tap_layer_ids=tuple(self.hello.tap_layer_ids[: self.hello.n_taps]), **shape)

    def run(self, worker: TimedConnection, pool: DraftPool, advance: Advance) -> None:
        """Send the capture twice, the second time perturbed. Progress is in bytes of the file, so it counts twice."""
        normal: dict[Origin, tuple[WorkerDraft, WorkerDraft | None]] = {}
        perturbed: dict[Origin, WorkerDraft | None] = {}
        try:
            for origin, recorded, draft in self._play(worker, advance, perturbed=False):
                normal[origin] = recorded, draft
            for origin, _, draft in self._play(worker, advance, perturbed=True):
                perturbed[origin] = draft
        finally:  # after an error, a draft without a perturbed one is used in its place, which means no noise
            for origin, (recorded, draft) in normal.items():
                pool.add(origin, recorded, draft, perturbed.get(origin, draft))

    def _play(
        self, worker: TimedConnection, advance: Advance, *, perturbed: bool
    ) -> Iterator[tuple[Origin, WorkerDraft, WorkerDraft | None]]:
        """Yields each recorded draft with the worker's, which is None if the two cannot be compared."""
        tracker, count, session_id, unknown_slots = OriginTracker(), 0, None, set[int]()
        for line, header, body, reply, restart in self._requests():
            advance(2 * (len(body) + len(reply or b"")))
            step, faults = codec.read_step(body, worker.session.terms.limits) if header.op == Op.STEP else (None, [])
            if reply is None or faults:
                # We cannot know whether the recorded worker applied this request, so its slots are not compared.
                unknown_slots.update(entry.slot for entry in (step.entries if step else ()))
                continue
            if header.op == Op.HELLO:
                self._require_fit(worker, hello := codec.decode_hello(body), line)
            if header.session != session_id or restart:
                # The spec's keyed draw depends on the session id, so use the recorded one to get the same samples.
                worker.new_session(session_id := header.session)
            if header.op == Op.HELLO:
                worker.hello(max_model_len=hello.max_model_len)
            elif header.op == Op.RESET:
                worker.request(Op.RESET, body)
            elif step:
                unknown_slots -= {entry.slot for entry in step.entries if entry.req_flags & NEW_GEN}
                origins, drafts = tracker.of(step, f"line {line}"), drafts_from(worker, step, perturbed=perturbed)
                with contextlib.suppress(CodecError):
                    for index, recorded in drafts_in(step, codec.decode_step_reply(reply)).items():
                        count += 1
                        draft = None if recorded.entry.slot in unknown_slots else drafts.get(index)
                        yield origins[index], recorded, draft
            if count >= self._max_drafts:
                self.stopped_at = line
                return

    def _require_fit(self, worker: TimedConnection, hello: Hello, line: int) -> None:
        own, other = worker.session.facts.hello, f"{self.path}, line {line},"
        require_same_shape(own, hello, other)
        for name in ("max_slots", "max_rows_per_step"):
            if (granted := getattr(own, name)) < (asked := getattr(hello, name)):
                raise CannotRun(f"{other} needs a {name} of {asked}, and {worker.name} has {granted}")

    def _requests(self) -> Iterator[tuple[int, Header, memoryview, memoryview | None, bool]]:
        """Yields the requests to send: line number, header, body, the reply's body or None, and a restart flag.

        The flag is set on the first HELLO after a restart of the recorder, when the recorded worker's state is unknown.
        """
        has_hello = restart = False
        with self.path.open("rb") as stream:
            for line, exchange in read_capture(stream, str(self.path)):
                if exchange.restart:
                    has_hello, restart = False, True
                try:
                    header, body = codec.decode_frame(exchange.request or b"")
                    answer, reply = (None, None) if exchange.reply is None else codec.decode_frame(exchange.reply)
                    if header.op == Op.HELLO:
                        codec.decode_hello(body)
                except CodecError:
                    continue
                if answer is None or answer.status == FrameStatus.OK:
                    has_hello |= header.op == Op.HELLO and answer is not None
                    if has_hello and header.op in (Op.HELLO, Op.STEP, Op.RESET):
                        yield line, header, body, reply, restart
                        restart = False
