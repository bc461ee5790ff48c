"""Servers whose responses or streams are wrong."""

from tests.mutants.server.variant import app, before, responses, text, variant
from tests.mutants.server.wire import DONE, TEXT_ONLY, on_choice, on_event

ANSWERED, SCHEMA, CHOICES = "server.stream.answered", "server.stream.schema", "server.stream.choices"
FINISH, SAME_TEXT, CHARACTERS = "server.stream.finish", "server.stream.same-text", "server.stream.characters"
TOKENS = "server.stream.tokens"
_SEND_UPDATE = "await send(response.event(update))"
_EACH_TOKEN_DECODED = 'b"".join(text_bytes(t.token) for t in tokens).decode(errors="replace")'

FAULTS = {
    "error-in-chat-streams": variant(ANSWERED, on_event('event = {"error": "oops"} if request.chat else event')),
    "dies-in-a-chat-stream": variant(
        ANSWERED, on_event('request.chat and (print("out of memory", flush=True), os._exit(3))')
    ),
    "hangs-in-a-chat-stream": variant(ANSWERED, on_event("request.chat and time.sleep(3600)")),
    "hangs-after-a-cancel": variant(
        ANSWERED,
        app("finally:  # aiohttp", "except asyncio.CancelledError:\n            time.sleep(3600)\n        finally:  #"),
    ),
    "stream-breaks-off": variant(ANSWERED, before(app, "if request.stream_usage:", "http.transport.abort()")),
    "chat-chunks-on-completions": variant(
        SCHEMA, on_event('[c.update(text={"content": c["text"]}) for c in event["choices"] if "text" in c]')
    ),
    "events-as-python-text": variant(SCHEMA, app("json.dumps(event, ensure_ascii=False)", "event")),
    "streamed-choices-share-an-index": variant(CHOICES, on_event('[c.update(index=0) for c in event["choices"]]')),
    "third-choice-missing": variant(
        CHOICES, responses("in range(self._request.n):", "in range(min(2, self._request.n)):")
    ),
    "no-finish-reason-in-streams": variant(
        FINISH, on_choice("finish_reason = None if request.stream else finish_reason")
    ),
    "finish-reason-on-every-chunk": variant(FINISH, on_choice('finish_reason = finish_reason or "length"')),
    "stream-ends-with-its-first-choice": variant(
        FINISH, app(_SEND_UPDATE, (_SEND_UPDATE, "if update.finish_reason: break"))
    ),
    "done-before-usage": variant(FINISH, before(app, "if request.stream_usage:", DONE)),
    "new-id-for-each-chunk": variant("server.stream.one-response", on_event("event['id'] = str(random.random())")),
    "id-for-each-choice": variant(
        "server.stream.one-response",
        on_event("event['id'] += ''.join(str(c['index'] or '') for c in event['choices'])"),
    ),
    "last-chunk-has-no-text": variant(
        SAME_TEXT, on_choice('text = "" if request.stream and finish_reason else text'), *TEXT_ONLY
    ),
    "only-first-token-of-a-chunk": variant(
        SAME_TEXT,
        on_choice(
            "text = text[: len(text_bytes(tokens[0].token))] if request.stream and len(tokens) > 1 else text",
        ),
        *TEXT_ONLY,
    ),
    "chat-stream-trims-first-chunk": variant(
        SAME_TEXT, on_choice("text = text.lstrip() if request.stream and request.chat and is_first else text")
    ),
    "length-after-end-token-in-streams": variant(
        SAME_TEXT, on_choice('finish_reason = "length" if request.stream and finish_reason else finish_reason')
    ),
    "long-streams-repeat-a-chunk": variant(
        SAME_TEXT,
        on_choice("text = text * 2 if request.stream and self._sequences[index].generated > 20 else text"),
        *TEXT_ONLY,
    ),
    "streamed-choices-swapped": variant(
        SAME_TEXT, on_event('[c.update(index=request.n - 1 - c["index"]) for c in event["choices"]]')
    ),
    "chunks-decoded-by-themselves": variant(
        CHARACTERS,
        on_choice(f"text = {_EACH_TOKEN_DECODED} if request.stream and not request.stop else text"),
        *TEXT_ONLY,
    ),
    "tokens-decoded-by-themselves": variant(
        CHARACTERS, text("self._decoder.decode(text_bytes(token))", 'text_bytes(token).decode(errors="replace")')
    ),
    "emoji-lost-in-streams": variant(
        CHARACTERS, on_choice("text = ''.join(c for c in text if ord(c) < 65536 or not request.stream)"), *TEXT_ONLY
    ),
    "choices-share-a-decoder": variant(
        CHARACTERS,
        before(
            app,
            "response, updates = Response(",
            "[setattr(each.reply, '_decoder', sequences[0].reply._decoder) for each in sequences if request.stream]",
        ),
    ),
    "logprobs-of-last-token-only": variant(TOKENS, on_choice("tokens = tokens[-1:] if request.stream else tokens")),
    "logprobs-accumulate": variant(
        TOKENS,
        on_choice("tokens = vars(self).setdefault(f'all{index}', []).__iadd__(tokens)[:] if request.chat else tokens"),
    ),
}
SHOULD_VIOLATIONS = {
    "no-done": variant("server.stream.done", app(DONE, "pass")),
    "finish-reasons-of-tgi": variant(
        "server.stream.labels",
        on_choice('finish_reason = "eos_token" if finish_reason == "stop" else finish_reason'),
        responses('"model": request.model,', ""),
    ),
}
