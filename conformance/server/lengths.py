"""Prompts with a chosen number of tokens, made without a tokenizer."""

import math

from servecheck.conformance.cases import undecided
from servecheck.conformance.server.session import ServerSession
from servecheck.reference.openai.blocking import PROMPT_TOKEN_COST
from servecheck.reference.openai.discovery import Endpoint

FILLER = " the"
_FEW, _MORE = 4, 36


class SizedPrompts:
    """Prompts that share a new opening and then repeat one word. Two short ones show how the server counts them."""

    def __init__(self, server: ServerSession, endpoint: Endpoint) -> None:
        self._opening = server.words(4)
        few, more = (prompt_tokens(server, endpoint, self._opening + FILLER * count) for count in (_FEW, _MORE))
        self.step = (more - few) / (_MORE - _FEW)
        """How many tokens each further word adds."""
        if self.step < 1 or not self.step.is_integer():
            undecided(f"{_MORE - _FEW} more words added {more - few} prompt tokens, so lengths cannot be chosen")
        self._base = few - _FEW * self.step

    def at_least(self, tokens: int) -> tuple[str, int]:
        """The shortest such prompt with so many tokens or more, and its exact number of tokens."""
        words = max(1, math.ceil((tokens - self._base) / self.step))
        return self._opening + FILLER * words, int(self._base + words * self.step)

    def at_most(self, tokens: int) -> tuple[str, int]:
        return self.at_least(tokens - int(self.step) + 1)


def prompt_tokens(server: ServerSession, endpoint: Endpoint, prompt: str) -> int:
    """How many tokens the server counts in a prompt. This puts the prompt into its cache."""
    usage = server.ask(endpoint.request(prompt, max_tokens=1)).usage
    if not usage:
        undecided("the server gives no usage")
    return usage.prompt_tokens


def seconds_to_read(server: ServerSession, tokens: int) -> float:
    """A rough forecast from the server's speed so far."""
    return server.target.client.seconds_per_token * PROMPT_TOKEN_COST * tokens
