"""What real servers do and cannot tell, and the forgeries that the evidence of one gives away."""

from collections.abc import Iterator
from typing import Any

from servecheck.vectors.gate.draft import PROMPT, Draft
from servecheck.vectors.gate.edits import END, USAGE, Edit, change, copy_file, drop, insert, put, remove, replace, write
from servecheck.vectors.gate.packing import doubtful, invalid, valid
from servecheck.vectors.store import Vector

GATE, PROFILE, PRINTED = "gate-config.json", "profile.json", "print-config.json"
COLD, PREFIX = "measurement-2.json", "prefix-measurement-2.json"
CACHED, VISIBLE = "usage/prompt_tokens_details/cached_tokens", "first_visible_event_seconds"
PREFLIGHT, MONITOR, BUSY = "host-preflight-2.json", "host-monitor-2.ndjson", "short_window_busy_cpu_percent"
HISTORY = "prefix-request-2.json/messages/0/content"
OPEN: dict[str, Any] = {"schema": 5}
NEW_PROMPT = OPEN | {"cold_start": "new-prompt"}
KV_TERMS = put(f"{PROFILE}/kv_terms", [{"layers": 2, "heads": 1, "head_size": 32, "value_bytes": 2}])
LOG_TEXTS = put(f"{PROFILE}/log", {"prefill_done": "done {tokens}", "cache_hit": "hit {reused}"})
NO_CACHED = drop("*measurement-?.json/usage/prompt_tokens_details")


def _reusing(tokens: int, appended: int | None = None) -> tuple[Edit, ...]:
    """Every prefix sample reuses so many tokens."""
    appended = appended or 6019 - tokens
    counts = {"reused_prompt_tokens": tokens, "appended_prompt_tokens": appended}
    return (
        *(put(f"prefix-measurement-?.json/{key}", count) for key, count in counts.items()),
        *(put(f"prefix-summary.json/{key}", [count]) for key, count in counts.items()),
        put("prefix-measurement-?.json/usage/prompt_tokens", tokens + appended),
    )


def _timings(prompt_ms: float, predicted_ms: float = 200) -> Edit:
    return put(f"prefix-stream-2.sse/{USAGE}/timings", {"prompt_ms": prompt_ms, "predicted_ms": predicted_ms})


def _same_ids(id_: str, **others: Any) -> Edit:
    """The first two cold streams get this id."""

    def edit(draft: Draft) -> None:
        for name in ("stream-1.sse", "stream-2.sse"):
            for chunk in draft.files[name][:END]:
                chunk.update(id=id_, **others)

    return edit


def _files(pattern: str, value: Any) -> Edit:
    return lambda draft: draft.files.update({pattern.replace("?", str(number)): value for number in (1, 2, 3)})


def valid_vectors() -> Iterator[Vector]:
    for name, catches, tokens in (
        ("reply-reused", "wanting just the prompt to be reused", 6004),
        ("reused-in-blocks", "refusing a hit that is rounded down", 4096),
        ("template-not-reused", "refusing a hit that a template cuts short", 5997),
    ):
        yield valid(name, "valid", catches, *_reusing(tokens))
        yield valid(f"open-{name}", "valid", catches, *_reusing(tokens), **OPEN)
    parts = [{"type": "text", "text": f"Read this:\r\n{PROMPT.replace(' ', '  ')}\n"}]
    yield valid("prompt-in-parts", "valid", "wanting the prompt to be a whole message", put(HISTORY, parts))
    yield valid("server-timings", "valid", "allowing two clocks no slack", _timings(626, 281))
    restarted = put("stream-2.sse/0/created", 1790000060)
    yield valid("ids-counted-again", "valid", "taking a counter for a copy", _same_ids("cmpl-1"), restarted)
    blank = (put(f"stream-2.sse/0/{key}", "") for key in ("id", "model", "choices/0/finish_reason"))
    yield valid("empty-members", "chunk-forms", "taking an empty text for a value", *blank)
    yield valid(
        "sse-ping", "event-streams", "taking a ping for a chunk", insert("stream-2.sse/2", "event: ping\ndata: 1")
    )

    sensors = (
        put("host-preflight-?.json/ac_power", True),
        _files("host-monitor-?.ndjson", [{"no_thermal_warning": True}]),
    )
    shorter = put(f"{PREFIX}/reused_prompt_tokens", 5984), put(f"{PREFIX}/appended_prompt_tokens", 35)
    lists = (
        put("prefix-summary.json/reused_prompt_tokens", [5984, 6000]),
        put("prefix-summary.json/appended_prompt_tokens", [19, 35]),
    )
    unknown = *(drop(f"{GATE}/{key}") for key in ("model", "model_sha256", "context")), drop("summary.json/context")
    other_name = put(f"{PROFILE}/streamed_model", "gemma4.gguf"), replace("*.sse", '"gemma4"', '"gemma4.gguf"')
    rows: list[tuple[Any, ...]] = [
        (
            "least",
            "wanting a model, a context or a receipt",
            *unknown,
            *(remove(f"host-preflight-{n}.json") for n in (1, 2, 3)),
        ),
        (
            "kv-size",
            "a check that is said not to be made",
            KV_TERMS,
            write(PRINTED, '{"context":12288,"kv_bytes":3145728}'),
        ),
        (
            "log-as-evidence",
            "wanting usage too",
            LOG_TEXTS,
            NO_CACHED,
            _files("server-?.log", "done 6000 hit 6000 done 6019"),
        ),
        ("host-limit", "a strict comparison", put(f"{GATE}/host_policy", {f"max_{BUSY}": 5}), *sensors),
        ("uneven-hits", "wanting all samples to hit alike", *shorter, *lists),
        ("streamed-model", "wanting the name that was asked for", *other_name),
        ("warm-up", "refusing a hit on a BOS", put(f"{COLD}/{CACHED}", 8)),
        ("constant-ids", "taking a constant for a copy", _same_ids("cmpl-1")),
    ]
    for name, catches, *edits in rows:
        yield valid(f"open-{name}", "valid", catches, *edits, **OPEN)
    marked = put(f"{COLD}/usage/prompt_tokens", 6002), put(f"{COLD}/{CACHED}", 70)
    yield valid("open-new-prompt", "valid", "wanting new prompts to be alike and unshared", *marked, **NEW_PROMPT)


def doubtful_vectors() -> Iterator[Vector]:
    at_once = put(f"{COLD}/completion_seconds", 20.2501)
    yield doubtful("events-at-once", "event-times", "a stream from a buffer", at_once, max_tokens=16)
    yield doubtful("timed-at-role", "event-times", "a role timed as a token", put(f"{COLD}/{VISIBLE}", 0.0315))
    slow = put(f"stream-2.sse/{USAGE}/timings", {"prompt_ms": 200})
    yield doubtful("cold-time-inflated", "unexplained-wait", "a cold time that flatters the speed-up", slow)
    yield doubtful("same-counted-id", "same-response", "a stream that may be a copy", _same_ids("cmpl-1", created=None))
    yield doubtful("open-busy-host", "unsteady-host", "a busy host", put(f"{PREFLIGHT}/{BUSY}", 80), **OPEN)
    yield doubtful("open-on-battery", "unsteady-host", "a battery", write(MONITOR, '{"ac_power":false}\n'), **OPEN)


def invalid_vectors() -> Iterator[Vector]:
    one_token = put(f"{PREFIX}/usage/completion_tokens", 1), put(f"{PREFIX}/finish_reason", "stop")
    random_id = _same_ids("chatcmpl-x7Qp2LmB9cRt4ZkW8vHs", created=None)
    rows: list[tuple[Any, ...]] = [
        ("reused-beyond-reply", "measurement.prompt-tokens", "a hit on what never was", *_reusing(6005)),
        ("reused-little", "measurement.prompt-tokens", "a miss that passes as a hit", *_reusing(2048)),
        ("extension-no-longer", "measurement.prompt-tokens", "an extension that adds nothing", *_reusing(5984, 15)),
        ("faster-than-prefill", "stream.server-timings", "times that were divided", _timings(700, 0)),
        ("faster-than-decoding", "stream.server-timings", "comparing the first time only", _timings(600, 900)),
        ("history-replaced", "request.history", "a short chat in place of the prompt", put(HISTORY, "hi")),
        ("history-cut", "request.history", "comparing the prompt's start only", put(HISTORY, PROMPT[:-7])),
        ("copied-random-id", "stream.own-response", "one response for two samples", random_id),
        ("more-events-than-tokens", "stream.token-count", "not counting events", *one_token),
    ]
    for name, rule, catches, *edits in rows:
        yield invalid(name, rule, catches, *edits)
        yield invalid(f"open-{name}", rule, catches, *edits, **OPEN)
    yield invalid(
        "error-field", "stream.no-error", "an error that a browser ignores", insert("stream-2.sse/3", "error: full")
    )
    copied = copy_file("stream-1.sse", "stream-2.sse")
    yield invalid("stream-copied", "stream.own-response", "two slow samples in one second", copied)
    yield invalid("open-stream-copied", "stream.own-response", "a stream of another measurement", copied, **OPEN)

    yield invalid("schema-5", "config.fields", "a default for the cold start", drop(f"{GATE}/cold_start"), **OPEN)
    times = f"{COLD}/event_seconds"
    alike = {"header_ttfb_seconds": 0.125, VISIBLE: 16, "completion_seconds": 16.5}
    limit = put(f"{GATE}/host_policy", {f"max_{BUSY}": 20})
    rows = [
        ("no-profile", "files.present", "falling back on a default", remove(PROFILE)),
        ("profile-misspelt", "config.fields", "a check that a typing error turns off", put(f"{PROFILE}/logs", {})),
        ("model-without-digest", "config.fields", "a model that nothing pins", drop(f"{GATE}/model_sha256")),
        (
            "kv-without-context",
            "config.kv-bytes",
            "a check that is dropped",
            KV_TERMS,
            write(PRINTED, '{"kv_bytes":1}'),
        ),
        ("no-log", "files.present", "not reading the bundle's own profile", LOG_TEXTS),
        ("no-hit-evidence", "measurement.hit-evidence", "a hit that nothing shows", NO_CACHED),
        ("cold-is-warm", "measurement.cached-tokens", "a block that was cached", put(f"{COLD}/{CACHED}", 16)),
        (
            "same-times",
            "measurement.own-times",
            "a pasted sample",
            *(put(f"measurement-?.json/{k}", s) for k, s in alike.items()),
        ),
        ("no-cold-request", "files.present", "reading the prefix request only", remove("request-2.json")),
        ("other-prompt", "request.history", "comparing requests with each other only", put(HISTORY, "hi")),
        (
            "other-history",
            "request.history",
            "comparing the prompt only",
            insert("request-2.json/messages/0", {"role": "system"}),
        ),
        ("no-event-times", "measurement.fields", "checking them only if they are there", drop(times)),
        ("event-time-missing", "stream.event-times", "not counting the times", _timed(lambda t: t[:-1])),
        (
            "event-times-backwards",
            "stream.event-times",
            "reading the ends only",
            _timed(lambda t: [*t[:2], t[3], t[2], *t[4:]]),
        ),
        (
            "timed-at-role",
            "stream.event-times",
            "a role timed as a token",
            _timed(list),
            put(f"{COLD}/{VISIBLE}", 0.0315),
        ),
        (
            "ends-early",
            "stream.event-times",
            "an end before the last event",
            _timed(list),
            put(f"{COLD}/completion_seconds", 20.5),
        ),
        ("host-above-limit", "host.within-limit", "an unread policy", limit, put(f"{PREFLIGHT}/{BUSY}", 21)),
        ("host-reading-missing", "host.within-limit", "a limit with no reading", limit, drop(f"{PREFLIGHT}/{BUSY}")),
    ]
    for name, rule, catches, *edits in rows:
        yield invalid(f"open-{name}", rule, catches, *edits, **OPEN)
    at_once = put(f"{COLD}/completion_seconds", 20.2501)
    yield invalid("open-events-at-once", "stream.unbuffered", "a stream from a buffer", at_once, max_tokens=16, **OPEN)
    for name, rule, catches, edit in (
        ("not-new", "request.new-prompt", "a prompt that was sent before", put(HISTORY, f"1\n{PROMPT}")),
        ("warm", "measurement.cached-tokens", "a mark that made nothing cold", put(f"{COLD}/{CACHED}", 5984)),
        ("longer", "measurement.prompt-tokens", "another prompt", put(f"{COLD}/usage/prompt_tokens", 6033)),
    ):
        yield invalid(f"open-new-prompt-{name}", rule, catches, edit, *_reusing(6000, 50), **NEW_PROMPT)


def _timed(function: Any) -> Edit:
    """From here on, the second cold sample's event times no longer follow its other times."""
    return change(f"{COLD}/event_seconds", function)
