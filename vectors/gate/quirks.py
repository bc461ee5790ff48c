"""Bundles with the quirks of real servers, which must pass, and forged versions of such bundles, which must not."""

from collections.abc import Iterator
from typing import Any

from servecheck.vectors.gate.builder import END, PROMPT, USAGE, BundleBuilder
from servecheck.vectors.gate.edits import Edit, change, copy_file, drop, insert, put, remove, replace, write
from servecheck.vectors.gate.good import IDENTICAL_TIMES
from servecheck.vectors.gate.packing import doubtful, invalid, valid
from servecheck.vectors.store import Vector

GATE, PROFILE, PRINTED = "gate-config.json", "profile.json", "print-config.json"
COLD, PREFIX = "measurement-2.json", "prefix-measurement-2.json"
CACHED, VISIBLE = "usage/prompt_tokens_details/cached_tokens", "first_visible_event_seconds"
PREFLIGHT, MONITOR, BUSY = "host-preflight-2.json", "host-monitor-2.ndjson", "short_window_busy_cpu_percent"
HISTORY = "prefix-request-2.json/messages/0/content"
NEW_PROMPT: dict[str, Any] = {"schema": 5, "cold_start": "new-prompt"}
KV_TERMS = put(f"{PROFILE}/kv_terms", [{"layers": 2, "heads": 1, "head_size": 32, "value_bytes": 2}])
LOG_TEXTS = put(f"{PROFILE}/log", {"prefill_done": "done {tokens}", "cache_hit": "hit {reused}"})
TIMED_AT_ROLE, BUFFERED = put(f"{COLD}/{VISIBLE}", 0.0315), put(f"{COLD}/completion_seconds", 20.2501)
NO_CACHED = drop("*measurement-?.json/usage/prompt_tokens_details")


def _reusing(tokens: int, appended: int | None = None) -> tuple[Edit, ...]:
    """Edits that make every extension report this many reused tokens."""
    appended = appended or 6019 - tokens
    counts = {"reused_prompt_tokens": tokens, "appended_prompt_tokens": appended}
    return (
        *(put(f"prefix-measurement-?.json/{key}", count) for key, count in counts.items()),
        *(put(f"prefix-summary.json/{key}", [count]) for key, count in counts.items()),
        put("prefix-measurement-?.json/usage/prompt_tokens", tokens + appended),
    )


def _counted(pattern: str, before: int, after: int) -> Edit:
    return put(f"{pattern}/hit_counter", {"name": "cached_tokens_total", "before": before, "after": after})


COUNTED_HITS = NO_CACHED, _counted("prefix-measurement-?.json", 500, 6500)


def _timings(prompt_ms: float, predicted_ms: float = 200) -> Edit:
    return put(f"prefix-stream-2.sse/{USAGE}/timings", {"prompt_ms": prompt_ms, "predicted_ms": predicted_ms})


def _same_ids(id_: str, **others: Any) -> Edit:
    """An edit that gives the first two cold streams the same id."""

    def edit(builder: BundleBuilder) -> None:
        for name in ("stream-1.sse", "stream-2.sse"):
            for chunk in builder.files[name][:END]:
                chunk.update(id=id_, **others)

    return edit


def _files(pattern: str, value: Any) -> Edit:
    return lambda builder: builder.files.update({pattern.replace("?", str(number)): value for number in (1, 2, 3)})


def valid_vectors() -> Iterator[Vector]:
    for name, catches, tokens in (
        ("reply-reused", "requiring just the prompt to be reused", 6004),
        ("reused-in-blocks", "refusing a hit that is rounded down", 4096),
        ("template-not-reused", "refusing a hit that a template cuts short", 5997),
    ):
        yield valid(name, "valid", catches, *_reusing(tokens))
        yield valid(f"open-{name}", "valid", catches, *_reusing(tokens), schema=5)
    parts = [{"type": "text", "text": f"Read this:\r\n{PROMPT.replace(' ', '  ')}\n"}]
    yield valid("prompt-in-parts", "valid", "requiring the prompt to be a whole message", put(HISTORY, parts))
    yield valid("server-timings", "valid", "comparing two clocks exactly", _timings(626, 281))
    restarted = put("stream-2.sse/0/created", 1790000060)
    yield valid("ids-counted-again", "valid", "taking a restarted id for a copy", _same_ids("cmpl-1"), restarted)
    blank = (put(f"stream-2.sse/0/{key}", "") for key in ("id", "model", "choices/0/finish_reason"))
    yield valid("empty-members", "chunk-forms", "treating an empty string as a value", *blank)
    yield valid("sse-ping", "event-streams", "reading a ping", insert("stream-2.sse/2", "event: ping\ndata: 1"))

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
    no_receipts = (remove(f"host-preflight-{number}.json") for number in (1, 2, 3))
    kv_size = KV_TERMS, write(PRINTED, '{"context":12288,"kv_bytes":3145728}')
    only_logs = LOG_TEXTS, NO_CACHED, _files("server-?.log", "done 6000 hit 6000 done 6019")
    rows: list[tuple[Any, ...]] = [
        ("least", "requiring a model, a context or a host receipt", *unknown, *no_receipts),
        ("kv-size", "listing a check that was made under checks_not_made", *kv_size),
        ("log-as-evidence", "requiring cached tokens although the log shows the hit", *only_logs),
        ("counter-as-evidence", "requiring cached tokens although a counter shows the hit", *COUNTED_HITS),
        ("host-limit", "refusing a load at its limit", put(f"{GATE}/host_policy", {f"max_{BUSY}": 5}), *sensors),
        ("uneven-hits", "requiring all samples to hit alike", *shorter, *lists),
        ("streamed-model", "requiring the name that was asked for", *other_name),
        ("warm-up", "refusing a hit on a BOS", put(f"{COLD}/{CACHED}", 8)),
        ("constant-ids", "treating a server's constant id as a copied stream", _same_ids("cmpl-1")),
    ]
    for name, catches, *edits in rows:
        yield valid(f"open-{name}", "valid", catches, *edits, schema=5)
    marked = put(f"{COLD}/usage/prompt_tokens", 6002), put(f"{COLD}/{CACHED}", 70)
    yield valid("open-new-prompt", "valid", "refusing new prompts that differ in length", *marked, **NEW_PROMPT)


def doubtful_vectors() -> Iterator[Vector]:
    yield doubtful("events-at-once", "event-times", "passing buffered events", BUFFERED, max_tokens=16)
    yield doubtful("timed-at-role", "event-times", "timing the role chunk", TIMED_AT_ROLE)
    slow = put(f"stream-2.sse/{USAGE}/timings", {"prompt_ms": 200})
    yield doubtful("cold-time-inflated", "unexplained-wait", "ignoring the server's own timing", slow)
    yield doubtful("same-counted-id", "same-response", "not seeing a repeated id", _same_ids("cmpl-1", created=None))
    yield doubtful("open-busy-host", "unsteady-host", "ignoring the load", put(f"{PREFLIGHT}/{BUSY}", 80), schema=5)
    yield doubtful(
        "open-on-battery", "unsteady-host", "ignoring power", write(MONITOR, '{"ac_power":false}\n'), schema=5
    )


def invalid_vectors() -> Iterator[Vector]:
    one_token = put(f"{PREFIX}/usage/completion_tokens", 1), put(f"{PREFIX}/finish_reason", "stop")
    random_id = _same_ids("chatcmpl-x7Qp2LmB9cRt4ZkW8vHs", created=None)
    rows: list[tuple[Any, ...]] = [
        ("reused-beyond-reply", "measurement.prompt-tokens", "accepting too long a hit", *_reusing(6005)),
        ("reused-little", "measurement.prompt-tokens", "accepting a hit on a third of the prompt", *_reusing(2048)),
        ("extension-no-longer", "measurement.prompt-tokens", "accepting no new tokens", *_reusing(5984, 15)),
        ("faster-than-prefill", "stream.server-timings", "accepting a time below the server's own", _timings(700, 0)),
        ("faster-than-decoding", "stream.server-timings", "comparing the first time only", _timings(600, 900)),
        ("history-replaced", "request.history", "not looking for the prompt", put(HISTORY, "hi")),
        ("history-cut", "request.history", "comparing the prompt's start only", put(HISTORY, PROMPT[:-7])),
        ("copied-random-id", "stream.own-response", "accepting one response for two samples", random_id),
        ("more-events-than-tokens", "stream.token-count", "not counting events", *one_token),
    ]
    for name, rule, catches, *edits in rows:
        yield invalid(name, rule, catches, *edits)
        yield invalid(f"open-{name}", rule, catches, *edits, schema=5)
    yield invalid(
        "error-field", "stream.no-error", "ignoring an `error:` line", insert("stream-2.sse/3", "error: full")
    )
    copied = copy_file("stream-1.sse", "stream-2.sse")
    yield invalid("stream-copied", "stream.own-response", "accepting a copied stream", copied)
    yield invalid("open-stream-copied", "stream.own-response", "accepting a copied stream", copied, schema=5)

    yield invalid("schema-5", "config.fields", "assuming a cold_start", drop(f"{GATE}/cold_start"), schema=5)
    times = f"{COLD}/event_seconds"
    swapped_times = change(times, lambda t: [*t[:2], t[3], t[2], *t[4:]])
    extra_message = insert("request-2.json/messages/0", {"role": "system"})
    early_end = put(f"{COLD}/completion_seconds", 20.5)
    limit = put(f"{GATE}/host_policy", {f"max_{BUSY}": 20})
    rows = [
        ("no-profile", "files.present", "using a default profile", remove(PROFILE)),
        ("profile-misspelt", "config.fields", "ignoring a misspelt profile key", put(f"{PROFILE}/logs", {})),
        ("model-without-digest", "config.fields", "accepting a model without a digest", drop(f"{GATE}/model_sha256")),
        ("kv-without-context", "config.kv-bytes", "skipping the check", KV_TERMS, write(PRINTED, '{"kv_bytes":1}')),
        ("no-log", "files.present", "not reading the bundle's own profile", LOG_TEXTS),
        ("no-hit-evidence", "measurement.hit-evidence", "accepting a hit without evidence", NO_CACHED),
        (
            "counter-disagrees",
            "measurement.cached-tokens",
            "trusting any counter",
            *COUNTED_HITS,
            _counted(PREFIX, 0, 9),
        ),
        (
            "counter-shows-warm",
            "measurement.cached-tokens",
            "accepting a warm cache",
            *COUNTED_HITS,
            _counted(COLD, 0, 9),
        ),
        ("cold-is-warm", "measurement.cached-tokens", "accepting a warm cache", put(f"{COLD}/{CACHED}", 16)),
        ("same-times", "measurement.own-times", "accepting identical samples", *IDENTICAL_TIMES),
        ("no-cold-request", "files.present", "reading the prefix request only", remove("request-2.json")),
        ("other-prompt", "request.history", "comparing requests with each other only", put(HISTORY, "hi")),
        ("other-history", "request.history", "comparing the prompt only", extra_message),
        ("no-event-times", "measurement.fields", "skipping missing event times", drop(times)),
        ("event-time-missing", "stream.event-times", "not counting the times", change(times, lambda t: t[:-1])),
        ("event-times-backwards", "stream.event-times", "checking only the first and the last time", swapped_times),
        ("timed-at-role", "stream.event-times", "timing the role chunk", change(times, list), TIMED_AT_ROLE),
        ("ends-early", "stream.event-times", "accepting an end before the last event", change(times, list), early_end),
        ("host-above-limit", "host.within-limit", "ignoring the host policy", limit, put(f"{PREFLIGHT}/{BUSY}", 21)),
        ("host-reading-missing", "host.within-limit", "skipping a missing reading", limit, drop(f"{PREFLIGHT}/{BUSY}")),
    ]
    for name, rule, catches, *edits in rows:
        yield invalid(f"open-{name}", rule, catches, *edits, schema=5)
    yield invalid(
        "open-events-at-once", "stream.unbuffered", "passing buffered events", BUFFERED, max_tokens=16, schema=5
    )
    for name, rule, catches, edit in (
        ("not-new", "request.new-prompt", "accepting a repeated prompt", put(HISTORY, f"1\n{PROMPT}")),
        ("warm", "measurement.cached-tokens", "accepting a warm cache", put(f"{COLD}/{CACHED}", 5984)),
        ("longer", "measurement.prompt-tokens", "accepting another length", put(f"{COLD}/usage/prompt_tokens", 6033)),
    ):
        yield invalid(f"open-new-prompt-{name}", rule, catches, edit, *_reusing(6000, 50), **NEW_PROMPT)
