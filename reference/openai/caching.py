"""Finds out whether a server has a prefix cache, where it reports hits, and how large the cache's blocks are."""

import math
import re
import secrets
from functools import cached_property
from typing import NamedTuple

from servecheck.reference.openai.client import Unreachable
from servecheck.reference.openai.discovery import Discovery, Support
from servecheck.reference.openai.prompts import random_words

HIT_COUNTERS = (
    "servecheck:cached_tokens_total",
    "vllm:prompt_tokens_cached_total",
    "vllm:prefix_cache_hits_total",
    "sglang:cached_tokens_total",
    "llamacpp:prompt_tokens_cached_total",
    "trtllm_prompt_cached_tokens_total",
)
"""Prometheus counters of the prompt tokens that came from the cache."""
PROMPT_SIZES = (300, 1200)
"""The first holds two blocks of 128 tokens. The second is tried only if that finds no hit."""
_SMALLEST_USUAL_BLOCK = 8
"""A block size above 1 and below this is rare, so further probes check that it is not a chance common factor."""
_MOST_WORDS_DROPPED = 29
"""Those further probes leave out 3, 4, 5 ... words, up to this many."""
_SAMPLE = re.compile(r"^([\w:]+)(\{.*\})?[ \t]+([\d.eE+]+)", re.MULTILINE)
_MODEL_LABEL = re.compile(r'[{,]model_name="([^"]*)"')
_BLOCK_SIZE = re.compile(r'^vllm:cache_config_info\{(?:.*,)?block_size="([1-9]\d{0,8})"', re.MULTILINE)
_ADVICE = {
    "vLLM": "start vLLM with --enable-prompt-tokens-details",
    "SGLang": "start SGLang with --enable-cache-report",
}


class HitCounter(NamedTuple):
    name: str
    tokens: int
    """The cached prompt tokens of all requests since the server started, other clients' too."""


class CacheDiscovery:
    """Like `Discovery`, each property sends its requests when it is first read. All prompts are new."""

    def __init__(self, server: Discovery) -> None:
        self._server = server

    @cached_property
    def _metrics_path(self) -> str:
        """TensorRT-LLM has JSON at `/metrics`, and its Prometheus counters elsewhere."""
        text = self._server.client.get("/metrics")
        return "/prometheus/metrics" if text.startswith(("[", "{")) else "/metrics" if text else ""

    def _metrics(self) -> str:
        return self._server.client.get(self._metrics_path) if self._metrics_path else ""

    def counter(self) -> HitCounter | None:
        """Reads the server's count of cached tokens now, if it has one. This sends no prompt."""
        try:
            samples = [each for each in _SAMPLE.findall(self._metrics()) if each[0] in HIT_COUNTERS]
        except Unreachable:  # a gateway may drop a request for /metrics
            return None
        ours = [each for each in samples if _MODEL_LABEL.findall(each[1]) == [self._server.client.model]]
        for name in HIT_COUNTERS:
            try:
                if values := [float(value) for found, _, value in ours or samples if found == name]:
                    return HitCounter(name, int(sum(values)))
            except (ValueError, OverflowError):
                continue
        return None

    @cached_property
    def listed_block_size(self) -> int | None:
        """The block size that `/metrics` gives. This sends no prompt."""
        found = _BLOCK_SIZE.search(self._metrics())
        return int(found[1]) if found else None

    @property
    def advice(self) -> str:
        """How to make this engine report cached tokens in its usage, where that is known."""
        return _ADVICE.get(self._server.engine, "")

    def cached_tokens(self, prompt: str, salt: str | None = None) -> int | None:
        """Sends a prompt, and returns how much of it was cached, by the usage or else by the counter."""
        before = self.counter()
        usage = self._server.preferred.probe(prompt, max_tokens=1, salt=salt).usage
        if usage and usage.cached_tokens is not None:
            return usage.cached_tokens
        after = self.counter() if before else None
        return after.tokens - before.tokens if before and after else None

    @cached_property
    def _repeat(self) -> tuple[list[str], int | None]:
        """The words of a prompt that was sent twice, and how many tokens were cached the second time."""
        endpoint = self._server.preferred
        for size in PROMPT_SIZES:
            words = random_words(endpoint.words_for(endpoint.room(size + 32) - 32)).split()
            endpoint.probe(" ".join(words), max_tokens=1)
            if (cached := self.cached_tokens(" ".join(words))) != 0:
                break
        return words, cached

    @property
    def hits(self) -> bool | None:
        """Whether a repeated prompt is found in the cache. None if the server reports that nowhere."""
        cached = self._repeat[1]
        return None if cached is None else cached > 0

    @cached_property
    def block_size(self) -> int | None:
        """How many tokens the cache reuses at a time. None if no hit is reported.

        Unless `/metrics` gives it, prompts leave a cached one 1, 2, 4, 8 ... words before its end. Each is served a
        whole number of blocks, so the block size is the greatest common divisor of their cached counts.
        """
        if self.listed_block_size or not self.hits:
            return self.listed_block_size
        words, divisor = self._repeat[0], 0

        def cached_without(dropped: int) -> int:
            return self.cached_tokens(" ".join([*words[:-dropped], secrets.token_hex(2)])) or 0

        # The exact repeat is left out: some engines count all of it but the last token, whatever their block size.
        for power in range((len(words) - 1).bit_length()):
            if divisor != 1:
                divisor = math.gcd(divisor, cached_without(1 << power))
        # If words have several tokens, so few counts may share a small factor by chance.
        for dropped in range(3, min(len(words), _MOST_WORDS_DROPPED + 1)):
            if 1 < divisor < _SMALLEST_USUAL_BLOCK:
                divisor = math.gcd(divisor, cached_without(dropped))
        return divisor or None

    @cached_property
    def salt(self) -> Support:
        """Whether a prompt under a new `cache_salt` misses the cache."""
        if not self._server.preferred.accepts(cache_salt=secrets.token_hex(8)):
            return Support.REFUSED
        words, cached = self._repeat
        if not cached:
            return Support.UNKNOWN
        prompt = random_words(len(words))
        self.cached_tokens(prompt, secrets.token_hex(8))
        return (
            Support.IGNORED
            if (self.cached_tokens(prompt, secrets.token_hex(8)) or 0) > cached / 2
            else Support.HONOURED
        )
