"""The JSON of a response, whole or as the events of a stream."""

import time
import uuid
from itertools import accumulate
from typing import Any

from servecheck.reference.server.requests import Request
from servecheck.reference.server.sequence import Scored, Sequence, Update
from servecheck.reference.server.tokenizer import PIECES, VOCAB_SIZE, label, text_bytes

Json = dict[str, Any]
_LABELS = [label(token) for token in range(VOCAB_SIZE)]


class Response:
    def __init__(self, request: Request, sequences: list[Sequence]) -> None:
        self._request, self._sequences = request, sequences
        kind = "text_completion"
        if request.chat:
            kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._envelope = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": request.model,
        }
        self._offsets: dict[int, int] = {}
        """For each choice that has begun, the length of its tokens' text so far."""

    def whole(self, updates: list[Update]) -> Json:
        choices = []
        for index in range(self._request.n):
            own = [update for update in updates if update.choice == index]
            text, tokens = "".join(each.text for each in own), [token for each in own for token in each.tokens]
            choices.append(self._choice(Update(index, text, tokens, own[-1].finish_reason)))
        return self._envelope | {"choices": choices, "usage": self._usage()}

    def event(self, update: Update) -> Json:
        return self._envelope | {"choices": [self._choice(update)]}

    def usage_event(self) -> Json:
        return self._envelope | {"choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        prompt_tokens = len(self._request.prompt)
        completion_tokens = sum(sequence.generated for sequence in self._sequences)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._sequences[0].cached},
        }

    def _choice(self, update: Update) -> Json:
        request, (index, text, tokens, finish_reason) = self._request, update
        is_first = index not in self._offsets
        self._offsets.setdefault(index, 0)
        choice: Json = {"index": index, "logprobs": None, "finish_reason": finish_reason}
        if request.token_ids:
            choice["token_ids"] = [each.token for each in tokens]
        if request.echo and is_first:
            text = b"".join(map(text_bytes, request.prompt)).decode(errors="replace") + text
            tokens = self._sequences[index].prompt_scores + tokens
        if request.top is not None:
            choice["logprobs"] = _chat_logprobs(tokens) if request.chat else self._completion_logprobs(index, tokens)
        if not request.chat:
            return choice | {"text": text}
        message = {"role": "assistant", "content": text} if is_first else {"content": text}
        return choice | {"delta" if request.stream else "message": message}

    def _completion_logprobs(self, index: int, tokens: list[Scored]) -> Json:
        """Parallel lists. The candidates of a position always include the token that stands there."""
        lengths = (_characters_begun(each.token) for each in tokens)
        *offsets, self._offsets[index] = accumulate(lengths, initial=self._offsets[index])
        return {
            "tokens": [_LABELS[each.token] for each in tokens],
            "token_logprobs": [each.logprob for each in tokens],
            "top_logprobs": [
                None if logprob is None else {_LABELS[other]: value for other, value in [*top, (token, logprob)]}
                for token, logprob, top in tokens
            ],
            "text_offset": offsets,
        }


def _characters_begun(token: int) -> int:
    """In UTF-8, every byte begins a character unless its first bits are 10."""
    return sum(byte >> 6 != 0b10 for byte in text_bytes(token))


def _chat_logprobs(tokens: list[Scored]) -> Json:
    def entry(token: int, logprob: float | None) -> Json:
        return {"token": _LABELS[token], "logprob": logprob, "bytes": list(PIECES[token])}

    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*candidate) for candidate in top]}
        for token, logprob, top in tokens
    ]
    return {"content": content}
