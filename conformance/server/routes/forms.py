"""Writes prompts of an exact length without a tokenizer: as token ids, as text, or as the messages of a chat."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from servecheck.conformance.server.routes.distance import is_plain
from servecheck.reference.openai.discovery import Endpoint
from servecheck.reference.openai.request import Prompt, Request
from servecheck.reference.server.tokenizer import WORDS

Piece = str | int
"""One token of a prompt: a word with its leading space, or an id."""
CANDIDATES = 10
"""How many candidates of each token are compared. Averaging over them steadies the measure of a difference."""
_MOST_ADDED_TOKENS = 2
"""A server may add a start token and a space to a raw prompt. More means that it applies a chat template."""
_WORDS_IN_A_GROUP = 12
_ENOUGH_PIECES = 30
_SAMPLED_REPLIES, _SAMPLED_TOKENS = 4, 24


class Form:
    """One way to write prompts for one endpoint."""

    def __init__(self, endpoint: Endpoint, as_ids: bool) -> None:
        self.endpoint, self.chat = endpoint, endpoint.chat
        self._ids = self._sampled_ids() if as_ids else []
        self.as_ids = len(self._ids) >= _ENOUGH_PIECES

    @cached_property
    def pieces(self) -> Sequence[Piece]:
        """The tokens from which prompts are drawn."""
        if self.as_ids:
            return self._ids
        groups = (WORDS[start : start + _WORDS_IN_A_GROUP] for start in range(0, len(WORDS), _WORDS_IN_A_GROUP))
        single = list(chain.from_iterable(map(self._single_tokens, groups)))
        return [f" {word}" for word in (single if len(single) >= _ENOUGH_PIECES else WORDS)]

    @cached_property
    def added_tokens(self) -> int:
        """How many tokens the server puts around a prompt."""
        return max(0, self._count(self._ids[:1] if self.as_ids else " the") - 1)

    @property
    def is_raw(self) -> bool:
        """Whether the model goes on right after the prompt's last token, with no template in between."""
        return not self.chat and self.added_tokens <= _MOST_ADDED_TOKENS

    @property
    def can_continue(self) -> bool:
        """Whether a reply can be sent back as part of a prompt, token for token."""
        return self.is_raw and (self.as_ids or self.has_logprobs)

    @cached_property
    def has_logprobs(self) -> bool:
        """Whether greedy answers list real candidates. Some servers list only the chosen token, with probability 1."""
        if (self.endpoint.logprobs or 0) < 2:
            return False
        tokens = self.endpoint.probe(logprobs=2, max_tokens=4).first.tokens
        return any(len(token.top) > 1 and max(token.top.values()) < 0 for token in tokens)

    @cached_property
    def usual_fields(self) -> dict[str, Any]:
        """The fields of a request whose answer is to be compared with another."""
        return {
            "logprobs": min(CANDIDATES, self.endpoint.logprobs or 0) if self.has_logprobs else None,
            "token_ids": self.as_ids and bool(self.endpoint.token_ids),
            "ignore_eos": self.endpoint.accepts(ignore_eos=True),
        }

    @cached_property
    def takes_salt(self) -> bool:
        return self.endpoint.accepts(cache_salt="servecheck")

    def cold(self, request: Request, salt: str) -> Request:
        """The request with every field that may keep it from the prefix cache. A server ignores those that it lacks."""
        extra = {**request.extra, "cache_prompt": False} if self.endpoint.accepts(cache_prompt=False) else request.extra
        return request.but(salt=salt if self.takes_salt else None, extra=extra)

    def prompt(self, turns: Sequence[tuple[str, Sequence[Piece]]]) -> Prompt:
        """Build a prompt from pairs of a chat role and that message's tokens."""
        if self.chat:
            messages = [{"role": role, "content": "".join(map(str, pieces))} for role, pieces in turns if pieces]
            return messages if self._takes_system else [each for each in messages if each["role"] != "system"]
        pieces = [piece for _, pieces in turns for piece in pieces]
        if self.is_raw:  # the start token takes the place of the first word, so that lengths and positions stay exact
            pieces = pieces[self.added_tokens :] or pieces[-1:]
        return [int(piece) for piece in pieces] if self.as_ids else "".join(map(str, pieces))

    @cached_property
    def _takes_system(self) -> bool:
        return self.endpoint.probe([{"role": role, "content": "Go."} for role in ("system", "user")], max_tokens=1).ok

    def _count(self, prompt: Prompt) -> int:
        usage = self.endpoint.probe(prompt, max_tokens=1).usage
        return usage.prompt_tokens if usage else 0

    def _single_tokens(self, words: Sequence[str]) -> list[str]:
        """The words that are one token each, by the server's own count. A group that has more is split in two."""
        surplus = self._count(" the " + " ".join(words)) - self.added_tokens - 1 - len(words)
        if surplus <= 0:
            return list(words)
        if surplus >= len(words) / 2:
            return []
        return self._single_tokens(words[: len(words) // 2]) + self._single_tokens(words[len(words) // 2 :])

    def _sampled_ids(self) -> list[int]:
        """Ids that the model has written itself. They are valid whatever the size of its vocabulary."""
        endpoint, found = self.endpoint, set[int]()
        if not endpoint.id_prompts:
            return []
        with_ids, logprobs = bool(endpoint.token_ids), None if endpoint.logprobs is None else 1
        for _ in range(_SAMPLED_REPLIES):
            choice = endpoint.probe(
                max_tokens=_SAMPLED_TOKENS, temperature=1.5, token_ids=with_ids, logprobs=logprobs
            ).first
            if len(choice.tokens) == len(choice.token_ids):
                pairs = zip(choice.token_ids, choice.tokens, strict=True)
                found.update(token_id for token_id, token in pairs if is_plain(token.label))
            else:
                found.update(choice.token_ids[:-1])  # the last may be an end token
        return sorted(token_id for token_id in found if type(token_id) is int)
