"""The judge's model of a worker and its session: which errors a request may get, and which seqs are used up."""

from collections import defaultdict
from dataclasses import dataclass, field

from servecheck.conformance.dspk.judge.slot import SlotModel
from servecheck.reference.dspk.messages import Header, Hello, HelloReply, Step, Terms
from servecheck.reference.dspk.validation import payload_capability
from servecheck.reference.findings import Finding
from servecheck.spec.dspk.layouts import ROWS_ALIGNMENT, WIRE_VERSION, FrameStatus, Op, StepFlag
from servecheck.spec.rules import Level, find_rule

U32_MAX, U64_MAX = (1 << 32) - 1, (1 << 64) - 1


@dataclass
class PermittedErrors:
    """The errors that apply to one request. When several do, the worker may give any."""

    accept_rule: str
    """The rule that is broken if the request is refused without a reason."""
    due: dict[FrameStatus, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The rules, MUST or SHOULD, that ask for each error."""
    tolerated: dict[FrameStatus, str] = field(default_factory=dict)
    """Errors that no rule asks for and no MUST forbids. The value is the SHOULD that forbids it, or empty."""
    should_accept: str = ""
    """Set if only a SHOULD asks the worker to accept the request. A refusal then breaks that rule and no MUST."""

    @property
    def rules(self) -> list[str]:
        return [rule for rules in self.due.values() for rule in rules]

    def judge(self, status: FrameStatus) -> Finding | None:
        if self.due.get(status) or self.tolerated.get(status) == "" or (status == FrameStatus.OK and not self.rules):
            return None
        musts = [rule for rule in self.rules if find_rule(rule).level is Level.MUST]
        if status == FrameStatus.INTERNAL:
            rule = "dspk.frame.internal"
        elif status in self.tolerated:
            rule = self.tolerated[status]
        elif self.should_accept and status != FrameStatus.OK and not musts:
            rule = self.should_accept
        else:
            rule = (musts or self.rules or [self.accept_rule])[0]
        expected = " or ".join(error.name for error, rules in self.due.items() if rules) or "OK"
        return Finding(rule, expected, status.name, field="status")


@dataclass
class SeqModel:
    """What the worker's last seq may be: anything from `lowest` to `highest`.

    The SHOULD rule `recommended_by` asks for it to be at least `recommended`.
    """

    lowest: int = -1
    highest: int = U64_MAX
    recommended: int = -1
    recommended_by: str = ""

    def add_errors(self, errors: PermittedErrors, seq: int, rule: str) -> None:
        if seq <= self.lowest:
            errors.due[FrameStatus.STALE_SEQ].append(rule)
        elif seq <= self.recommended:
            errors.due[FrameStatus.STALE_SEQ].append(self.recommended_by)
        elif seq <= self.highest:
            errors.tolerated[FrameStatus.STALE_SEQ] = ""

    def used(self, seq: int) -> None:
        self.lowest = self.highest = self.recommended = seq

    def should_be_used(self, seq: int, rule: str) -> None:
        if seq <= self.highest:  # accepted although possibly stale, so the worker's last seq may have gone down
            self.lowest = min(self.lowest, seq) if rule == "dspk.hello.seq" else self.lowest
        self.highest, self.recommended, self.recommended_by = max(self.highest, seq), seq, rule

    def may_be_used(self, seq: int) -> None:
        self.highest = max(self.highest, seq)


@dataclass
class SessionModel:
    """A session that an accepted HELLO has opened."""

    id: int
    hello: Hello
    about: HelloReply
    seq: SeqModel = field(default_factory=SeqModel)
    slots: dict[int, SlotModel] = field(default_factory=dict)
    certain: bool = True
    """False after the reply to a HELLO with another id was lost, since that HELLO may have ended this session."""
    reconnected: bool = False
    events: set[str] = field(default_factory=set)
    """The rules under which requests in this session had to leave the slots unchanged."""

    @property
    def terms(self) -> Terms:
        return Terms.agreed(self.hello, self.about)

    def forget_slots(self) -> None:
        self.slots = {index: SlotModel(None) for index in range(min(self.about.max_slots, 256))}

    def slot(self, index: int) -> SlotModel:
        return self.slots.setdefault(index, SlotModel())

    def note_event(self, rule: str) -> None:
        """Record a request that `rule` forbids to change the slots. If a slot then turns out wrong, blame that rule."""
        self.events.add(rule)
        for slot in self.slots.values():
            slot.suspect = rule

    def add_errors(self, errors: PermittedErrors, header: Header) -> None:
        """Add the errors that a STEP, RESET or STATS may get for its session id and seq."""
        stats = "dspk.stats.session" if header.op == Op.STATS else ""
        if header.session != self.id:
            if self.certain:
                errors.due[FrameStatus.NO_SESSION].append(stats or "dspk.session.required")
            else:
                errors.tolerated[FrameStatus.NO_SESSION] = ""
            if header.seq <= self.seq.highest or not self.certain:
                errors.tolerated[FrameStatus.STALE_SEQ] = ""
            return
        self.seq.add_errors(errors, header.seq, stats or "dspk.session.stale-seq")
        if not self.certain or self.reconnected:
            errors.tolerated[FrameStatus.NO_SESSION] = "dspk.session.no-second-hello" if self.certain else ""

    def add_step_errors(self, errors: PermittedErrors, step: Step) -> None:
        """Add what depends on the mode and limits of the session, for a STEP that is well-formed."""
        terms, flags = self.terms, step.header.step_flags
        if terms.sampled:
            short = any(entry.n_out not in (0, terms.num_spec) for entry in step.entries)
            if short or flags & StepFlag.WANT_MARGIN or not flags & StepFlag.SAMPLED:
                errors.due[FrameStatus.MALFORMED].append("pp3q.mode.sampled-only")
        elif flags & StepFlag.SAMPLED:
            errors.due[FrameStatus.MALFORMED].append("dspk.step.sampled-in-greedy")
        elif any(entry.n_out > terms.num_spec for entry in step.entries):
            errors.should_accept = "dspk.entry.large-n-out"
        if len(step.padding) >= ROWS_ALIGNMENT:
            errors.accept_rule = "dspk.step.larger-offset"
        slots_needed = max((entry.slot + 1 for entry in step.entries), default=0)
        if slots_needed > self.hello.max_slots or step.header.n_rows > self.hello.max_rows_per_step:
            errors.should_accept = "dspk.hello.reply-limits-apply"


@dataclass
class WorkerModel:
    """What accepted HELLOs have shown of the worker itself."""

    hello: Hello | None = None
    about: HelloReply | None = None
    longest: int = 0
    """The highest max_model_len that it has accepted."""
    most_slots: int = 0
    most_rows: int = 0

    def learn(self, hello: Hello, about: HelloReply) -> None:
        self.hello, self.about = self.hello or hello, self.about or about
        self.most_slots = max(self.most_slots, about.max_slots)
        self.most_rows = max(self.most_rows, about.max_rows_per_step)
        if hello.max_model_len < U32_MAX:
            self.longest = max(self.longest, hello.max_model_len)

    def add_errors(self, errors: PermittedErrors, hello: Hello, stated: HelloReply | None) -> None:
        """Add the errors that a HELLO may get for its contents. `stated` is the reply's body, if it has one."""
        if not hello.proto_min <= WIRE_VERSION <= hello.proto_max:
            errors.due[FrameStatus.BAD_VERSION].append("dspk.hello.version")
        about = self.about or stated
        if about is None:
            errors.tolerated[FrameStatus.IDENTITY_MISMATCH] = errors.tolerated[FrameStatus.CONFIG_MISMATCH] = ""
            return
        if (hello.drafter_identity, hello.markov_identity) != (about.drafter_identity, about.markov_identity):
            errors.due[FrameStatus.IDENTITY_MISMATCH].append("dspk.hello.identity")
        config = errors.due[FrameStatus.CONFIG_MISMATCH]
        supports_payload = about.capabilities & payload_capability(hello.payload_kind)
        if self.hello is None:
            errors.tolerated[FrameStatus.CONFIG_MISMATCH] = ""
        elif hello.payload_kind != self.hello.payload_kind and supports_payload:
            errors.tolerated[FrameStatus.CONFIG_MISMATCH] = ""  # the spec does not say what else that kind needs
        elif hello.shape != self.hello.shape or hello.payload_kind != self.hello.payload_kind:
            config.append("dspk.hello.config")
        if hello.max_model_len > self.longest:
            errors.tolerated[FrameStatus.CONFIG_MISMATCH] = ""
        about = stated or about
        if not (
            1 <= hello.max_slots <= max(self.most_slots, about.max_slots)
            and 1 <= hello.max_rows_per_step <= max(self.most_rows, about.max_rows_per_step)
            and 1 <= hello.max_model_len < U32_MAX
        ):
            config.append("dspk.hello.limits")
