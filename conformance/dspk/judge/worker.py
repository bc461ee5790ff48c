"""Judges a worker's replies. The suite, the tap and the audit all use this one model of what the rules permit."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from servecheck.conformance.dspk.judge.draws import DrawJudge
from servecheck.conformance.dspk.judge.reply import (
    WITH_HELLO_BODY,
    has_reserved_bits,
    hello_body_findings,
    read_reply,
    simple_body_findings,
    step_body_findings,
)
from servecheck.conformance.dspk.judge.session import PermittedErrors, SeqModel, SessionModel, WorkerModel
from servecheck.conformance.dspk.judge.slot import SlotModel
from servecheck.reference.dspk import codec
from servecheck.reference.dspk.messages import APPLIED, Header, Hello, HelloReply, Step, StepReply, Terms
from servecheck.reference.dspk.validation import header_faults
from servecheck.reference.findings import Finding
from servecheck.reference.wire import Buffer, CodecError
from servecheck.spec.dspk.layouts import MAGIC, WIRE_VERSION, EntryStatus, FrameStatus, Op
from servecheck.spec.rules import rules_of

OK = FrameStatus.OK
_OPS, _LAST_STATUS = frozenset(Op), max(EntryStatus)
_ACCEPT_RULES: dict[int, str] = {
    Op.HELLO: "dspk.hello.accept",
    Op.STEP: "dspk.step.accept",
    Op.RESET: "dspk.reset.masked-slots",
    Op.STATS: "dspk.stats.json",
    Op.PING: "dspk.ping.ok",
}
"""For each op, the rule that is broken if a valid request is refused."""
_UNCHANGED_BY: dict[int, str] = {
    FrameStatus.NO_SESSION: "dspk.session.required",
    FrameStatus.STALE_SEQ: "dspk.session.stale-seq",
    FrameStatus.UNSUPPORTED_OP: "dspk.frame.unknown-op",
}
"""For each error, the rule which says that a request refused with it changes nothing."""
_FRAME_RULES = [f"dspk.frame.{name}" for name in ("one-reply", "header", "echo", "reserved-zero", "internal")]
_REPLY_RULES = [rule.id for rule in rules_of("dspk").values() if rule.section == "dspk.reply"]
_TRAILER_RULES = [rule.id for rule in rules_of("pp3q").values() if rule.section in ("pp3q.trailer", "pp3q.q")]


class WorkerJudge:
    """Follows a worker's traffic from any point on, and takes the configuration from the HELLOs in it."""

    def __init__(self) -> None:
        self.exercised: set[str] = set()
        """The rules that the traffic so far has put to the test."""
        self.draws = DrawJudge()
        self._worker = WorkerModel()
        self._session: SessionModel | None = None
        self._connection: int | None = None

    @property
    def terms(self) -> Terms | None:
        return self._session.terms if self._session else None

    @property
    def session(self) -> SessionModel | None:
        return self._session

    def observe(self, connection: int, request: Buffer, reply: Buffer | None) -> list[Finding]:
        """Judge one exchange. `reply` is None if none came, which leaves open whether the request was applied."""
        form, state = self.examine(connection, request, reply)
        return form + state

    def examine(self, connection: int, request: Buffer, reply: Buffer | None) -> tuple[list[Finding], list[Finding]]:
        """Like `observe`, but returns two lists: the findings on a malformed reply, and those on wrong statuses.

        The first kind names the broken rule for certain. The second names only the likeliest cause.
        """
        if connection != self._connection and self._session:
            self._session.reconnected = True
            self._session.note_event("dspk.session.outlives-connection")
        self._connection = connection
        form: list[Finding] = []
        try:
            header, body = codec.decode_frame(request)
        except CodecError:
            return self._unreadable(request, reply), []
        try:
            if reply is not None:
                answer, answer_body = read_reply(reply)
                for fault in header_faults(header, answer):
                    raise fault
                form += simple_body_findings(answer, answer_body)
                self.exercised.update(_FRAME_RULES)
                state = list(self._answered(header, body, FrameStatus(answer.status), answer_body, form))
                return _located(form, header, body), _located(state, header, body)
        except CodecError as error:
            form.append(error.finding())
        self._lost(header, body)
        return _located(form, header, body), []

    def _unreadable(self, request: Buffer, reply: Buffer | None) -> list[Finding]:
        """Judge the answer to a request that is not a valid frame. The worker must not apply it."""
        sent = codec.HEADER.unpack(bytes(request[: codec.HEADER.size]).ljust(codec.HEADER.size, b"\0"))
        if self._session:
            self._session.note_event("dspk.frame.unreadable")
            if sent.session == self._session.id:
                self._session.seq.may_be_used(sent.seq)
        if reply is None:
            return []
        self.exercised.update(("dspk.frame.unreadable", "dspk.frame.unreadable-answer"))
        try:
            answer, _ = read_reply(reply)
        except CodecError as error:
            return [error.finding()]
        faults = header_faults(sent, answer)  # here the worker may send 0 in place of a field that it should echo
        findings = [fault.finding() for fault in faults if fault.field == "status" or getattr(answer, fault.field)]
        wrong_version = sent.magic == MAGIC and sent.version != WIRE_VERSION
        if answer.status != FrameStatus.MALFORMED and not (wrong_version and answer.status == FrameStatus.BAD_VERSION):
            rule = "dspk.frame.unreadable" if answer.status == OK else "dspk.frame.unreadable-answer"
            actual = FrameStatus(answer.status).name if answer.status in set(FrameStatus) else str(answer.status)
            findings.append(Finding(rule, "MALFORMED", actual, field="status"))
            if answer.status == OK and self._session:
                self._session.forget_slots()
        return [replace(finding, where="an unreadable frame") for finding in findings]

    def _lost(self, header: Header, body: memoryview) -> None:
        """A request got no usable reply, so from now on allow both that it was applied and that it was not."""
        if (session := self._session) is None or header.op == Op.PING:
            return
        if header.op == Op.HELLO and header.session != session.id:
            session.certain = False
        if header.session != session.id:
            return
        session.seq.may_be_used(header.seq)
        if header.op == Op.RESET:
            session.forget_slots()
        elif header.op == Op.STEP:
            with contextlib.suppress(CodecError):
                for entry in codec.decode_step(body, session.terms.limits).entries:
                    session.slot(entry.slot).maybe_apply(entry, session.terms)

    def _answered(
        self, header: Header, body: memoryview, status: FrameStatus, reply: memoryview, form: list[Finding]
    ) -> Iterator[Finding]:
        """Yield the findings on the reply's statuses, add those on its format to `form`, and update the model."""
        errors = PermittedErrors(_ACCEPT_RULES.get(header.op, ""))
        message = self._read_request(header, body, status, reply, errors)
        if has_reserved := has_reserved_bits(header, message):
            errors.should_accept = "dspk.frame.reserved-ignored"
        self.exercised.update(errors.rules or [errors.should_accept or errors.accept_rule])
        if finding := errors.judge(status):
            yield self._by_cause(finding, errors, status)
        if isinstance(message, Hello) and not (status == OK and errors.due.keys() & WITH_HELLO_BODY and finding):
            form += hello_body_findings(message, status, reply, self._worker.about)
        if status != OK:
            self._refused(header, status)
        elif isinstance(message, Hello):
            self._opened(header, message, reply)
        elif self._session and header.op in (Op.STEP, Op.RESET, Op.STATS):
            self._accepted(self._session, header, body, trusted=not errors.due.get(FrameStatus.NO_SESSION))
            if finding and finding.rule.startswith(("dspk.step.", "dspk.session.", "pp3q.mode.")):
                # The rules do not say what a request that should have been refused does, or what its reply holds.
                self._session.forget_slots()
            elif message and header.session == self._session.id:
                # Only a SHOULD says how to treat reserved bits or too large an n_out, so only that can be broken.
                only_a_should = has_reserved or errors.should_accept == "dspk.entry.large-n-out"
                for finding in self._step(self._session, message, codec.decode_step_reply(reply), form):
                    yield replace(finding, rule=errors.should_accept) if only_a_should else finding

    def _read_request(
        self, header: Header, body: memoryview, status: FrameStatus, reply: memoryview, errors: PermittedErrors
    ) -> Hello | Step | None:
        """Decode a request, and collect the errors that apply to it."""
        session, message, faults = self._session, None, list[CodecError]()
        if header.op not in _OPS:
            errors.due[FrameStatus.UNSUPPORTED_OP].append("dspk.frame.unknown-op")
            if not session or header.session != session.id or header.seq <= session.seq.highest:
                errors.tolerated[FrameStatus.NO_SESSION] = errors.tolerated[FrameStatus.STALE_SEQ] = ""
        elif header.op == Op.HELLO:
            return self._read_hello(header, body, _hello_reply(status, reply), errors)
        elif header.op != Op.PING and session:
            session.add_errors(errors, header)
        elif header.op != Op.PING:
            errors.tolerated[FrameStatus.NO_SESSION] = errors.tolerated[FrameStatus.STALE_SEQ] = ""
            if header.op == Op.STEP:  # we have not seen the session's HELLO, so its limits are unknown too
                errors.tolerated[FrameStatus.MALFORMED] = errors.tolerated[FrameStatus.CAPACITY] = ""
        if header.op == Op.STEP:
            message, faults = codec.read_step(body, session.terms.limits if session else None)
            if session and message:
                session.add_step_errors(errors, message)
        elif header.op == Op.RESET and len(body) != codec.RESET.size:
            errors.due[FrameStatus.MALFORMED].append("dspk.reset.length")
        elif header.op in (Op.PING, Op.STATS) and body:  # the rules do not say what such a body means
            errors.tolerated[FrameStatus.MALFORMED] = ""
        for fault in faults:
            errors.due[fault.status].append(fault.rule)
        return None if faults else message

    def _read_hello(
        self, header: Header, body: memoryview, stated: HelloReply | None, errors: PermittedErrors
    ) -> Hello | None:
        if header.session == 0:
            errors.due[FrameStatus.MALFORMED].append("dspk.hello.zero-session")
        if self._session is None or not self._session.certain:
            errors.tolerated[FrameStatus.STALE_SEQ] = ""
        elif header.session == self._session.id:
            self._session.seq.add_errors(errors, header.seq, "dspk.hello.seq")
        if len(body) != codec.HELLO.size:
            errors.due[FrameStatus.MALFORMED].append("dspk.hello.length")
            return None
        hello = codec.decode_hello(body)
        self._worker.add_errors(errors, hello, stated)
        return hello

    def _by_cause(self, finding: Finding, errors: PermittedErrors, status: FrameStatus) -> Finding:
        """If a valid request got STALE_SEQ or NO_SESSION, blame the rule on seqs or sessions rather than its op's."""
        causes = {FrameStatus.STALE_SEQ: "dspk.session.any-higher-seq", FrameStatus.NO_SESSION: "dspk.session.required"}
        if finding.rule == errors.accept_rule != "dspk.ping.ok" and status in causes:
            return replace(finding, rule=causes[status])
        return finding

    def _refused(self, header: Header, status: FrameStatus) -> None:
        if (session := self._session) is None:
            return
        if header.op == Op.HELLO:
            session.note_event("dspk.hello.refusal-changes-nothing")
        else:
            malformed = "dspk.reset.length" if header.op == Op.RESET else "dspk.step.refusal-applies-nothing"
            session.note_event(_UNCHANGED_BY.get(status, malformed))
        if status == FrameStatus.INTERNAL:
            session.forget_slots()
        unchanged = FrameStatus.NO_SESSION, FrameStatus.STALE_SEQ, *WITH_HELLO_BODY
        if header.session == session.id and status not in unchanged:
            session.seq.may_be_used(header.seq)

    def _opened(self, header: Header, hello: Hello, reply: memoryview) -> None:
        """A HELLO was accepted: continue the current session if the id is the same, and otherwise start a new one."""
        about, before = _hello_reply(OK, reply), self._session
        if about is None:
            self._session = None
            return
        self._worker.learn(hello, about)
        self.exercised.update(("dspk.hello.reply", "dspk.hello.name", "dspk.hello.capabilities"))
        if before and before.certain and before.id == header.session:
            session = self._session = replace(before, hello=hello, about=about, reconnected=False)
            session.note_event("dspk.session.same-id")
        else:
            session = self._session = SessionModel(header.session, hello, about, SeqModel(highest=-1))
            # The session may have been open before we began to watch, unless this is its first seq.
            if not (before.certain if before else header.seq <= 1):
                session.forget_slots()
            elif before:
                session.slots = {index: SlotModel(suspect="dspk.session.new-id") for index in before.slots}
        session.seq.should_be_used(header.seq, "dspk.hello.seq")

    def _accepted(self, session: SessionModel, header: Header, body: memoryview, *, trusted: bool) -> None:
        """A STEP, RESET or STATS was accepted. `trusted` is False if it should have got NO_SESSION."""
        if header.session != session.id:
            session.seq.may_be_used(header.seq)
            if trusted:  # so the earlier HELLO whose reply was lost did take effect
                self._session = replace(session, id=header.session, seq=SeqModel(), certain=True)
                self._session.forget_slots()
        elif header.op == Op.STATS:
            session.seq.should_be_used(header.seq, "dspk.stats.session")
        else:
            session.seq.used(header.seq)
            session.certain, session.reconnected = True, False
            if header.op == Op.RESET and len(body) == codec.RESET.size:
                for index, slot in session.slots.items():
                    slot.suspect = "dspk.reset.masked-slots"
                    if codec.decode_reset(body) >> index & 1:
                        slot.reset()

    def _step(self, session: SessionModel, step: Step, reply: StepReply, form: list[Finding]) -> Iterator[Finding]:
        terms = session.terms
        faults = list(step_body_findings(step, reply, terms))
        form += faults
        self.exercised.update(_REPLY_RULES, _TRAILER_RULES if terms.sampled else ())
        if len(reply.entries) != len(step.entries) or any(r.status > _LAST_STATUS for r in reply.entries):
            session.forget_slots()
            return
        for index, (entry, result) in enumerate(zip(step.entries, reply.entries, strict=True)):
            if finding := session.slot(entry.slot).judge(entry, result, terms, self.exercised):
                yield replace(finding, field=f"entries[{index}].{finding.field}")
            if result.status == EntryStatus.STALE_GENERATION:
                session.events.add("dspk.generation.stale")
            if result.status not in APPLIED:
                self.exercised.add("dspk.entry.error-rows-zero")
        if reply.trailer and step.metas and all(fault.rule.endswith(("-zero", "undrafted-mask")) for fault in faults):
            form += self.draws.observe(session.id, step, reply, self.exercised)


def _hello_reply(status: FrameStatus, reply: memoryview) -> HelloReply | None:
    has_body = (status == OK or status in WITH_HELLO_BODY) and len(reply) == codec.HELLO_REPLY.size
    return codec.decode_hello_reply(reply) if has_body else None


def _located(findings: list[Finding], header: Header, body: memoryview) -> list[Finding]:
    return [replace(each, where=each.where or place(header, body, each.field)) for each in findings]


def place(header: Header, body: Buffer, field: str) -> str:
    """Name the request, and the slot if `field` belongs to an entry, as in "STEP seq 3, slot 0"."""
    where = f"{Op(header.op).name if header.op in _OPS else f'op {header.op}'} seq {header.seq}"
    if header.op == Op.STEP and field.startswith("entries["):
        step, _ = codec.read_step(body)
        index = int(field.removeprefix("entries[").partition("]")[0])
        if step and index < len(step.entries):
            where += f", slot {step.entries[index].slot}"
    return where
