"""One choice of one request, from its prompt to its last token."""

import asyncio
from typing import NamedTuple

import numpy as np

from servecheck.reference.server.model import Array
from servecheck.reference.server.requests import Request
from servecheck.reference.server.sampling import Sampler
from servecheck.reference.server.text import ReplyText
from servecheck.reference.server.tokenizer import END


class Scored(NamedTuple):
    """A token with its raw logprob, and the likeliest candidates for its position."""

    token: int
    logprob: float | None
    """None for a prompt's first token, and where no logprobs were asked for."""
    top: list[tuple[int, float]]


class Update(NamedTuple):
    """What a choice has added to the response."""

    choice: int
    text: str
    tokens: list[Scored]
    finish_reason: str | None


def scored(token: int, logits: Array, candidates: int | None) -> Scored:
    if candidates is None:
        return Scored(token, None, [])
    shifted = logits.astype(np.float64) - logits.max()
    logprobs = (shifted - np.log(np.exp(shifted).sum())).round(6)
    top = np.argsort(-shifted)[:candidates]
    return Scored(token, float(logprobs[token]), list(zip(top.tolist(), logprobs[top].tolist(), strict=True)))


class Sequence:
    def __init__(self, request: Request, choice: int, updates: asyncio.Queue[Update]) -> None:
        self.request, self.choice, self.updates = request, choice, updates
        self.sampler, self.reply = Sampler(request, choice), ReplyText(request.stop)
        self.tokens = list(request.prompt)
        self.blocks: list[int] = []
        self.keys: list[bytes] = []
        """The prefix cache's keys of the blocks that are full."""
        self.computed = 0
        """How many tokens have their keys and values in the blocks."""
        self.cached: int | None = None
        """How many prompt tokens the prefix cache supplied when the sequence was first admitted."""
        self.prompt_scores = [Scored(request.prompt[0], None, [])]
        self.finish_reason: str | None = None
        self._unreported: list[Scored] = []

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def lacks_prompt_scores(self) -> bool:
        return self.request.echo and len(self.prompt_scores) < len(self.request.prompt)

    def score_prompt(self, start: int, logits: Array) -> None:
        """Takes the logits after the tokens from `start` on, and scores the prompt tokens that follow those."""
        for position in range(len(self.prompt_scores), min(start + len(logits) + 1, len(self.request.prompt))):
            self.prompt_scores.append(scored(self.tokens[position], logits[position - start - 1], self.request.top))

    def append(self, token: int, logits: Array) -> None:
        request = self.request
        self.tokens.append(token)
        self._unreported.append(scored(token, logits, request.top))
        found_stop = self.reply.add(token, may_stop=self.generated >= request.min_tokens)
        ended = token == END and not request.ignore_eos  # the end token is counted and scored, but has no text
        if found_stop or ended:
            self.finish_reason = "stop"
        elif self.generated >= request.max_tokens:
            self.finish_reason = "length"

    def report(self) -> None:
        text = self.reply.take(finished=self.finish_reason is not None)
        self.updates.put_nowait(Update(self.choice, text, self._unreported, self.finish_reason))
        self._unreported = []
