"""Vectors for the three steps of the keyed draw: the generator, key and ticket, and the token."""

from collections.abc import Iterator

from servecheck.reference.pp3q.draw import draw_key, draw_ticket
from servecheck.spec.pp3q.layouts import MASS, SUPPORT
from servecheck.vectors.dspk.messages import U32, U64
from servecheck.vectors.store import Vector

_RULES = ("pp3q.draw.keyed",)
_WORKED_KEY = 0x761B43677163D404


def philox() -> Iterator[Vector]:
    """The known answers that Random123 (D. E. Shaw Research) publishes for Philox4x32-10."""
    pi = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344]
    for name, catches, counter, key, words in (
        ("zeros", "Wrong constants or rounds.", [0] * 4, [0] * 2, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ("ones", "Signed words.", [U32] * 4, [U32] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        ("pi", "Words out of order.", pi, [0xA4093822, 0x299F31D0], [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]),
    ):
        yield Vector(name, _RULES, catches, {"counter": counter, "key": key}, {"words": words})


def draws() -> Iterator[Vector]:
    base = {"session": 1, "slot": 0, "generation": 1, "seed": 42, "step_id": 7, "anchor_pos": 128}
    cases: tuple[tuple[str, str, dict[str, int]], ...] = (
        ("worked-example", "A wrong digest size, personalisation or byte order.", {}),
        ("distinct-fields", "Key fields out of order.", {"session": 0x01020304, "slot": 3, "generation": 0x0A0B0C0D}),
        ("zeros", "Zero taken for no value.", dict.fromkeys(base, 0)),
        ("key-fields-max", "Signed or narrow key fields.", {"session": U32, "slot": 255, "generation": U32}),
        ("seed-negative", "An unsigned seed.", {"seed": -1}),
        ("seed-min", "A seed held in 32 bits.", {"seed": -(1 << 63)}),
        ("seed-max", "A seed held in a double.", {"seed": U64 >> 1}),
        ("step-id-high-half", "Dropping the high half of step_id.", {"step_id": 7 + (5 << 32)}),
        ("step-id-max", "A signed step_id.", {"step_id": U64}),
        ("position-carries", "Adding j to the low half of the position only.", {"anchor_pos": U32 - 1}),
        (
            "position-high-half",
            "COUNTER_TAG not combined by XOR.",
            {"anchor_pos": 0x50503301 << 32},
        ),
    )
    for name, catches, changes in cases:
        given = base | changes
        key = draw_key(*(given[each] for each in ("session", "slot", "generation", "seed"))) if changes else _WORKED_KEY
        tickets = [draw_ticket(key, given["step_id"], given["anchor_pos"] + at) for at in range(5)]
        wide = {each: str(given[each]) for each in ("seed", "step_id", "anchor_pos")}
        yield Vector(name, _RULES, catches, given | wide, {"key": str(key), "tickets": tickets})


def picks() -> Iterator[Vector]:
    half = MASS // 2
    counts = [0, half, 0, 1, half - 2, *[0] * (SUPPORT - 6), 1]
    for name, catches, ticket, index in (
        ("first-ticket", "Picking an id without tickets.", 0, 1),
        ("last-of-an-id", "A cumulative sum of q that is one ticket too low.", half - 1, 1),
        ("first-of-the-next", "Comparing the cumulative sum with >= instead of >.", half, 3),
        ("after-a-single-ticket", "A cumulative sum of q that is one ticket too high.", half + 1, 4),
        ("last-ticket", "A search that stops short.", MASS - 1, SUPPORT - 1),
    ):
        yield Vector(name, _RULES, catches, {"tickets": counts, "ticket": ticket}, {"index": index})
