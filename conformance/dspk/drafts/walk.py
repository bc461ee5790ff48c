"""Random histories. Each slot stays near one position, so that its appends, rollbacks and gaps overlap in many ways."""

import random
from dataclasses import dataclass
from typing import Any

from servecheck.conformance.dspk.drafts.history import HistoryRun
from servecheck.conformance.dspk.entries import PlannedEntry
from servecheck.conformance.dspk.scenarios.events import EVENTS
from servecheck.reference.dspk.messages import APPLIED
from servecheck.spec.dspk.layouts import ROWS_ALIGNMENT, EntryFlag

REACH = 6
"""How far from its slot's position an entry may start when it does not continue the window."""
MOST_SLOTS = 16
BAD_ANCHOR = 9
"""How far the anchor of a deliberately bad entry lies past its last row."""


@dataclass(frozen=True)
class Walk:
    """A random history, which is the same each time it is run. All its probabilities are arbitrary mixes."""

    steps: int
    full_windows: float
    """The share of slots that start with a full window, or nearly, and mostly keep it."""
    number: int = 0
    """Seeds the random choices."""
    anywhere: bool = False
    """If set, slots start at any position. Otherwise all start at 2 W, where a ring buffer wraps a second time."""
    used_rings: bool = False
    """Whether to begin by filling each slot with rows of an older generation, which must then be ignored."""

    def __call__(self, s: HistoryRun) -> None:
        walker = _Walker(self, s, random.Random(f"{s.session.case.seed}:{s.session.case.id}:path {self.number}"))
        walker.start()
        for _ in range(self.steps):
            walker.step()
        walker.finish()


@dataclass
class _Request:
    """The inference request that occupies one slot."""

    slot: int
    position: int
    full: bool
    generation: int
    mask: int


class _Walker:
    def __init__(self, walk: Walk, s: HistoryRun, path: random.Random) -> None:
        self.walk, self.s, self.path, self.session = walk, s, path, s.session
        most = max(1, min(self.session.batch, self.session.step_rows // 4, MOST_SLOTS if path.random() < 0.3 else 4))
        slots = path.sample(range(self.session.slots if path.random() < 0.5 else most), most)
        masks = path.choice(((1,), (1, 1, 0), (1, 0))) if s.mask else (0,)
        self.requests = [
            _Request(slot, self._position(), path.random() < walk.full_windows, s.generation + 1, path.choice(masks))
            for slot in slots
        ]

    def _position(self) -> int:
        """A position at which a ring buffer wraps, or a narrow integer type overflows, or any other."""
        path, window, longest = self.path, self.s.window, self.session.terms.max_model_len
        if not self.walk.anywhere:
            return 2 * window
        power, anywhere = 1 << path.randint(7, longest.bit_length() - 1), path.randrange(longest)
        edges = 0, window, window * path.randint(2, 9), power, power, anywhere - anywhere % window, anywhere, longest
        return min(path.choice(edges) + path.choice((0, 0, 0, path.randrange(window))), longest)

    def start(self) -> None:
        path, s, window = self.path, self.s, self.s.window
        if self.walk.used_rings:
            starts = {r.slot: max(0, r.position - path.choice((1, 2)) * window) for r in self.requests}
            self._load([(r, window, starts[r.slot]) for r in self.requests], draft=False, generation=s.generation)
        s.keeps_all_drafts, loads = True, []
        for request in self.requests:
            some = 1, 2, 3, 5, min(window, path.choice((8, 16, 17, 32, 33, 64, 65))), path.randint(1, window)
            rows = max(1, window - path.choice((0, 0, 0, 1, 3))) if request.full else min(path.choice(some), window)
            end = min(request.position + path.randint(-REACH, REACH), self.session.terms.max_model_len)
            loads.append((request, rows, max(0, end - rows)))
        while loads:
            together = path.choice((1, 2, 3, len(loads), len(loads)))
            self._load(loads[:together], draft=path.random() < 0.5, new_gen=path.random() < 0.5)
            del loads[:together]

    def _load(self, loads: list[tuple[_Request, int, int]], **fields: Any) -> None:
        each: list[tuple[int, int, dict[str, Any]]] = [
            (rows, at, {"slot": r.slot, "generation": r.generation, "mask": r.mask} | fields) for r, rows, at in loads
        ]
        if sum(rows for rows, _, _ in each) <= self.session.step_rows:
            self.s.step(*(self.s.entry(rows, at, **own) for rows, at, own in each))
        else:
            for rows, at, own in each:
                self.s.send(rows, at, **own)

    def step(self) -> None:
        path, count = self.path, len(self.requests)
        if path.random() < 0.15:
            EVENTS[path.choice(list(EVENTS))](self.session, self._entry(path.choice(self.requests), 1))
        elif path.random() < 0.08:
            self.session.reset(sum({1 << request.slot % 32 for request in path.choices(self.requests, k=2)}))
        chosen = path.sample(self.requests, path.choice((count, path.randint(1, count), path.randint(1, count))))
        self._send(chosen, [self._entry(request, self.session.step_rows // len(chosen)) for request in chosen])

    def finish(self) -> None:
        """Ask every slot for a draft, which shows any damage from the STEPs that it was not part of."""
        path, ends, longest = self.path, self.session.ends, self.session.terms.max_model_len
        chosen, batch = path.sample(self.requests, len(self.requests)), []
        for r in chosen:
            rows = min(path.choice((0, 1, 1, 2)), longest - ends[r.slot])
            batch.append(self.s.entry(rows, ends[r.slot], slot=r.slot, generation=r.generation, mask=r.mask))
        self._send(chosen, batch)

    def _send(self, chosen: list[_Request], batch: list[PlannedEntry]) -> None:
        margin = self.session.has_margin and self.path.random() < 0.85
        reply = self.s.step(*batch, margin=margin, extra_padding=ROWS_ALIGNMENT * self.path.choice((0, 0, 0, 1)))
        for request, planned, result in zip(chosen, batch, reply.entries, strict=True):
            if result.status in APPLIED:
                request.generation = planned.wire.generation

    def _entry(self, request: _Request, most_rows: int) -> PlannedEntry:
        path, session, end = self.path, self.session, self.session.ends[request.slot]
        rows = path.choice((0, 0, 1, 1, 1, 2, 3, 4, 5, 6, path.choice((1, path.randint(1, session.window)))))
        rows = min(rows if self.walk.anywhere else rows % 5, session.window, most_rows)
        strayed = end > request.position + REACH and not self.walk.anywhere
        afresh = path.random() < 0.08 if request.full else strayed or path.random() < 0.25
        near = request.position if strayed else end
        first_pos = near + path.randint(-REACH, REACH) if afresh else end - path.choice((0, 0, 0, 0, 1, 2, 3))
        first_pos = max(0, min(first_pos, session.terms.max_model_len - rows - (BAD_ANCHOR if afresh else 0)))
        kind = path.choices(("plain", "stale", "bad", "newer"), (24, 2, 1, 4 if self.walk.anywhere else 1))[0]
        if kind == "newer" and self.walk.anywhere:  # a new request joins the batch with its prompt
            rows = min(path.choice((session.window, path.randint(1, session.window))), most_rows)
            first_pos = path.choice((0, max(0, request.position - rows)))
        return self.s.entry(
            rows,
            first_pos,
            slot=request.slot,
            generation=max(0, request.generation + {"stale": -1, "newer": 1}.get(kind, 0)),
            mask=request.mask,
            anchor_pos=first_pos + rows + (BAD_ANCHOR if kind == "bad" else 0),
            draft=path.random() < 0.7,
            new_gen=path.random() < (0.5 if kind == "stale" else 0.25 if afresh else 0),
            flags=path.choice((0, 0, EntryFlag.RESYNC)),
            n_out=0 if session.sampled else path.choice((0, 0, 0, 0, 1, session.num_spec // 2, session.num_spec - 1)),
            k_window=path.choice((0, 0, 1, 5)),
            **{"anchor_token": self._other_anchor(request.slot)} if path.random() < 0.5 else {},
        )

    def _other_anchor(self, slot: int) -> int:
        """A random anchor that also differs between datasets. Otherwise all could meet one near-tie of tokens."""
        vocab_size = self.session.terms.vocab_size
        return (self.s.anchor(slot) + self.path.randrange(vocab_size)) % vocab_size
