"""Takes one sample from a running server: a cold request, and then the same chat with one more turn."""

import json
from http import HTTPStatus
from typing import Any, NamedTuple

from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.gate.checks.timing import is_burst
from servecheck.reference.gate.record.readings import Reading, monitoring
from servecheck.reference.openai.client import CHAT, Client, Model, connect
from servecheck.reference.openai.reply import Reply, Usage


class Exchange(NamedTuple):
    request: dict[str, Any]
    reply: Reply
    usage: Usage

    @property
    def came_at_once(self) -> bool:
        return is_burst(self.reply.visible_events, self.reply.last_token - (self.reply.first_token or 0))


class RecordedSample(NamedTuple):
    model: Model
    cold: Exchange
    prefix: Exchange
    monitor: list[Reading]


async def take(
    url: str, name: str | None, prompt: str, extension: str, max_tokens: int, timeout: float
) -> RecordedSample:
    async with connect(url, timeout) as client:
        model = await client.model(name)
        if not model.name:
            raise UsageError(f"{client.url} lists no model; name it with --model")
        turns = [{"role": "user", "content": prompt}]
        with monitoring() as rows:
            cold = await _exchange(client, model, turns, max_tokens, "cold request")
            answer = {"role": "assistant", "content": "".join(cold.reply.pieces)}
            turns = [*turns, answer, {"role": "user", "content": extension}]
            prefix = await _exchange(client, model, turns, max_tokens, "extension")
    if prefix.usage.cached_tokens is None:
        advice = "vLLM needs --enable-prompt-tokens-details, and SGLang --enable-cache-report"
        raise InputError(f"the server's usage gives no cached tokens, so nothing shows a cache hit; {advice}")
    if not prefix.usage.cached_tokens:
        advice = "is its prefix cache on, and is the prompt longer than one of its blocks?"
        raise InputError(f"the server found none of the extension's tokens cached; {advice}")
    return RecordedSample(model, cold, prefix, rows)


async def _exchange(client: Client, model: Model, turns: list[dict[str, str]], max_tokens: int, what: str) -> Exchange:
    request = {"model": model.name, "messages": turns, "max_tokens": max_tokens, "temperature": 0}
    request |= {"stream": True, "stream_options": {"include_usage": True}}
    reply = Reply(max_tokens, turns[0]["content"], keep_stream=True)
    await client.stream(CHAT, json.dumps(request).encode(), reply)
    if mistake := client.misdirected(reply, CHAT, model):
        raise mistake
    if not reply.usage:
        error = UsageError if reply.status == HTTPStatus.BAD_REQUEST else InputError
        raise error(f"the {what} failed: {reply.flaw}")
    if reply.first_token is None:
        raise InputError(f"the answer to the {what} has no text, so there is no first token to time")
    return Exchange(request, reply, reply.usage)
