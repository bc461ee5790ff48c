"""Servers that get stop strings wrong."""

from tests.mutants.server.variant import before, engine, on_body, sequence, text, variant
from tests.mutants.server.wire import TEXT_ONLY, on_choice

CUT, NOTHING_LOST, REASON = "server.stop.cut", "server.stop.nothing-lost", "server.stop.reason"
_SEARCH_START = "max(0, known - len(stop) + 1)"
_CUT = "self.text = self.text[: min(matches)]"
_FINISHED = "finished=self.finish_reason is not None"
_HELD = "end = len(self.text) if finished else len(self.text) - self._possible_stop()"

FAULTS = {
    "stop-ignored": variant(CUT, on_body('body.pop("stop", None)')),
    "stop-as-a-string-ignored": variant(CUT, on_body('isinstance(body.get("stop"), str) and body.pop("stop")')),
    "only-two-stops-read": variant(CUT, text("self._stops = stops", "self._stops = stops[:2]")),
    "stop-left-in-the-text": variant(CUT, text(_CUT, "pass")),
    "only-newest-token-searched": variant(CUT, text(_SEARCH_START, "known")),
    "search-goes-back-12-characters": variant(CUT, text(_SEARCH_START, "max(0, known - min(12, len(stop) - 1))")),
    "match-at-the-start-missed": variant(CUT, text("if start >= 0", "if start > 0")),
    "first-listed-stop-wins": variant(CUT, text("min(matches)", "matches[0]")),
    "nothing-held-back": variant(CUT, text(_HELD, "end = len(self.text)")),
    "held-back-for-first-stop-only": variant(CUT, text("for stop in self._stops):", "for stop in self._stops[:1]):")),
    "shortest-match-held-back": variant(CUT, text("in range(len(unsent)):", "in reversed(range(len(unsent))):")),
    "limit-checked-before-stop": variant(
        CUT, sequence("may_stop=self.generated", "may_stop=request.max_tokens > self.generated")
    ),
    "ignore-eos-ignores-stops": variant(CUT, sequence("may_stop=", "may_stop=not request.ignore_eos and ")),
    "stop-only-in-first-choice": variant(
        CUT, sequence("ReplyText(request.stop)", "ReplyText([] if choice else request.stop)")
    ),
    "stop-missed-inside-a-draft": variant(
        CUT, sequence("may_stop=", "may_stop=len(self._unreported) == 1 and "), *TEXT_ONLY
    ),
    "cut-counted-in-bytes": variant(CUT, text("min(matches)]", "len(self.text[: min(matches)].encode())]")),
    "held-text-lost-at-the-limit": variant(NOTHING_LOST, sequence(_FINISHED, 'finished=self.finish_reason == "stop"')),
    "held-text-lost-at-the-end-token": variant(
        NOTHING_LOST, sequence(_FINISHED, "finished=self.finish_reason is not None and self.tokens[-1] != END")
    ),
    "held-text-lost-after-a-near-miss": variant(
        NOTHING_LOST, text("self.text[self._sent : end], end", "self.text[self._sent : end], len(self.text)")
    ),
    "whole-token-cut-with-the-stop": variant(NOTHING_LOST, text("min(matches)]", "min(known, *matches)]")),
    "space-before-the-stop-trimmed": variant(NOTHING_LOST, text("min(matches)]", "min(matches)].rstrip()")),
    "stops-trimmed": variant(
        NOTHING_LOST, text("self._stops = stops", "self._stops = [s.strip() or s for s in stops]")
    ),
    "stops-ignore-case": variant(NOTHING_LOST, text("self.text.find(stop,", "self.text.lower().find(stop.lower(),")),
    "stop-ends-every-choice": variant(
        NOTHING_LOST,
        before(
            engine,
            "sequence.report()",
            "sequence.finish_reason == 'stop' and sequence.request.stop and [setattr(each, 'finish_reason', 'stop') "
            "for each in self.running if each.request is sequence.request and each.reply.text != sequence.reply.text]",
        ),
    ),
    "stop-reported-as-length": variant(
        REASON, on_choice('finish_reason = "length" if finish_reason and request.stop else finish_reason')
    ),
    "stop-at-the-limit-reported-as-length": variant(
        REASON, sequence("if found_stop or ended:", "if ended or (found_stop and self.generated < request.max_tokens):")
    ),
    "end-token-in-the-text": variant(
        "server.stop.end-token", text("text_bytes(token))", 'text_bytes(token) or b"<|end|>")')
    ),
}
