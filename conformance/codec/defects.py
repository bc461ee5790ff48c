"""One defect of each kind, at a random place in a valid exchange."""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

from servecheck.spec.dspk.layouts import EntryStatus
from servecheck.spec.pp3q.layouts import MASS, SUPPORT
from servecheck.vectors.dspk.forms import Form
from servecheck.vectors.dspk.replies import Exchange


class Defect(NamedTuple):
    rule: str
    path: str
    value: object

    def applied_to(self, valid: Exchange) -> Exchange:
        return valid.but({self.path: self.value})

    @property
    def expect(self) -> Form:
        return {"result": "invalid", "rule": self.rule, "field": f"{self.path} = {self.value}"}


def reply_defects(rng: random.Random, valid: Exchange) -> Iterator[Defect]:
    session, reply = valid.session, valid.reply
    index, at = rng.randrange(len(reply["entries"])), rng.randrange(session["num_spec"])
    request, count = valid.step["entries"][index], valid.consumed()[index]
    yield Defect("dspk.reply.echo", "step_id", str(int(reply["step_id"]) ^ 1 << rng.randrange(64)))
    yield Defect("dspk.reply.echo", f"entries.{index}.generation", request["generation"] ^ 1 << rng.randrange(32))
    bound = min(session["window"], int(request["anchor_pos"]))
    yield Defect("dspk.reply.window-bound", f"entries.{index}.window_rows", bound + rng.choice([1, 1 << 15]))
    if not count:
        yield Defect("dspk.reply.known-status", f"entries.{index}.status", rng.randint(max(EntryStatus) + 1, 0xFFFF))
    wrong_values: tuple[tuple[str, str, list[float]], ...] = (
        ("dspk.reply.token", "draft_ids", [-1, session["vocab_size"]]),
        ("dspk.reply.confidence", "confidence", [-0.5, 1.5, math.nan]),
        ("dspk.reply.margin", "margin", [-0.5, math.inf, math.nan]),
    )
    for rule, block, values in wrong_values:
        if reply[block] and at < count:
            yield Defect(rule, f"{block}.{index}.{at}", rng.choice(values))
        elif reply[block]:
            yield Defect("dspk.reply.unconsumed-zero", f"{block}.{index}.{at}", 1)
    if reply["trailer"]:
        yield from trailer_defects(rng, valid)


def trailer_defects(rng: random.Random, valid: Exchange) -> Iterator[Defect]:
    trailer, vocabulary = valid.reply["trailer"], valid.session["vocab_size"]
    index, at = rng.randrange(len(trailer["mask"])), rng.randrange(valid.session["num_spec"])
    ids, q, column = trailer["ids"][index][at], trailer["q"][index][at], rng.randrange(SUPPORT)
    ids_path, q_path = f"trailer.ids.{index}.{at}", f"trailer.q.{index}.{at}.{column}"
    yield Defect("pp3q.trailer.mask", f"trailer.mask.{index}", rng.choice([-1, 2, 1 << 16]))
    if not trailer["mask"][index]:
        yield Defect("pp3q.trailer.ids", f"{ids_path}.{column}", rng.choice([-1, vocabulary]))
        yield Defect("pp3q.q.unused-zero", q_path, rng.choice([1 / MASS, -1, math.nan]))
        return
    yield Defect("pp3q.trailer.ids", f"{ids_path}.{SUPPORT - 1}", vocabulary)
    yield Defect("pp3q.q.ascending", f"{ids_path}.{column}", ids[column - 1 if column else 1])
    yield Defect("pp3q.q.sum", q_path, q[column] + (-1 if q[column] > 0.5 else 1) / MASS)
    if not q[column]:
        yield Defect("pp3q.q.dyadic", q_path, rng.choice([0.25 / MASS, math.nan]))
        yield Defect("pp3q.q.token", f"draft_ids.{index}.{at}", ids[column])
