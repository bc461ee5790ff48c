"""How far apart two answers are, position by position."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from servecheck.reference.openai.answer import Answer, Choice
from servecheck.reference.openai.tokens import Token

MISMATCH = 10.0
"""The gap of a difference that no rounding explains. It is also the largest gap."""
LOWEST_LOGPROB = -60.0
"""Below this, servers report placeholders such as -9999."""
_NOT_PLAIN = re.compile(r"bytes:.*|<.+>|\[[A-Z_/]+\]", re.DOTALL)
_WORD = re.compile(r"\s*\w+|\s*.", re.DOTALL)


def is_plain(label: str) -> bool:
    """Whether a token is ordinary ASCII text. Servers differ in how they name the others, and may leave them out."""
    return bool(label) and label.isascii() and not _NOT_PLAIN.fullmatch(label)


class Reading(NamedTuple):
    """The tokens of a choice, as far as they can be compared."""

    choice: Choice
    tokens: list[Token]
    is_whole: bool
    """False if the server has left tokens out of its list. Then the reading ends before the first gap."""


def read(answer: Answer, choice: Choice, with_logprobs: bool) -> Reading:
    """Without logprobs, token ids or else words stand in for the tokens."""
    limit = answer.request.max_tokens
    if not with_logprobs or not choice.tokens:
        labels = list(map(str, choice.token_ids[:limit])) or _WORD.findall(choice.reasoning + choice.text)
        return Reading(choice, [Token(label, None, {}) for label in labels], True)
    tokens = choice.tokens[:limit]
    counted = answer.usage.completion_tokens if answer.usage and answer.request.n == 1 else limit
    plain = next((at for at, token in enumerate(tokens) if not is_plain(token.label)), len(tokens))
    if answer.request.stops and len(tokens) != counted:
        # Ollama lists no token for which it has held back all the text, as the possible start of a stop string.
        spelled = itertools.accumulate(token.label for token in tokens)
        return Reading(choice, tokens[: len(list(itertools.takewhile(choice.text.startswith, spelled)))], False)
    if len(tokens) in (limit, counted) or (plain == len(tokens) and choice.finish_reason == "stop"):
        return Reading(choice, tokens, True)
    # A missing token is part of a character, and so comes right before one that is not plain; or its place is unknown.
    return Reading(choice, tokens[: plain if plain < len(tokens) else 1], False)


def gaps(one: Reading, other: Reading, *, greedy: bool, same_limit: bool) -> list[float]:
    """The gap at each position up to the first other token. After that, two replies may differ freely."""
    found = []
    for mine, theirs in zip(one.tokens, other.tokens, strict=False):
        found.append(gap(mine, theirs, greedy=greedy))
        if mine.label != theirs.label:
            return found
    if greedy and same_limit and one.is_whole and other.is_whole and (ending := _ending_gap(one, other)):
        found[-1:] = [max([ending, *found[-1:]])]
    return found


def gap(one: Token, other: Token, *, greedy: bool) -> float:
    """How much two positions with the same tokens before them differ, in nats.

    It is the root mean square of the differences between their candidates' logprobs. If greedy decoding chose different
    tokens, it is at least how far the logprobs had to move for that. With no logprobs, other tokens have the gap 1.
    """
    mine, theirs = _candidates(one), _candidates(other)
    flipped = greedy and one.label != other.label
    if len(mine) < 2 or len(theirs) < 2:
        if not flipped:
            return 0.0
        known = max(mine, theirs, key=len)
        return abs(_lead(known, one.label, other.label)) / 2 if len(known) > 1 else 1.0
    if max(len(mine), len(theirs)) > 1.5 * min(len(one.top), len(other.top)) + 1:
        return MISMATCH  # another number of candidates than was asked for
    # A candidate that only one side lists has moved at least as far as it lies above the other side's last one.
    moves = [value - theirs[label] for label, value in mine.items() if label in theirs]
    for listed, unlisted in (mine, theirs), (theirs, mine):
        moves += [max(0, value - min(unlisted.values())) for label, value in listed.items() if label not in unlisted]
    size = math.sqrt(sum(move * move for move in moves) / len(moves))
    if flipped:
        leads = _lead(mine, one.label, other.label), _lead(theirs, other.label, one.label)
        # A negative lead means that an answer has picked the token that its own logprobs rank lower.
        size = max(size, abs(sum(leads)) / 2, -min(leads))
    return min(size, MISMATCH)


def mean_gap(found: Sequence[float]) -> float:
    """The root mean square, or 0 for no gaps."""
    return math.sqrt(sum(each * each for each in found) / len(found)) if found else 0.0


def _candidates(token: Token) -> dict[str, float]:
    """Leaves out an empty label and the replacement character, which several tokens may share.

    It also leaves out the token itself if it comes last: servers append it there however unlikely it is.
    """
    listed = list(token.top.items())
    if len(listed) > 2 and listed[-1][0] == token.label:
        listed.pop()
    return {label: value for label, value in listed if value > LOWEST_LOGPROB and label and "\ufffd" not in label}


def _lead(candidates: dict[str, float], first: str, second: str) -> float:
    """How much likelier the first token is. One that is not listed counts as the last candidate if it is plain."""
    if any(label not in candidates and not is_plain(label) for label in (first, second)):
        return 0.0
    last = min(candidates.values())
    return candidates.get(first, last) - candidates.get(second, last)


def _ending_gap(one: Reading, other: Reading) -> float:
    """For two replies whose tokens agree as far as the shorter one goes."""
    shorter, longer = sorted((one.tokens, other.tokens), key=len)
    if len(shorter) == len(longer):
        if len(one.choice.tokens) != len(other.choice.tokens):
            return 0.0  # one of them exceeds its limit, which another rule reports
        is_same = (one.choice.text, one.choice.finish_reason) == (other.choice.text, other.choice.finish_reason)
        return 0.0 if is_same else MISMATCH
    # The shorter one may have ended with an end token that the server does not list, and that was nearly as likely.
    if not (top := longer[len(shorter)].top):
        return 1.0
    leads = [max(top.values()) - value for label, value in top.items() if not is_plain(label)]
    return min([MISMATCH, *leads]) / 2
