"""Stop strings made from a reply's own text, and what the rules permit a server to answer with them.

Without a tokenizer, words stand in for tokens: nearly every tokenizer starts a new token at a space.
"""

import random
import re
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import NamedTuple

from servecheck.conformance.server.comparison import settled_text
from servecheck.conformance.server.evidence import finding, quote, side_by_side
from servecheck.conformance.server.examples import wide_characters
from servecheck.conformance.server.spelling import token_ends
from servecheck.reference.findings import Finding
from servecheck.reference.openai.answer import STOP, Answer

CUT, NOTHING_LOST, REASON = "server.stop.cut", "server.stop.nothing-lost", "server.stop.reason"
ABSENT = "~#~"
"""Text that no model is likely to write."""
Stops = str | list[str]


def permitted_cuts(text: str, stops: Sequence[str]) -> list[int]:
    """Where the text may end: before the first stop string, or one that overlaps it. Empty if it has none."""
    spans = [(start, start + len(stop)) for stop in stops if (start := text.find(stop)) >= 0]
    return sorted(start for start, _ in spans if start < min(end for _, end in spans))


def judge_stops(baseline: Answer, answer: Answer, index: int) -> Finding | None:
    """Holds a choice to the text that the same request gave without stop strings."""
    free, choice, stops = baseline.by_index[index], answer.by_index[index], answer.request.stops
    cuts = permitted_cuts(free.text, stops)
    permitted = [free.text[:cut] for cut in cuts] or [free.text, settled_text(free)]
    if choice.text not in permitted and settled_text(choice) not in permitted:
        broken = CUT if cuts and choice.text.startswith(permitted[-1]) else NOTHING_LOST
        expected = f"B to have A's text up to {quote(stops)}" if cuts else "B to have all of A's text"
        notes = [side_by_side(permitted[0], choice.text, ("expected", "B"))]
        return finding(broken, f"{expected}, {quote(permitted[0])}", quote(choice.text), baseline, answer, notes=notes)
    if choice.finish_reason != (reason := STOP if cuts else free.finish_reason):
        broken = REASON if cuts else "server.limit.reason"
        return finding(broken, f"the finish reason {reason} in B", choice.finish_reason, baseline, answer)
    ends = token_ends(baseline)
    if cuts and ends and answer.usage:
        stop_end = min(free.text.find(stop) + len(stop) for stop in stops if stop in free.text)
        least, most = sum(0 < end <= len(choice.text) for end in set(ends)), sum(end < stop_end for end in ends) + 1
        if not least <= answer.usage.completion_tokens <= most:
            expected = f"completion_tokens from {least} to {most} in B, since token {most} of A completes a stop string"
            return finding("server.usage.completion", expected, answer.usage.completion_tokens, baseline, answer)
    return None


class StopSource(NamedTuple):
    """What stop strings are made from. Each function below gives the `stop` values to try, or none if it has none."""

    text: str
    prompt: str
    rng: random.Random

    @property
    def edges(self) -> list[int]:
        """Where each word starts, with its space, and then the text's end."""
        return [*(word.start() for word in re.finditer(r"(?s) ?\w+|.", self.text)), len(self.text)]

    def first_spans(self, spans: Sequence[tuple[int, int]], count: int = 1) -> list[tuple[int, int]]:
        """Some of these spans, chosen among those whose text does not also come earlier."""
        first = [(a, b) for a, b in spans if 0 <= a < b <= len(self.text) and self.text.find(self.text[a:b]) == a]
        return self.rng.sample(first, min(count, len(first)))

    def stops(self, spans: Sequence[tuple[int, int]], count: int = 1) -> list[Stops]:
        return [[self.text[start:end]] for start, end in self.first_spans(spans, count)]

    def runs(self, words: int) -> list[tuple[int, int]]:
        """Every span of so many words, except at the text's start."""
        return list(zip(self.edges[1:], self.edges[1 + words :], strict=False))


def one_word(reply: StopSource) -> list[Stops]:
    """Once in a list, and once as a bare string."""
    found = reply.stops(reply.runs(1), 2)
    return [*found[:1], *(stops[0] for stops in found[1:])]


def inside_a_token(reply: StopSource) -> list[Stops]:
    words = reply.runs(1)
    return reply.stops([(a + 2, b - 1) for a, b in words]) + reply.stops([(b - 1, b) for _, b in words])


def across_tokens(reply: StopSource) -> list[Stops]:
    """One has only its first character in the earlier token, and one only its last in the later."""
    edges = reply.edges[1:-1]
    return reply.stops([(edge - 1, edge + 3) for edge in edges]) + reply.stops([(edge - 3, edge + 1) for edge in edges])


def across_many_tokens(reply: StopSource) -> list[Stops]:
    return reply.stops([(a + 1, b - 1) for a, b in reply.runs(3)]) + reply.stops([(2, len(reply.text) - 2)])


def at_the_start(reply: StopSource) -> list[Stops]:
    return [stops for end in reply.edges[1:3] for stops in reply.stops([(0, end)])]


def at_the_end(reply: StopSource) -> list[Stops]:
    """The reply's last token completes them."""
    end = len(reply.text)
    return reply.stops([(end - 2, end)]) + reply.stops([(start, end) for start in reply.edges[-4:-2]])


def with_spaces(reply: StopSource) -> list[Stops]:
    spaces = [(found.start(), found.end()) for found in re.finditer(r"\s", reply.text[1:].rjust(len(reply.text), "x"))]
    return reply.stops([(a, b + 1) for a, b in reply.runs(1)]) + reply.stops(spaces)


def several(reply: StopSource) -> list[Stops]:
    """The one that comes first in the text is last in the list, or first in it."""
    words = [reply.text[a:b] for a, b in sorted(reply.first_spans(reply.runs(2), 2))]
    return [[ABSENT, words[1], "\x07", words[0]], [words[0], ABSENT, words[1]]] if len(words) == 2 else []


def two_in_one_token(reply: StopSource) -> list[Stops]:
    """The later one is first in the list."""
    text = reply.text
    pairs = [
        [text[b - 2 : b], text[a - 1 : b - 2]]
        for a, b in reply.runs(1)
        if b - a > 2 and text.find(text[b - 2 : b]) == b - 2 and text.find(text[a - 1 : b - 2]) == a - 1
    ]
    return list(reply.rng.sample(pairs, min(2, len(pairs))))


def after_a_partial_match(reply: StopSource) -> list[Stops]:
    """The stop string begins inside a partial match of itself, or holds its own first character at a token's end."""
    text, ends = reply.text, reply.edges[1:-1]
    doubled = [(found.start() + len(found[1]), found.end() + 2) for found in re.finditer(r"(?s)(.+)\1", text)]
    recurring = [(a - 1, b + 2) for a, b in combinations(ends, 2) if text[a - 1] == text[b - 1]]
    return reply.stops(doubled) + reply.stops(recurring)


def beside_a_near_miss(reply: StopSource) -> list[Stops]:
    """Another stop string is partly matched at the same time: for a shorter stretch, or from earlier on."""
    text, found = reply.text, list[Stops]()
    for start, end in reply.first_spans(reply.runs(3)):
        middle = next(edge for edge in reply.edges if edge > start)
        found += [[text[middle - 1 : middle] + ABSENT, text[start:end]], [text[1:end] + ABSENT, text[middle:end]]]
    return found


def around_a_wide_character(reply: StopSource) -> list[Stops]:
    """The stop string is a character of several bytes, ends or begins with one, or follows one."""
    if not (characters := wide_characters(reply.text)):
        return []
    at = reply.text.find(reply.rng.choice(characters))
    spans = (at, at + 1), (at - 2, at + 1), (at, at + 3), (at + 2, at + 5)
    return [stops for span in spans for stops in reply.stops([span])] + [[reply.text[at] + ABSENT]]


def near_miss(reply: StopSource) -> list[Stops]:
    spans = reply.first_spans(reply.runs(1)[:-1]) + reply.first_spans(reply.runs(3)[:-1])
    return [[reply.text[start:end] + ABSENT] for start, end in spans]


def held_to_the_end(reply: StopSource) -> list[Stops]:
    """The reply ends while its last character, its last word or all of it may still become a stop string."""
    starts = dict.fromkeys([len(reply.text) - 1, reply.edges[-2], 0]) if reply.text else {}
    return [[reply.text[start:] + ABSENT] for start in starts]


def only_as_a_pattern(reply: StopSource) -> list[Stops]:
    """These match only if letter case or spaces are ignored, or if they are read as regular expressions."""
    words = re.findall(r"[A-Za-z]{3,}", reply.text)
    if not words:
        return []
    word = reply.rng.choice(words)
    return [[word.swapcase(), f"{word[0]}.{word[2:]}", f"  {word}\t", f"({word}"], f"{ABSENT}{word}"]


def in_the_prompt(reply: StopSource) -> list[Stops]:
    """One is in the prompt, and one begins in the prompt and ends in the reply."""
    return [[reply.prompt[-12:], reply.prompt[:12], reply.prompt[-4:] + reply.text[:4]]] if reply.text else []


MATCHING: dict[str, Callable[[StopSource], list[Stops]]] = {
    "word": one_word,
    "inside-a-token": inside_a_token,
    "across-tokens": across_tokens,
    "across-many-tokens": across_many_tokens,
    "at-the-start": at_the_start,
    "at-the-limit": at_the_end,
    "with-spaces": with_spaces,
    "several": several,
    "two-in-one-token": two_in_one_token,
    "after-a-partial-match": after_a_partial_match,
    "beside-a-near-miss": beside_a_near_miss,
}
NOT_MATCHING: dict[str, Callable[[StopSource], list[Stops]]] = {
    "near-miss": near_miss,
    "held-at-the-limit": held_to_the_end,
    "only-as-a-pattern": only_as_a_pattern,
    "in-the-prompt": in_the_prompt,
}
