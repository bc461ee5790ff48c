"""Random traffic as a history. Each slot stays near one position, where its rows meet in every combination."""

import random
from dataclasses import dataclass
from typing import Any

from servecheck.conformance.dspk.drafts.script import Script
from servecheck.conformance.dspk.entries import Planned
from servecheck.conformance.dspk.scenarios.events import EVENTS
from servecheck.reference.dspk.messages import APPLIED
from servecheck.spec.dspk.layouts import ROWS_ALIGNMENT, EntryFlag

REACH = 6
"""How far from its slot's position an entry may start afresh."""
MOST_SLOTS = 16


@dataclass(frozen=True)
class Walk:
    steps: int
    full_windows: float
    """The share of slots that start with a full window, or nearly, and mostly keep it."""
    number: int = 0
    """Picks the path."""
    anywhere: bool = False
    """Whether the slots lie all over the range of positions, or all where a ring wraps for the second time."""
    used_rings: bool = False
    """Whether an earlier request has filled every cell of the slots."""

    def __call__(self, s: Script) -> None:
        walker = _Walker(self, s, random.Random(f"{s.session.case.seed}:{s.session.case.id}:path {self.number}"))
        walker.start()
        for _ in range(self.steps):
            walker.step()
        walker.finish()


@dataclass
class _Request:
    slot: int
    position: int
    full: bool
    generation: int
    mask: int


class _Walker:
    def __init__(self, walk: Walk, s: Script, path: random.Random) -> None:
        self.walk, self.s, self.path, self.session = walk, s, path, s.session
        most = max(1, min(self.session.batch, self.session.step_rows // 4, MOST_SLOTS if path.random() < 0.3 else 4))
        slots = path.sample(range(self.session.slots if path.random() < 0.5 else most), most)
        masks = path.choice(((1,), (1, 1, 0), (1, 0))) if s.mask else (0,)
        self.requests = [
            _Request(slot, self._position(), path.random() < walk.full_windows, s.generation + 1, path.choice(masks))
            for slot in slots
        ]

    def _position(self) -> int:
        """Where a ring wraps, where a narrow type runs out, or anywhere."""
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
        s.watching, loads = True, []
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
        """Every slot drafts, which shows what the STEPs that left it out have done to it."""
        path, ends, longest = self.path, self.session.ends, self.session.terms.max_model_len
        chosen, batch = path.sample(self.requests, len(self.requests)), []
        for r in chosen:
            rows = min(path.choice((0, 1, 1, 2)), longest - ends[r.slot])
            batch.append(self.s.entry(rows, ends[r.slot], slot=r.slot, generation=r.generation, mask=r.mask))
        self._send(chosen, batch)

    def _send(self, chosen: list[_Request], batch: list[Planned]) -> None:
        margin = self.session.has_margin and self.path.random() < 0.85
        reply = self.s.step(*batch, margin=margin, extra_padding=ROWS_ALIGNMENT * self.path.choice((0, 0, 0, 1)))
        for request, planned, result in zip(chosen, batch, reply.entries, strict=True):
            if result.status in APPLIED:
                request.generation = planned.wire.generation

    def _entry(self, request: _Request, most_rows: int) -> Planned:
        path, session, end = self.path, self.session, self.session.ends[request.slot]
        rows = path.choice((0, 0, 1, 1, 1, 2, 3, 4, 5, 6, path.choice((1, path.randint(1, session.window)))))
        rows = min(rows if self.walk.anywhere else rows % 5, session.window, most_rows)
        strayed = end > request.position + REACH and not self.walk.anywhere
        afresh = path.random() < 0.08 if request.full else strayed or path.random() < 0.25
        near = request.position if strayed else end
        first_pos = near + path.randint(-REACH, REACH) if afresh else end - path.choice((0, 0, 0, 0, 1, 2, 3))
        first_pos = max(0, min(first_pos, session.terms.max_model_len - rows - 9 * afresh))
        fate = path.choices(("plain", "stale", "bad", "newer"), (24, 2, 1, 1 + 3 * self.walk.anywhere))[0]
        if fate == "newer" and self.walk.anywhere:  # a new request joins the batch with its prompt
            rows = min(path.choice((session.window, path.randint(1, session.window))), most_rows)
            first_pos = path.choice((0, max(0, request.position - rows)))
        return self.s.entry(
            rows,
            first_pos,
            slot=request.slot,
            generation=max(0, request.generation + {"stale": -1, "newer": 1}.get(fate, 0)),
            mask=request.mask,
            anchor_pos=first_pos + rows + 9 * (fate == "bad"),
            draft=path.random() < 0.7,
            new_gen=path.random() < (0.5 if fate == "stale" else 0.25 * afresh),
            flags=path.choice((0, 0, EntryFlag.RESYNC)),
            n_out=0 if session.sampled else path.choice((0, 0, 0, 0, 1, session.num_spec // 2, session.num_spec - 1)),
            k_window=path.choice((0, 0, 1, 5)),
            **{"anchor_token": self._other_anchor(request.slot)} if path.random() < 0.5 else {},
        )

    def _other_anchor(self, slot: int) -> int:
        """It differs between windows too, or each would meet the same near-tie."""
        vocab_size = self.session.terms.vocab_size
        return (self.s.anchor(slot) + self.path.randrange(vocab_size)) % vocab_size
