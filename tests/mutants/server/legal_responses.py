"""Servers that shape their responses as one real engine or another does, and keep every rule."""

from tests.mutants.server.variant import app, before, on_body, requests, responses, text, variant
from tests.mutants.server.wire import CLAMPED, TEXT_ONLY, UNSTATED_CONTEXT, on_choice, on_counts, on_event, reasoning

_SEND_UPDATE = "await send(response.event(update))"
_KNOWN = '{"model", "prompt", "messages", "max_tokens", "temperature", "top_p", "stop", "stream", "stream_options"}'


def _refuses(condition):
    return on_body(f'if {condition}: raise Refusal("not supported", status=422)')


LEGAL = {
    "holds-back-the-longest-stop": variant(
        "",
        text(
            "len(self.text) - self._possible_stop()",
            "max(self._sent, len(self.text) - max(map(len, self._stops), default=1) + 1)",
        ),
        _refuses('body.get("n", 1) > 1 and body.get("temperature") == 0'),
        CLAMPED,
    ),
    "refuses-unknown-fields": variant(
        "", _refuses(f"body.keys() - {_KNOWN}"), _refuses('type(body.get("stop")) is str')
    ),
    "chat-only-with-the-newer-limit": variant("", _refuses('not chat or "max_tokens" in body')),
    "completions-only": variant("", app("app.router.add_post(_CHAT_PATH, endpoints.complete)", "pass")),
    "text-only-small-unstated-context": variant("", *TEXT_ONLY, UNSTATED_CONTEXT, options="--context 512"),
    "context-of-512": variant("", options="--context 512"),
    "finish-reason-in-its-own-chunk": variant(
        "",
        app(
            _SEND_UPDATE,
            (
                'await stream.write(b": still here\\r\\n\\r\\n")',
                "await send(response.event(update._replace(finish_reason=None)))",
                'update.finish_reason and await send(response.event(update._replace(text="", tokens=[])))',
            ),
        ),
        on_event('request.stream_usage and event.setdefault("usage", dict.fromkeys(response._usage(), None))'),
    ),
    "end-token-neither-listed-nor-counted": variant(
        "",
        on_choice("tokens = [each for each in tokens if text_bytes(each.token) or request.ignore_eos]"),
        on_counts(
            "completion_tokens -= sum(s.finish_reason == 'stop' and not text_bytes(s.tokens[-1]) "
            "for s in self._sequences)"
        ),
    ),
    "half-a-character-shown-in-whole-responses": variant(
        "",
        on_choice(
            "text += '\\ufffd' if finish_reason == 'length' and not request.stream "
            "and self._sequences[index].reply._decoder.getstate()[0] else ''"
        ),
        responses(
            "_chat_logprobs(tokens) if request.chat else self._completion_logprobs(index, tokens)",
            "_chat_logprobs(tokens)",
        ),
    ),
    "partial-tokens-labelled-with-a-replacement": variant(
        "",
        responses(
            "[label(token) for token in range(VOCAB_SIZE)]", '[piece.decode(errors="replace") for piece in PIECES]'
        ),
        responses("list(PIECES[token])", "list(_LABELS[token].encode())"),
    ),
    "events-without-text-lose-their-logprobs": variant(
        "", before(app, _SEND_UPDATE, "if not (update.text or update.finish_reason): continue")
    ),
    "reasoning-model": variant("", *reasoning(0)),
    "busy-now-and-then": variant(
        "", before(requests, "prompt = _prompt(", 'if random.random() < 0.02: raise Refusal("busy", status=429)')
    ),
}
