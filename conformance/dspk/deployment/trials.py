"""Getting drafts for the same requests from two workers, and from each its own noise."""

import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from servecheck.conformance.cases import CannotRun
from servecheck.conformance.dspk.deployment.engine import Engine
from servecheck.conformance.dspk.deployment.timed_connection import Line
from servecheck.conformance.dspk.entries import Planned, Row, row_data
from servecheck.conformance.dspk.session import Draft, SampledDraft, Session
from servecheck.reference.dspk.messages import NEED_DRAFT, NEW_GEN, Entry, Hello, Step, StepReply
from servecheck.reference.progress import Advance
from servecheck.spec.dspk.layouts import StepFlag

SHORT = 6
"""The most rows of a short window, in which a fault in a row or its position shows best."""
ROW_KINDS = "plain", "small", "large", "similar"
_MOST_ENTRIES, _MOST_ROUNDS, _LONG_EVERY = 16, 48, 40
_EXPONENT = 1 << 7


class Place(NamedTuple):
    """Where in the traffic a draft was asked for."""

    where: str
    entries: int
    """In its STEP."""
    order: int
    """Its index among them."""
    age: int
    """The entries that its request has had before."""
    rolled_back: bool
    """At some time in its request."""
    row_kind: str = "plain"


class Places:
    """Follows the requests in a run of STEPs."""

    def __init__(self) -> None:
        self._last: dict[int, tuple[Entry, Place]] = {}

    def of(self, step: Step, where: str) -> list[Place]:
        places = []
        for index, entry in enumerate(step.entries):
            place = Place(f"{where}, slot {entry.slot}", len(step.entries), index, 0, False)
            if entry.slot in self._last and not entry.req_flags & NEW_GEN:
                before, earlier = self._last[entry.slot]
                rolled_back = earlier.rolled_back or entry.anchor_pos - entry.n_rows < before.anchor_pos
                place = place._replace(age=earlier.age + 1, rolled_back=rolled_back)
            self._last[entry.slot] = entry, place
            places.append(place)
        return places


class Trial(NamedTuple):
    """The drafts for one entry. A twin is the draft after the last bit of every value in the rows was flipped."""

    place: Place
    trusted: Draft
    draft: Draft
    twin: Draft
    trusted_twin: Draft | None = None
    """A capture has none."""


def require_same_shape(worker: Hello, trusted: Hello, other: str) -> None:
    def shown(name: str, hello: Hello) -> object:
        return ("greedy", "sampled")[hello.sample_mode != 1] if name == "sample_mode" else hello.shape[name]

    if differing := [name for name in worker.shape if worker.shape[name] != trusted.shape[name]]:
        each = (f"{name} is {shown(name, worker)} against {shown(name, trusted)}" for name in differing)
        raise CannotRun(f"the worker and {other} differ in shape, so they cannot be compared: {'; '.join(each)}")


def drafts_in(step: Step, reply: StepReply | None) -> dict[int, Draft]:
    """By the index of their entries. Their windows have the right length, and no content."""
    drafts: dict[int, Draft] = {}
    if reply is None or len(reply.entries) != len(step.entries):
        return drafts
    # The judge reports values that are no numbers. Here they only have to differ.
    arrays = [reply.draft_ids, *(np.nan_to_num(each) for each in (reply.confidence, reply.margin) if each is not None)]
    q = np.nan_to_num(reply.trailer.q).clip(0, 1) if reply.trailer else None
    for index, (entry, result) in enumerate(zip(step.entries, reply.entries, strict=True)):
        if depth := entry.consumed(result.status, reply.header.num_spec):
            tokens, confidence, margin, *_ = *(tuple(each[index, :depth].tolist()) for each in arrays), ()
            drafts[index] = draft = Draft(entry, (0,) * result.window_rows, tokens, confidence, margin)
            if step.metas and step.metas[index].mask and reply.trailer and q is not None:
                drafts[index] = draft = SampledDraft(*draft)
                draft.ids, draft.q = reply.trailer.ids[index], q[index]
                if (draft.ids[:, 1:] <= draft.ids[:, :-1]).any():
                    del drafts[index]  # this is no q
    return drafts


def drafts_from(line: Line, step: Step, *, twin: bool = False) -> dict[int, Draft]:
    """With margins, if the worker has them."""
    if line.session.has_margin:
        step = step._replace(header=step.header._replace(step_flags=step.header.step_flags | StepFlag.WANT_MARGIN))
    if twin:
        step = step._replace(rows=(np.frombuffer(step.rows, "<u2") ^ np.uint16(1)).tobytes())
    return drafts_in(step, line.step(step)[1])


def are_comparable(*drafts: Draft | None) -> bool:
    """The rules leave some windows open, and only equal ones promise equal drafts."""
    return all(drafts) and len({(len(each.window), len(each.tokens), type(each)) for each in drafts if each}) == 1


class Trials:
    """Short episodes of an engine's traffic, over all positions, window sizes and batch sizes."""

    def __init__(self, worker: Line, trusted: Line, seed: int) -> None:
        sessions = worker.session, trusted.session
        require_same_shape(sessions[0].facts.hello, sessions[1].facts.hello, "the trusted worker")
        self.trials: list[Trial] = []
        self.skipped = 0
        self._worker, self._trusted, self._random = worker, trusted, random.Random(seed)
        self._session: Session = trusted.session
        self._engine = Engine(self._session.terms, self._random)
        self._slots = min(each.slots for each in sessions)
        self._batch = min(_MOST_ENTRIES, *(each.batch for each in sessions))
        self._step_rows = min(each.step_rows for each in sessions)
        self._steps = self._episodes = 0
        # With one session id, and the same step ids and seeds, workers that use the keyed draw also draw alike.
        trusted.restart()
        worker.restart(trusted.session.id)

    def gather(self, drafts: int, advance: Advance) -> None:
        """Go on until this many drafts have been asked for in all."""
        while (before := len(self.trials) + self.skipped) < drafts:
            self._episode()
            advance(len(self.trials) + self.skipped - before)

    def _episode(self) -> None:
        steps = list(self._steps_of_episode())
        turns = (self._trusted, False), (self._worker, False), (self._worker, True), (self._trusted, True)
        plays = [[drafts_from(line, step, twin=twin) for step, _ in steps] for line, twin in turns]
        for (step, places), *drafts in zip(steps, *plays, strict=True):
            for index, place in enumerate(places):
                if are_comparable(*(each.get(index) for each in drafts)):
                    self.trials.append(Trial(place, *[each[index] for each in drafts]))
                else:
                    self.skipped += bool(step.entries[index].req_flags & NEED_DRAFT)

    def _steps_of_episode(self) -> Iterator[tuple[Step, list[Place]]]:
        source, terms = self._random, self._session.terms
        slots = source.sample(range(self._slots), source.choice((self._batch, source.randint(1, self._batch))))
        kinds = {slot: source.choice(("plain", *ROW_KINDS)) for slot in slots}
        bases = {slot: self._session.any_rows(1)[0] for slot in slots}
        places, size = Places(), terms.limits.row_bytes
        for entries in self._batches(slots):
            self._steps += 1
            varied = []
            for each in map(self._with_odd_fields, entries):
                kind, base = kinds[each.wire.slot], bases[each.wire.slot]
                varied.append(each._replace(rows=[_of_kind(kind, row, base, size) for row in each.rows or ()]))
            step = self._session.build(*varied, step_id=self._steps)
            placed = zip(step.entries, places.of(step, f"step_id {self._steps}"), strict=True)
            yield step, [place._replace(row_kind=kinds[entry.slot]) for entry, place in placed]

    def _batches(self, slots: list[int]) -> Iterator[list[Planned]]:
        """The prefills, in as few STEPs as hold them, and some decode rounds."""
        source, window, engine = self._random, self._session.window, self._engine
        batch: list[Planned] = []
        for slot in slots:
            wanted = min(
                window, source.choice((1, source.randint(1, SHORT), source.randint(1, window), window, window))
            )
            rows = min(wanted, self._step_rows)
            if rows + sum(each.wire.n_rows for each in batch) > self._step_rows:
                yield batch
                batch = []
            batch.append(engine.prefill(slot, rows, self._first_position()))
            for held in range(rows, wanted, self._step_rows):
                yield batch
                batch = [engine.decode(slot, min(wanted - held, self._step_rows))]
        yield batch
        most = max(1, min(self._session.num_spec + 1, window, self._step_rows // len(slots)))
        self._episodes += 1
        if self._episodes % _LONG_EVERY == 2:  # until appends have replaced the prefill
            for _ in range(min(window // most + 4, _MOST_ROUNDS)):
                yield [engine.decode(slot, most) for slot in slots[:2]]
        for _ in range(source.choice((1, 1, 2, 3, 6))):
            active = source.sample(slots, source.choice((len(slots), source.randint(1, len(slots)))))
            yield [engine.decode(slot, source.choice((1, source.randint(1, most)))) for slot in active]

    def _first_position(self) -> int:
        last = max(0, self._session.terms.max_model_len - self._random.randint(1, 2 * self._session.window))
        return self._random.choices((0, last, self._engine.any_position()), (2, 1, 17))[0]

    def _with_odd_fields(self, planned: Planned) -> Planned:
        """Now and then no draft, a shorter one, or an anchor at an end of the vocabulary."""
        wire, terms, chance = planned.wire, self._session.terms, self._random.random()
        if chance < 0.06:
            wire = wire._replace(req_flags=wire.req_flags & ~NEED_DRAFT)
        elif chance < 0.12 and not terms.sampled:
            wire = wire._replace(n_out=self._random.randint(1, min(terms.num_spec, 255)))
        elif chance > 0.95:
            noise_token = min(self._session.facts.hello.noise_token_id, terms.vocab_size - 1)
            wire = wire._replace(anchor_token=self._random.choice((0, terms.vocab_size - 1, noise_token)))
        return planned._replace(wire=wire)


def _of_kind(kind: str, row: Row, base: Row, row_bytes: int) -> Row:
    """Real hidden states come in many sizes, have a few huge values, and resemble the others of their request."""
    if kind == "plain":
        return row
    values = np.frombuffer(row_data(row, row_bytes), "<u2").copy()
    if kind == "small":
        values -= 5 * _EXPONENT
    elif kind == "large":
        values += 4 * _EXPONENT
        values[::29] += 4 * _EXPONENT
    else:
        shared = np.arange(len(values)) % 3 > 0
        values[shared] = np.frombuffer(row_data(base, row_bytes), "<u2")[shared]
    return values.tobytes()
