"""The server that a trace is replayed on: what it says about itself, and the form in which it accepts requests."""

import contextlib
import json
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from servecheck.reference.errors import UsageError
from servecheck.reference.openai.blocking import BlockingClient
from servecheck.reference.openai.caching import CacheDiscovery
from servecheck.reference.openai.client import CHAT, COMPLETIONS
from servecheck.reference.openai.discovery import Discovery, Support
from servecheck.reference.openai.reply import Reply
from servecheck.reference.trace.replay.synthetic_tokens import DEFAULT_VOCABULARY, MIN_VOCABULARY

DISCOVERY_SECONDS = 30.0
"""The longest wait for one of the small requests that find out what the server supports."""
_PROMPT_PLACEHOLDER = secrets.token_hex(16)


class RequestForm(NamedTuple):
    """How requests are written. The defaults are what vLLM, SGLang and llama.cpp accept."""

    chat: bool = False
    takes_ids: bool = True
    limit_field: str = "max_tokens"
    refused_fields: tuple[str, ...] = ()

    @property
    def path(self) -> str:
        return CHAT if self.chat else COMPLETIONS


class ReplayServer:
    def __init__(self, url: str, model: str | None, bundle_model: str, timeout: float, *, has_text: bool) -> None:
        """Looks up the model and its context size. Raises UsageError if nothing answers."""
        self._client = BlockingClient(url, "", timeout)
        self.url, self._has_text = str(self._client.address), has_text
        self.model = self._client.call(lambda client: client.model(model, bundle_model))
        self._discovery = Discovery(BlockingClient(url, self.model.name, min(timeout, DISCOVERY_SECONDS)))
        self.cache, self.form = CacheDiscovery(self._discovery), RequestForm()
        if self._discovery.engine == "Ollama":  # it loads its model, and then states its context, only for a request
            self._discovery.preferred.probe()
        self.engine, self.context = self._discovery.engine, self._discovery.context
        # A server that supports cache_salt shares no cached blocks between requests with different salts.
        self._salt = {"cache_salt": secrets.token_hex(16)} if has_text else {}

    @property
    def vocabulary(self) -> int:
        """The size of the model's vocabulary if the model list gives it, as llama.cpp's does, or else a safe guess."""
        meta = self.model.listed.get("meta")
        size = meta.get("n_vocab") if isinstance(meta, dict) else None
        return size if isinstance(size, int) and size >= MIN_VOCABULARY else DEFAULT_VOCABULARY

    def discover_form(self) -> bool:
        """Find out by trial which endpoint and fields the server accepts. Returns whether that changed `form`."""
        before = self.form
        with contextlib.suppress(UsageError):  # a server that refuses every request has no better form
            endpoint = self._discovery.preferred
            refused = tuple(
                name for name, value in self._optional_fields(1).items() if not endpoint.accepts(**{name: value})
            )
            takes_ids = self._has_text or endpoint.id_prompts is not Support.REFUSED
            self.form = RequestForm(endpoint.chat, takes_ids, endpoint.limit_field, refused)
        return self.form != before

    def _optional_fields(self, tokens: int) -> dict[str, Any]:
        return {"ignore_eos": True, "min_tokens": tokens, "stream_options": {"include_usage": True}, **self._salt}

    def body(self, prompt_json: bytes, tokens: int, stored: dict[str, Any]) -> bytes:
        """A streamed request for exactly `tokens` tokens. It keeps any other fields of the bundle's `stored` body."""
        fields = stored | self._optional_fields(tokens) | {"stream": True}
        for name in ("prompt", "max_tokens", *self.form.refused_fields):
            fields.pop(name, None)
        fields[self.form.limit_field] = tokens
        if self.model.name:
            fields["model"] = self.model.name
        if self.form.chat:
            fields["messages"] = [{"role": "user", "content": _PROMPT_PLACEHOLDER}]
        else:
            fields["prompt"] = _PROMPT_PLACEHOLDER
        return json.dumps(fields).encode().replace(f'"{_PROMPT_PLACEHOLDER}"'.encode(), prompt_json)

    def probe(self, prompt: str | Sequence[int]) -> Reply:
        """Send one extra request for a single token, in the same form as the trace's requests."""
        body, reply = self.body(json.dumps(prompt).encode(), 1, {}), Reply(1)
        self._client.call(lambda client: client.stream(self.form.path, body, reply))
        return reply
