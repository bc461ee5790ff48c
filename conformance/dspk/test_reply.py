"""The values in a STEP reply. The judge checks them in every reply; these cases provoke enough of each kind."""

from typing import Any

from servecheck.conformance.cases import each, rule
from servecheck.conformance.dspk.entries import FILLED, GENERATION, I64_MIN, U32_MAX, U64_MAX, entry
from servecheck.conformance.dspk.scenarios.mixed import send_mixed_batches
from servecheck.conformance.dspk.session import Session
from servecheck.conformance.settings import Settings
from servecheck.spec.dspk.layouts import Capability

POSITIONS = 1500
"""How many draft positions to check. A fault at one position in 100 is then missed once in 3 million runs."""


@rule("dspk.reply.token", "dspk.reply.confidence", "dspk.reply.margin")
def test_values_of_many_drafts(session: Session, servecheck_settings: Settings) -> None:
    batch, seen = min(session.batch, 8), 0
    while seen < POSITIONS * servecheck_settings.effort:
        tokens = [session.random.randrange(session.terms.vocab_size) for _ in range(batch)]
        first_pos = session.ends[0] % 1000
        entries = (entry(slot=slot, first_pos=first_pos, anchor_token=token) for slot, token in enumerate(tokens))
        with session.setting_up():
            seen += session.step(*entries, margin=session.has_margin).draft_ids.size


@rule("dspk.reply.unconsumed-zero", "dspk.reply.known-status", "dspk.reply.length", "dspk.reply.num-spec")
@each("margin", {"plain": False, "with-margins": True})
def test_mixed_batches(session: Session, margin: bool) -> None:
    send_mixed_batches(session, 48, margin=margin and session.has_margin)


@rule("dspk.reply.echo")
def test_reply_echoes_in_full(session: Session) -> None:
    slots = range(min(session.batch, 4))[::-1]
    for turn, step_id in enumerate((0, 1 << 32, U64_MAX, 1 << 63, 5, 5)):
        generations = [(turn * (U32_MAX // 5) - slot) % (1 << 32) for slot in slots]
        batch = (entry(slot=slot, generation=generation) for slot, generation in zip(slots, generations, strict=True))
        reply = session.step(*batch, step_id=step_id)
        assert reply.header.step_id == step_id
        assert [result.generation for result in reply.entries] == generations


@rule("dspk.reply.echo")
@each("fields", {"stale": {"generation": GENERATION - 1}, "bad": {"generation": GENERATION + 1, "anchor_pos": 9}})
def test_refused_entry_echoes_its_generation(session: Session, fields: dict[str, Any]) -> None:
    session.fill()
    assert session.step(entry(**fields)).entries[0].generation == fields["generation"]


@rule("dspk.reply.window-bound")
def test_window_rows_is_bounded_even_on_errors(session: Session) -> None:
    session.needs(window=FILLED + 1)
    assert session.load(session.window + 2).entries[0].window_rows <= session.window
    for generation in (GENERATION - 1, GENERATION):
        for anchor_pos in (1, 0, -1, I64_MIN):
            session.fill(new_gen=True)
            reply = session.step(entry(generation=generation, first_pos=5, anchor_pos=anchor_pos))
            assert reply.entries[0].window_rows <= max(0, anchor_pos)


@rule("dspk.reply.sections")
@each("draft", {"drafted": True, "undrafted": False})
def test_margins_come_only_when_asked_for(session: Session, draft: bool) -> None:
    capable = bool(session.terms.capabilities & Capability.HAS_MARGIN)
    for asked in (False,) if session.sampled else (False, True, False):
        assert (session.step(entry(draft=draft), margin=asked).margin is not None) == (asked and capable)
