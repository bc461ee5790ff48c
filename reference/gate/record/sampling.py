"""Takes one sample from a running server: a cold request, and then the same chat with one more turn."""

import asyncio
import json
from http import HTTPStatus
from typing import Any, NamedTuple

from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.gate.checks.timing import is_burst
from servecheck.reference.gate.record.readings import Reading, monitoring
from servecheck.reference.openai.blocking import BlockingClient
from servecheck.reference.openai.caching import CacheDiscovery, HitCounter
from servecheck.reference.openai.client import CHAT, Client, Model, connect
from servecheck.reference.openai.discovery import Discovery
from servecheck.reference.openai.reply import Reply, Usage


class TokenLimit(NamedTuple):
    tokens: int
    field: str = "max_tokens"


class NeedsOtherLimitField(Exception):
    """The server wants the limit in another field. Finding that out has warmed its cache, so start the sample anew."""

    def __init__(self, limit: TokenLimit) -> None:
        self.limit = limit


class Exchange(NamedTuple):
    request: dict[str, Any]
    reply: Reply
    usage: Usage
    counter: tuple[HitCounter, HitCounter] | None
    """The server's count of cached tokens before and after the request, if its usage gives none."""

    @property
    def cached_tokens(self) -> int | None:
        return self.counter[1].tokens - self.counter[0].tokens if self.counter else self.usage.cached_tokens

    @property
    def first_token_seconds(self) -> float:
        return (self.reply.first_token or self.reply.ended) - self.reply.sent

    @property
    def came_at_once(self) -> bool:
        return is_burst(self.reply.visible_events, self.reply.last_token - (self.reply.first_token or 0))


class RecordedSample(NamedTuple):
    model: Model
    cold: Exchange
    prefix: Exchange
    monitor: list[Reading]


async def take(
    url: str, name: str | None, prompt: str, extension: str, limit: TokenLimit, timeout: float
) -> RecordedSample:
    async with connect(url, timeout) as client:
        model = await client.model(name)
        if not model.name:
            raise UsageError(f"{client.url} lists no model; name it with --model")
        chat = _Chat(client, model, Discovery(BlockingClient(url, model.name, timeout)), limit)
        turns = [{"role": "user", "content": prompt}]
        with monitoring() as rows:
            cold = await chat.exchange(turns, "cold request")
            answer = {"role": "assistant", "content": "".join(cold.reply.pieces)}
            turns = [*turns, answer, {"role": "user", "content": extension}]
            prefix = await chat.exchange(turns, "extension")
    if prefix.cached_tokens:
        return RecordedSample(model, cold, prefix, rows)
    cause = "the server found none of the extension's tokens cached"
    advice = "Is its prefix cache on, and is the prompt longer than one of its blocks?"
    if prefix.cached_tokens is None:
        cause = "the server gives no cached tokens in its usage or in /metrics"
        advice = await asyncio.to_thread(lambda: chat.cache.advice)
    before, after = (1000 * each.first_token_seconds for each in (cold, prefix))
    times = f"In this one sample, the first token came after {before:.1f} ms cold, and {after:.1f} ms for the extension"
    raise InputError(f"{cause}, so no bundle can show a cache hit. {times}. {advice[:1].upper()}{advice[1:]}".strip())


class _Chat:
    """Sends the two requests of a sample. It probes the server only after a refusal, since a probe warms the cache."""

    def __init__(self, client: Client, model: Model, discovery: Discovery, limit: TokenLimit) -> None:
        self._client, self._model, self._discovery, self._limit = client, model, discovery, limit
        self.cache = CacheDiscovery(discovery)

    async def exchange(self, turns: list[dict[str, str]], what: str) -> Exchange:
        limit = self._limit
        request = {"model": self._model.name, "messages": turns, limit.field: limit.tokens, "temperature": 0}
        request |= {"stream": True, "stream_options": {"include_usage": True}}
        before = await asyncio.to_thread(self.cache.counter)
        reply = Reply(limit.tokens, turns[0]["content"], keep_stream=True)
        await self._client.stream(CHAT, json.dumps(request).encode(), reply)
        if is_refused := reply.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
            field = await asyncio.to_thread(lambda: self._discovery.chat.limit_field)
            if field != limit.field:
                raise NeedsOtherLimitField(limit._replace(field=field))
        if mistake := self._client.misdirected(reply, CHAT, self._model):
            raise mistake
        if not reply.usage:
            raise (UsageError if is_refused else InputError)(f"the {what} failed: {reply.flaw}")
        if reply.first_token is None:
            raise InputError(f"the answer to the {what} has no text, so there is no first token to time")
        after = await asyncio.to_thread(self.cache.counter) if before and reply.usage.cached_tokens is None else None
        return Exchange(request, reply, reply.usage, (before, after) if before and after else None)
