"""The drafts that `parity` compares, and how it gets them from a worker.

To measure a worker's rounding noise, each request is sent a second time with the last bit of every value in its rows
flipped. That changes the rounding of every later operation, as another kernel would. The result is the *perturbed*
draft, and its distance from the normal draft is the noise.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from servecheck.conformance.cases import CannotRun
from servecheck.conformance.dspk.deployment.timed_connection import TimedConnection
from servecheck.conformance.dspk.session import SampledWorkerDraft, WorkerDraft
from servecheck.reference.dspk.messages import NEW_GEN, Entry, Hello, Step, StepReply
from servecheck.spec.dspk.layouts import SampleMode, StepFlag

SHORT_WINDOW = 6
"""A window of at most this many rows is short. One wrong row or position changes its draft the most."""
ROW_KINDS = "plain", "small", "large", "similar"


class Origin(NamedTuple):
    """Where in the traffic a draft was requested."""

    where: str
    batch_size: int = 1
    index_in_batch: int = 0
    earlier_entries: int = 0
    """How many entries of the same request came before this one."""
    rolled_back: bool = False
    """Whether the request has had a rollback so far."""
    row_kind: str = "plain"


class OriginTracker:
    """Follows each slot's request through a series of STEPs."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[Entry, Origin]] = {}

    def of(self, step: Step, where: str) -> list[Origin]:
        """The origin of each entry of the next STEP."""
        origins = []
        for index, entry in enumerate(step.entries):
            origin = Origin(f"{where}, slot {entry.slot}", len(step.entries), index)
            if entry.slot in self._last and not entry.req_flags & NEW_GEN:
                before, earlier = self._last[entry.slot]
                rolled_back = earlier.rolled_back or entry.anchor_pos - entry.n_rows < before.anchor_pos
                origin = origin._replace(earlier_entries=earlier.earlier_entries + 1, rolled_back=rolled_back)
            self._last[entry.slot] = entry, origin
            origins.append(origin)
        return origins


class ComparedDraft(NamedTuple):
    """The drafts for one entry: from the trusted drafter, and from the worker under test."""

    origin: Origin
    trusted: WorkerDraft
    draft: WorkerDraft
    perturbed: WorkerDraft
    trusted_perturbed: WorkerDraft | None = None
    """None if the trusted drafts come from a file."""


@dataclass
class DraftPool:
    """The drafts that have been collected so far."""

    compared: list[ComparedDraft] = field(default_factory=list)
    skipped: int = 0

    @property
    def requested(self) -> int:
        return len(self.compared) + self.skipped

    def add(self, origin: Origin, *drafts: WorkerDraft | None) -> None:
        """Takes the drafts in the order of ComparedDraft's fields.

        They are skipped if one is missing or their windows differ in size, which the rules sometimes allow.
        """
        given = [each for each in drafts if each]
        if len(given) == len(drafts) and len({(len(each.window), len(each.tokens), type(each)) for each in given}) == 1:
            self.compared.append(ComparedDraft(origin, *given))
        else:
            self.skipped += 1


def require_same_shape(worker: Hello, trusted: Hello, trusted_name: str) -> None:
    own, other = (
        hello.shape | {"sample_mode": "greedy" if hello.sample_mode == SampleMode.GREEDY else "sampled"}
        for hello in (worker, trusted)
    )
    if differing := "; ".join(f"{key} is {own[key]} against {other[key]}" for key in own if own[key] != other[key]):
        raise CannotRun(f"the worker and {trusted_name} differ in shape, so they cannot be compared: {differing}")


def drafts_in(step: Step, reply: StepReply | None) -> dict[int, WorkerDraft]:
    """The drafts in a reply, by the index of their entries. Each `window` has the right length but holds only zeros."""
    drafts: dict[int, WorkerDraft] = {}
    if reply is None or len(reply.entries) != len(step.entries):
        return drafts
    # The audit reports NaN and infinity as broken rules. Here they are replaced, so that arithmetic on them works.
    arrays = [reply.draft_ids, *(np.nan_to_num(each) for each in (reply.confidence, reply.margin) if each is not None)]
    q = np.nan_to_num(reply.trailer.q).clip(0, 1) if reply.trailer else None
    for index, (entry, result) in enumerate(zip(step.entries, reply.entries, strict=True)):
        if depth := entry.consumed(result.status, reply.header.num_spec):
            tokens, confidence, margin, *_ = *(tuple(each[index, :depth].tolist()) for each in arrays), ()
            drafts[index] = draft = WorkerDraft(entry, (0,) * result.window_rows, tokens, confidence, margin)
            if step.metas and step.metas[index].mask and reply.trailer and q is not None:
                drafts[index] = draft = SampledWorkerDraft(*draft)
                draft.ids, draft.q = reply.trailer.ids[index], q[index]
                if (draft.ids[:, 1:] <= draft.ids[:, :-1]).any():
                    del drafts[index]  # a q whose ids do not ascend is invalid, and cannot be compared
    return drafts


def drafts_from(worker: TimedConnection, step: Step, *, perturbed: bool = False) -> dict[int, WorkerDraft]:
    """Send a STEP and return its drafts, with margins if the worker supports them."""
    if worker.session.has_margin:
        step = step._replace(header=step.header._replace(step_flags=step.header.step_flags | StepFlag.WANT_MARGIN))
    if perturbed:
        step = step._replace(rows=(np.frombuffer(step.rows, "<u2") ^ np.uint16(1)).tobytes())
    return drafts_in(step, worker.step(step)[1])
