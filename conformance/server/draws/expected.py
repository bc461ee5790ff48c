"""From the logprobs of one position and the settings of its request, to what a correct sampler may draw there.

A server lists only its likeliest candidates, and engines apply temperature, top_k and top_p in different orders. So
this gives two bounds: the candidates that every order keeps, and those beyond which none keeps any.
"""

import math
from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import NamedTuple

from servecheck.conformance.server.routes.distance import LOWEST_LOGPROB, is_plain
from servecheck.reference.openai.request import Request
from servecheck.reference.openai.tokens import Token

TIE = 0.02
"""Logprobs that are this close may be ranked either way. It also allows for logprobs with only two decimals."""
_MASS_ERROR = 0.02
"""The relative error that is allowed in the sum that top_p is compared with."""


class Reporting(NamedTuple):
    """What a server's logprobs mean."""

    candidates: int
    are_scaled: bool
    """Whether the temperature has been applied to them, as in SGLang."""
    are_filtered: bool
    """Whether top_k and top_p have been applied to them, as in TGI."""
    honours_top_k: bool
    """If not, the server may apply a top_k of its own, which is taken to be no smaller than `candidates`."""


class Expected(NamedTuple):
    labels: list[str]
    """The ordinary-text candidates that may be drawn in whatever order the settings are applied, the likeliest first.

    The statistical tests use only the draws that picked one of these.
    """
    probabilities: list[float]
    """Their chances, given that one of them is drawn. These depend neither on the order nor on unlisted tokens."""
    ends_at_the_cut: bool
    """Whether the last of `labels` is the last token that top_k or top_p keeps."""
    lowest_by_top_k: float
    lowest_by_top_p: float
    """No token below these logprobs may be drawn. -inf where that cannot be told."""
    lowest_listed: float
    unlisted: float
    """The chance of a token below `lowest_listed`, or 0 where that cannot be told."""


def expected(token: Token, request: Request, reporting: Reporting) -> Expected | None:
    """None for a position whose list cannot be used. What is returned does not depend on which token was drawn."""
    ranked = [(label, value) for label, value in token.top.items() if value > LOWEST_LOGPROB]
    is_complete = len(ranked) < len(token.top) or (reporting.are_filtered and len(ranked) < reporting.candidates)
    if not ranked or (len(token.top) < reporting.candidates and not is_complete):
        return None  # tokens with the same text have been merged, so the ranks and the mass are off
    if not is_complete:
        # Some servers add the drawn token to the list, or prefer it in a tie. Above the last place that cannot happen.
        last = ranked[reporting.candidates - 1][1]
        ranked = [(label, value) for label, value in ranked if value > last]
    if not ranked:
        return None
    logprobs, temperature = [value for _, value in ranked], request.temperature or 1
    # The powers to which the listed probabilities are raised to give those with the temperature, and those without.
    with_temperature, without = (1, temperature) if reporting.are_scaled else (1 / temperature, 1)
    top_k = (request.top_k or 0) if request.temperature else 1
    top_p = 1 if reporting.are_filtered or not request.temperature else request.top_p or 1
    by_top_k = (top_k, top_k) if top_k > 0 else (len(ranked), math.inf)
    bounds = [_top_p_bounds(logprobs, power, top_p, top_k, reporting) for power in (with_temperature, without)]
    by_top_p = min(least for least, _ in bounds), max(most for _, most in bounds)
    sure = min(by_top_k[0], by_top_p[0])
    is_cut = sure < len(ranked)
    kept = [pair for pair in ranked if not is_cut or pair[1] > logprobs[sure] + TIE]
    if (top_k > 0 or top_p < 1) and any(_is_special(label) for label, _ in ranked[: sure + 1]):
        return None  # an engine may suppress a special token before it cuts, which moves the cut
    weights = {label: math.exp((value - logprobs[0]) * with_temperature) for label, value in kept if is_plain(label)}
    total = sum(weights.values())
    is_unshaped = with_temperature == 1 and top_k <= 0 and top_p == 1 and reporting.honours_top_k
    return Expected(
        labels=list(weights) if total else [],
        probabilities=[weight / total for weight in weights.values()] if total else [],
        ends_at_the_cut=is_cut and len(kept) == sure and kept[-1][0] in weights,
        lowest_by_top_k=logprobs[top_k - 1] - TIE if 0 < top_k <= len(ranked) else -math.inf,
        lowest_by_top_p=logprobs[int(by_top_p[1]) - 1] - TIE if by_top_p[1] <= len(ranked) else -math.inf,
        lowest_listed=logprobs[-1],
        unlisted=max(0, 1 - _MASS_ERROR - sum(map(math.exp, logprobs))) if is_unshaped else 0,
    )


def _is_special(label: str) -> bool:
    return label.isascii() and not is_plain(label) and not label.startswith("bytes:")


def _top_p_bounds(
    logprobs: list[float], power: float, top_p: float, top_k: int, reporting: Reporting
) -> tuple[int, float]:
    """The fewest and the most tokens that top_p keeps when it is applied to the probabilities raised to `power`."""
    if top_p >= 1:
        return len(logprobs), math.inf
    cumulative = list(accumulate(math.exp((value - logprobs[0]) * power) for value in logprobs))
    # No unlisted token is likelier than the last listed one. That bounds their weight, unless the power flattens them.
    unlisted = max(0, 1 - sum(map(math.exp, logprobs))) / math.exp(logprobs[0])
    most = cumulative[-1] + unlisted * math.exp((logprobs[-1] - logprobs[0]) * (power - 1)) if power >= 1 else math.inf
    if 0 < top_k <= len(logprobs):  # top_k may come first, and leave less weight in all
        least = cumulative[top_k - 1]
    else:
        least = most if power == 1 and top_k <= 0 and reporting.honours_top_k else cumulative[-1]
    fewest = bisect_left(cumulative, top_p * least * (1 - _MASS_ERROR)) + 1
    return min(fewest, len(logprobs)), bisect_right(cumulative, top_p * most * (1 + _MASS_ERROR)) + 1
