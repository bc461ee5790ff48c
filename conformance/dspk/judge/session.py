"""What the rules permit of a worker's session: which errors a request may get, and what it changes."""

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
class Grounds:
    """The errors that apply to one request. When several do, the worker may give any."""

    accept_rule: str
    due: dict[FrameStatus, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The rules, MUST or SHOULD, that ask for each error."""
    tolerated: dict[FrameStatus, str] = field(default_factory=dict)
    """Errors that nothing asks for but that no MUST forbids, with the SHOULD that does, if any."""
    excuse: str = ""
    """A SHOULD that asks for acceptance, so that any error breaks only that."""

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
        elif self.excuse and status != FrameStatus.OK and not musts:
            rule = self.excuse
        else:
            rule = (musts or self.rules or [self.accept_rule])[0]
        expected = " or ".join(error.name for error, rules in self.due.items() if rules) or "OK"
        return Finding(rule, expected, status.name, field="status")


@dataclass
class SeqModel:
    """The session's last seq lies between `lowest` and `highest`, and should be at least `proper`."""

    lowest: int = -1
    highest: int = U64_MAX
    proper: int = -1
    proper_by: str = ""

    def add_grounds(self, grounds: Grounds, seq: int, rule: str) -> None:
        if seq <= self.lowest:
            grounds.due[FrameStatus.STALE_SEQ].append(rule)
        elif seq <= self.proper:
            grounds.due[FrameStatus.STALE_SEQ].append(self.proper_by)
        elif seq <= self.highest:
            grounds.tolerated[FrameStatus.STALE_SEQ] = ""

    def used(self, seq: int) -> None:
        self.lowest = self.highest = self.proper = seq

    def should_be_used(self, seq: int, rule: str) -> None:
        if seq <= self.highest:  # taken although it may have been stale, so the worker may have gone back to it
            self.lowest = min(self.lowest, seq) if rule == "dspk.hello.seq" else self.lowest
        self.highest, self.proper, self.proper_by = max(self.highest, seq), seq, rule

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
    """False after a HELLO for another session was lost: this one may be over."""
    reconnected: bool = False
    events: set[str] = field(default_factory=set)
    """The rules by which something in this session had to leave the slots alone."""

    @property
    def terms(self) -> Terms:
        return Terms.agreed(self.hello, self.about)

    def forget_slots(self) -> None:
        self.slots = {index: SlotModel(None) for index in range(min(self.about.max_slots, 256))}

    def slot(self, index: int) -> SlotModel:
        return self.slots.setdefault(index, SlotModel())

    def cast_suspicion(self, rule: str) -> None:
        self.events.add(rule)
        for slot in self.slots.values():
            slot.suspect = rule

    def add_grounds(self, grounds: Grounds, header: Header) -> None:
        """The session and seq checks of a STEP, RESET or STATS."""
        stats = "dspk.stats.session" * (header.op == Op.STATS)
        if header.session != self.id:
            if self.certain:
                grounds.due[FrameStatus.NO_SESSION].append(stats or "dspk.session.required")
            else:
                grounds.tolerated[FrameStatus.NO_SESSION] = ""
            if header.seq <= self.seq.highest or not self.certain:
                grounds.tolerated[FrameStatus.STALE_SEQ] = ""
            return
        self.seq.add_grounds(grounds, header.seq, stats or "dspk.session.stale-seq")
        if not self.certain or self.reconnected:
            grounds.tolerated[FrameStatus.NO_SESSION] = "dspk.session.no-second-hello" * self.certain

    def add_step_grounds(self, grounds: Grounds, step: Step) -> None:
        """What only a SHOULD says about a STEP that can be read."""
        terms, flags = self.terms, step.header.step_flags
        if terms.sampled:
            short = any(entry.n_out not in (0, terms.num_spec) for entry in step.entries)
            if short or flags & StepFlag.WANT_MARGIN or not flags & StepFlag.SAMPLED:
                grounds.due[FrameStatus.MALFORMED].append("pp3q.mode.sampled-only")
        elif flags & StepFlag.SAMPLED:
            grounds.due[FrameStatus.MALFORMED].append("dspk.step.sampled-in-greedy")
        elif any(entry.n_out > terms.num_spec for entry in step.entries):
            grounds.excuse = "dspk.entry.large-n-out"
        if len(step.padding) >= ROWS_ALIGNMENT:
            grounds.accept_rule = "dspk.step.larger-offset"
        slots_needed = max((entry.slot + 1 for entry in step.entries), default=0)
        if slots_needed > self.hello.max_slots or step.header.n_rows > self.hello.max_rows_per_step:
            grounds.excuse = "dspk.hello.reply-limits-apply"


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

    def add_grounds(self, grounds: Grounds, hello: Hello, stated: HelloReply | None) -> None:
        """`stated` is the reply's body, if it has one."""
        if not hello.proto_min <= WIRE_VERSION <= hello.proto_max:
            grounds.due[FrameStatus.BAD_VERSION].append("dspk.hello.version")
        about = self.about or stated
        if about is None:
            grounds.tolerated[FrameStatus.IDENTITY_MISMATCH] = grounds.tolerated[FrameStatus.CONFIG_MISMATCH] = ""
            return
        if (hello.drafter_identity, hello.markov_identity) != (about.drafter_identity, about.markov_identity):
            grounds.due[FrameStatus.IDENTITY_MISMATCH].append("dspk.hello.identity")
        config = grounds.due[FrameStatus.CONFIG_MISMATCH]
        if self.hello is None:
            grounds.tolerated[FrameStatus.CONFIG_MISMATCH] = ""
        elif hello.payload_kind != self.hello.payload_kind and about.capabilities & payload_capability(
            hello.payload_kind
        ):
            grounds.tolerated[FrameStatus.CONFIG_MISMATCH] = ""  # what else that kind needs is not specified
        elif hello.shape != self.hello.shape or hello.payload_kind != self.hello.payload_kind:
            config.append("dspk.hello.config")
        if hello.max_model_len > self.longest:
            grounds.tolerated[FrameStatus.CONFIG_MISMATCH] = ""
        about = stated or about
        if not (
            1 <= hello.max_slots <= max(self.most_slots, about.max_slots)
            and 1 <= hello.max_rows_per_step <= max(self.most_rows, about.max_rows_per_step)
            and 1 <= hello.max_model_len < U32_MAX
        ):
            config.append("dspk.hello.limits")
