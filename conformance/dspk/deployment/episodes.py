"""Generated traffic for comparing two live workers. An episode is a batch of prefills and a few decode rounds."""

import random
from collections.abc import Iterator

import numpy as np

from servecheck.conformance.dspk.deployment.compared_drafts import (
    ROW_KINDS,
    SHORT_WINDOW,
    DraftPool,
    Origin,
    OriginTracker,
    drafts_from,
)
from servecheck.conformance.dspk.deployment.engine import SimulatedEngine
from servecheck.conformance.dspk.deployment.timed_connection import TimedConnection
from servecheck.conformance.dspk.entries import PlannedEntry, Row, row_data
from servecheck.reference.dspk.messages import NEED_DRAFT, Step

_MAX_ENTRIES, _MAX_ROUNDS = 16, 48
_LONG_EPISODE_EVERY = 40
"""One episode in this many appends rows until they have replaced the whole prefill."""
_UNDRAFTED_SHARE, _SHORTENED_SHARE, _EDGE_TOKEN_SHARE = 0.06, 0.06, 0.05
_DOUBLING = 1 << 7
"""Adding this to the bits of a bfloat16 doubles its value."""
_OUTLIER_EVERY = 29


class Episodes:
    """Sends the same episodes to both workers. They cover all positions, window sizes and batch sizes."""

    def __init__(self, worker: TimedConnection, trusted: TimedConnection) -> None:
        sessions = worker.session, trusted.session
        self._worker, self._trusted, self._random = worker, trusted, random.Random(worker.settings.seed)
        self._session = trusted.session
        self._engine = SimulatedEngine(self._session.terms, self._random)
        self._slots = min(each.slots for each in sessions)
        self._batch = min(_MAX_ENTRIES, *(each.batch for each in sessions))
        self._step_rows = min(each.step_rows for each in sessions)
        self._steps = self._episodes = 0
        # The spec's keyed draw depends on the session id. With one id, workers that use it sample the same tokens.
        trusted.new_session()
        worker.new_session(trusted.session.id)

    def run_one(self, pool: DraftPool) -> None:
        """Send one episode to each worker, normally and perturbed, and add its drafts to the pool."""
        steps = list(self._next_steps())
        turns = (self._trusted, False), (self._worker, False), (self._worker, True), (self._trusted, True)
        runs = [[drafts_from(worker, step, perturbed=flag) for step, _ in steps] for worker, flag in turns]
        for (step, origins), *drafts in zip(steps, *runs, strict=True):
            for index, origin in enumerate(origins):
                if step.entries[index].req_flags & NEED_DRAFT:
                    pool.add(origin, *(each.get(index) for each in drafts))

    def _next_steps(self) -> Iterator[tuple[Step, list[Origin]]]:
        source, size, tracker = self._random, self._session.terms.limits.row_bytes, OriginTracker()
        slots = source.sample(range(self._slots), source.choice((self._batch, source.randint(1, self._batch))))
        kinds = {slot: source.choice(("plain", *ROW_KINDS)) for slot in slots}
        bases = {slot: self._session.any_rows(1)[0] for slot in slots}
        for entries in self._batches(slots):
            self._steps += 1
            varied = []
            for each in map(self._with_rare_fields, entries):
                kind, base = kinds[each.wire.slot], bases[each.wire.slot]
                varied.append(each._replace(rows=[_row_of_kind(kind, row, base, size) for row in each.rows or ()]))
            step = self._session.build(*varied, step_id=self._steps)
            origins = zip(step.entries, tracker.of(step, f"step_id {self._steps}"), strict=True)
            yield step, [origin._replace(row_kind=kinds[entry.slot]) for entry, origin in origins]

    def _batches(self, slots: list[int]) -> Iterator[list[PlannedEntry]]:
        """The entries of each STEP: the prefills, in as few STEPs as the row limit allows, and then decode rounds."""
        source, window, engine = self._random, self._session.window, self._engine
        batch: list[PlannedEntry] = []
        for slot in slots:
            sizes = 1, source.randint(1, SHORT_WINDOW), source.randint(1, window), window, window
            wanted = min(window, source.choice(sizes))
            rows = min(wanted, self._step_rows)
            if rows + sum(each.wire.n_rows for each in batch) > self._step_rows:
                yield batch
                batch = []
            batch.append(engine.prefill(slot, rows, self._first_position()))
            for held in range(rows, wanted, self._step_rows):
                yield batch
                batch = [engine.decode(slot, min(wanted - held, self._step_rows))]
        yield batch
        max_rows = max(1, min(self._session.num_spec + 1, window, self._step_rows // len(slots)))
        self._episodes += 1
        if self._episodes % _LONG_EPISODE_EVERY == 2:  # the second episode, so that even a short run has a long one
            for _ in range(min(window // max_rows + 4, _MAX_ROUNDS)):
                yield [engine.decode(slot, max_rows) for slot in slots[:2]]
        for _ in range(source.choice((1, 1, 2, 3, 6))):
            active = source.sample(slots, source.choice((len(slots), source.randint(1, len(slots)))))
            yield [engine.decode(slot, source.choice((1, source.randint(1, max_rows)))) for slot in active]

    def _first_position(self) -> int:
        near_end = max(0, self._session.terms.max_model_len - self._random.randint(1, 2 * self._session.window))
        return self._random.choices((0, near_end, self._engine.any_position()), weights=(2, 1, 17))[0]

    def _with_rare_fields(self, planned: PlannedEntry) -> PlannedEntry:
        """Occasionally ask for no draft or a shorter one, or use the first, last or noise token as the anchor."""
        wire, terms, chance = planned.wire, self._session.terms, self._random.random()
        if chance < _UNDRAFTED_SHARE:
            wire = wire._replace(req_flags=wire.req_flags & ~NEED_DRAFT)
        elif chance < _UNDRAFTED_SHARE + _SHORTENED_SHARE and not terms.sampled:
            wire = wire._replace(n_out=self._random.randint(1, min(terms.num_spec, 255)))
        elif chance > 1 - _EDGE_TOKEN_SHARE:
            noise_token = min(self._session.facts.hello.noise_token_id, terms.vocab_size - 1)
            wire = wire._replace(anchor_token=self._random.choice((0, terms.vocab_size - 1, noise_token)))
        return planned._replace(wire=wire)


def _row_of_kind(kind: str, row: Row, base: Row, row_bytes: int) -> Row:
    """Imitates real hidden states, which vary in scale, have a few huge outliers, and resemble their neighbours."""
    if kind == "plain":
        return row
    values = np.frombuffer(row_data(row, row_bytes), "<u2").copy()
    if kind == "small":
        values -= 5 * _DOUBLING
    elif kind == "large":
        values += 4 * _DOUBLING
        values[::_OUTLIER_EVERY] += 4 * _DOUBLING
    else:  # two thirds of the values are the same in all rows of the request
        shared = np.arange(len(values)) % 3 > 0
        values[shared] = np.frombuffer(row_data(base, row_bytes), "<u2")[shared]
    return values.tobytes()
