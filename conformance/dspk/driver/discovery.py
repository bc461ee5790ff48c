"""Finds a HELLO that the worker accepts, and so learns its identities, N, W, limits, capabilities and mode.

A worker describes itself in the reply to a HELLO that it refuses. So we send a wrong HELLO and copy from the reply.
"""

import bisect
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

from servecheck.conformance.cases import CannotRun, Violation, fail
from servecheck.conformance.dspk.driver.link import Link
from servecheck.conformance.dspk.judge.reply import read_reply
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.messages import Hello, HelloReply, Terms
from servecheck.reference.dspk.profile import Profile
from servecheck.reference.wire import CodecError
from servecheck.spec.dspk.layouts import Capability, FrameStatus, Op, SampleMode


@dataclass(frozen=True)
class WorkerFacts:
    profile: Profile
    hello: Hello
    """A HELLO that the worker accepts."""
    about: HelloReply
    before_hello: tuple[tuple[bytes, bytes], ...]
    """RESETs that were sent before our first HELLO was accepted, with their replies."""

    @property
    def terms(self) -> Terms:
        return Terms.agreed(self.hello, self.about)


class ProfileMismatchError(CannotRun):
    """The worker refuses the model shape in the profile. `reason` says which values it refuses."""

    def __init__(self, profile: Profile, reason: str) -> None:
        advice = "Give --profile a JSON file with your model's values; docs/worker.md has an example"
        super().__init__(f"profile {profile.name} does not fit: {reason}. {advice}")
        self.reason = reason


def refused_hello(profile: Profile) -> Hello:
    """A well-formed HELLO that every worker refuses, since its identities are made up."""
    return profile.hello()._replace(drafter_identity=b"?", markov_identity=b"?")


class Discovery:
    """Raises Violation only if no session can be opened. Any other fault is left for the test cases to find."""

    def __init__(self, link: Link, profile: Profile) -> None:
        self._link, self._profile = link, profile
        self._send = link.round_trip
        self._session = link.case.random().randrange(1, 1 << 15)

    def facts(self) -> WorkerFacts:
        first = self._first_contact()
        body = codec.encode_reset(0)
        resets = codec.encode_frame(Op.RESET, 8, 0, body), codec.encode_frame(Op.RESET, 9, self._session, body)
        before_hello = tuple((frame, self._send(frame)) for frame in resets)
        refused: tuple[Hello, FrameStatus] | None = None
        for stated in self._statements(first):
            copied = {name: getattr(stated, name) for name in HelloReply._fields if name in Hello._fields}
            for mode in sorted(SampleMode, reverse=bool(stated.capabilities & Capability.TOP32)):
                attempt = self._profile.hello()._replace(sample_mode=mode, **copied)
                status, about = self._hello(attempt)
                if status == FrameStatus.OK:
                    if about is None or not (about.max_slots and about.max_rows_per_step):
                        fail("a complete body with limits above 0", about or "another length", rule="dspk.hello.reply")
                    self._link.target.accepted_hello = attempt
                    return WorkerFacts(self._profile, attempt, about, before_hello)
                refused = refused if refused and status != FrameStatus.CONFIG_MISMATCH else (attempt, status)
        if refused is None:
            fail("a refusal with a complete HELLO reply body", "none", rule="dspk.hello.refusal-body", field="body_len")
        return self._explain(*refused)

    def _first_contact(self) -> HelloReply | None:
        target = self._link.target
        try:
            return self._hello(refused_hello(self._profile))[1]
        except Violation as violation:
            if not target.has_answered:
                with contextlib.suppress(Violation):
                    self._send(self._link.ping_frame())
            if target.has_answered:
                raise
            got, other = violation.finding.actual, "ofl" if target.address.scheme == "tcp" else "tcp"
            if violation.finding.expected == "a connection" and not got.startswith(("nothing", "a closed")):
                raise target.cannot_run(f"cannot connect to {target.address}: {got}{target.ending()}") from None
            raise target.cannot_run(
                f"no answer from {target.address}: got {got}{target.ending()}; is it a DSPK worker, or on {other}://? "
                "If it is still starting, give --startup-timeout"
            ) from None

    def _statements(self, first: HelloReply | None) -> Iterator[HelloReply]:
        """The worker's descriptions of itself, from refusals for a wrong identity, version and model shape."""
        if first:
            yield first
        known = unknown = refused_hello(self._profile)
        if first:
            known = known._replace(drafter_identity=first.drafter_identity, markov_identity=first.markov_identity)
        for probe in (unknown._replace(proto_min=2, proto_max=2), known._replace(vocab_size=1)):
            if (stated := self._hello(probe)[1]) and stated != first:
                yield stated

    def _explain(self, hello: Hello, status: FrameStatus) -> NoReturn:
        """No HELLO was accepted. Raise Violation if the worker misdescribed itself, and otherwise blame the profile."""
        profile = self._profile
        if status == FrameStatus.IDENTITY_MISMATCH:
            fail("OK for the identities that it stated", status.name, rule="dspk.hello.refusal-body", field="status")
        if status != FrameStatus.CONFIG_MISMATCH:
            fail("OK", status.name, rule="dspk.hello.accept", field="status")
        modest = hello._replace(max_slots=1, max_rows_per_step=1)
        if self._accepted(modest):
            fail("OK for the limits that it stated", "OK only for lower ones", rule="dspk.hello.accept")
        n, w = hello.num_spec, hello.window
        likely_mistakes = [(w, n), (n + 1, w), (abs(n - 1), w), (n, w + 1), (n, abs(w - 1)), (n, w // 2), (n, w * 2)]
        encodable = [pair for pair in likely_mistakes if max(pair) < 1 << 16]
        for num_spec, window in [(profile.num_spec, profile.window), *encodable]:
            if self._accepted(modest._replace(num_spec=num_spec, window=window)):
                stated = f"num_spec {hello.num_spec} and window {hello.window}"
                fail(f"num_spec {num_spec} and window {window}", stated, rule="dspk.hello.refusal-body")
        if self._accepted(hello._replace(max_model_len=1)):
            lengths = range(1, hello.max_model_len)
            longest = bisect.bisect(lengths, False, key=lambda n: not self._accepted(hello._replace(max_model_len=n)))
            raise ProfileMismatchError(profile, f"the worker's max_model_len is {longest}")
        raise ProfileMismatchError(
            profile,
            f"the worker answers CONFIG_MISMATCH to hidden {profile.hidden}, "
            f"tap_layer_ids {list(profile.tap_layer_ids)}, noise_token_id {profile.noise_token_id} "
            f"and vocab_size {profile.vocab_size}",
        )

    def _accepted(self, hello: Hello) -> bool:
        return any(self._hello(hello._replace(sample_mode=mode))[0] == FrameStatus.OK for mode in SampleMode)

    def _hello(self, hello: Hello) -> tuple[FrameStatus, HelloReply | None]:
        for _ in range(2):  # retry once: by chance the first id may be that of the worker's current session
            self._session += 1
            frame = codec.encode_frame(Op.HELLO, 1, self._session, codec.encode_hello(hello))
            try:
                header, body = read_reply(self._send(frame))
                status = FrameStatus(header.status)
            except CodecError as error:
                raise Violation(error.finding()) from None
            except ValueError:
                fail("a defined status", header.status, rule="dspk.frame.header", field="status")
            if (header.op, header.session) != (Op.HELLO, self._session):
                actual = f"op {header.op} and session {header.session}"
                fail(f"op 1 and session {self._session}", actual, rule="dspk.frame.echo")
            if status != FrameStatus.STALE_SEQ:
                break
        else:
            fail("a new session to start with any seq", status.name, rule="dspk.session.new-id", field="status")
        return status, codec.decode_hello_reply(body) if len(body) == codec.HELLO_REPLY.size else None
