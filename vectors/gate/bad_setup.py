"""Bundles with a fault in their configuration files or digests."""

from collections.abc import Iterator

from servecheck.vectors.gate.builder import MODEL, PROGRAM, PROMPT, RECEIPT, sha256
from servecheck.vectors.gate.edits import change, drop, put, remove, special, write
from servecheck.vectors.gate.packing import invalid
from servecheck.vectors.gate.unpack import BINARY
from servecheck.vectors.store import Vector

GATE = "gate-config.json"
PRINTED = "print-config.json"
POLICY = f"{GATE}/host_policy"
NO_MODEL, NO_PROMPT = remove("../inputs/model.gguf"), remove("../inputs/prompt.txt")


def vectors() -> Iterator[Vector]:
    yield from _fields()
    yield from _policy()
    yield from _engine()
    yield from _digests()


def _fields() -> Iterator[Vector]:
    model_digest, prompt_digest = f"{GATE}/model_sha256", f"{GATE}/prompt_sha256"
    for name, catches, *edits in (
        ("schema-6", "accepting an unknown gate schema", put(f"{GATE}/schema_version", 6)),
        ("schema-string", "accepting a string as the version", put(f"{GATE}/schema_version", "4")),
        ("schema-true", "taking true for 1", put(f"{GATE}/schema_version", True)),
        ("prompt-tokens-string", "reading a string as a number", put(f"{GATE}/prompt_tokens", "6000")),
        ("token-limit-missing", "using a default token limit", drop(f"{GATE}/requested_max_tokens")),
        ("prompt-file-missing", "accepting a bundle that names no prompt", drop(f"{GATE}/prompt_file")),
        ("model-digest-short", "accepting 63 hex digits", put(model_digest, sha256(MODEL)[1:]), NO_MODEL),
        ("model-digest-not-hex", "counting characters only", put(model_digest, "g" * 64), NO_MODEL),
        ("model-digest-newline", "allowing a final newline", put(model_digest, sha256(MODEL) + "\n"), NO_MODEL),
        ("prompt-digest-long", "accepting 65 hex digits", put(prompt_digest, sha256(PROMPT) + "0"), NO_PROMPT),
        ("prompt-digest-missing", "needing no digest without a file", drop(prompt_digest), NO_PROMPT),
    ):
        yield invalid(name, "config.fields", catches, *edits)
    yield invalid("extension-empty", "config.fields", "accepting an empty extension", extension="")


def _policy() -> Iterator[Vector]:
    # A prompt below the threshold needs no host receipts, so a bad limit in the policy is then the only fault.
    excused = {"threshold": 9000}
    for name, key, value, shape in (
        ("threshold-string", "preflight_min_tokens", "2048", {}),
        ("threshold-negative", "preflight_min_tokens", -1, {"schema": 2}),
        ("threshold-fraction", "preflight_min_tokens", 2048.5, {}),
        ("load-limit-zero", "max_load_per_logical_cpu", 0, {"schema": 2, **excused}),
        ("load-limit-string", "max_load_per_logical_cpu", "0.4", {}),
        ("busy-limit-zero", "max_short_window_busy_cpu_percent", 0, {"schema": 3, **excused}),
        ("busy-limit-string", "max_short_window_busy_cpu_percent", "20", {}),
        ("interval-zero", "monitor_interval_seconds", 0, {"schema": 2}),
        ("interval-string", "monitor_interval_seconds", "10", {}),
        ("abort-count-zero", "consecutive_failures_before_abort", 0, {"schema": 3}),
        ("abort-count-fraction", "consecutive_failures_before_abort", 1.5, {}),
        ("other-sleep-assertion", "sleep_assertion", "none", {"schema": 2}),
        ("mains-not-required", "requires_ac_power", False, {}),
        ("thermal-not-required", "requires_no_thermal_warning", False, {}),
        ("power-not-monitored", "monitor_power_and_thermal", False, {}),
    ):
        catches = f"not checking that {key} is of its type and in its range"
        yield invalid(f"policy-{name}", "config.host-policy", catches, put(f"{POLICY}/{key}", value), **shape)
    for name, place, schema in (
        ("missing", POLICY, 2),
        ("threshold-missing", f"{POLICY}/preflight_min_tokens", 4),
        ("busy-limit-missing", f"{POLICY}/max_short_window_busy_cpu_percent", 3),
        ("mains-missing", f"{POLICY}/requires_ac_power", 4),
    ):
        yield invalid(f"policy-{name}", "config.host-policy", "assuming a default", drop(place), schema=schema)


def _engine() -> Iterator[Vector]:
    for name, place, value in (
        ("gate-engine", f"{GATE}/engine", "gem-native-c-cuda"),
        ("gate-repetitions", f"{GATE}/repetitions", 4),
        ("printed-engine", f"{PRINTED}/engine", "gem-native-c-cuda"),
        ("model-size", f"{PRINTED}/model_size", 27),
        ("layers", f"{PRINTED}/layers", 59),
        ("matrix-type", f"{PRINTED}/matrix_type", "Q8_0"),
        ("prefill-batch", f"{PRINTED}/prefill_batch", 64),
        ("attention-rows", f"{PRINTED}/attention_prefill_rows", 16),
        ("prefill-kernel", f"{PRINTED}/prefill_kernel", "mma64x8-4sg-at4"),
        ("attention-kernel", f"{PRINTED}/attention_kernel", "full-decode-value-dim32-split16@4096"),
    ):
        yield invalid(f"other-{name}", "config.profile", f"not checking {place}", put(place, value))
    half_precision = (put(f"{file}/kv_type", "f16") for file in (GATE, PRINTED, "summary.json"))
    yield invalid("other-kv-type", "config.profile", "checking only that the files agree", *half_precision)
    as_list = put(f"{PRINTED}/prefill_kernel", ["mma64x8-4sg-at8"])
    yield invalid("kernel-list", "config.profile", "accepting a list where a string is needed", as_list)

    for key, value in (("context", 16384), ("kv_type", "f16")):
        edits = put(f"{GATE}/{key}", value), put(f"summary.json/{key}", value)
        yield invalid(f"configs-differ-{key.replace('_', '-')}", "config.agree", f"not comparing {key}", *edits)
    yield invalid("configs-differ-model", "config.agree", "not comparing model", put(f"{PRINTED}/model", "other.gguf"))
    one_more = change(f"{PRINTED}/kv_bytes", lambda size: size + 1)
    yield invalid("kv-bytes-off-by-one", "config.kv-bytes", "comparing the KV size inexactly", one_more)
    full_window = put(f"{PRINTED}/kv_bytes", (50 * 1024 * 16 * 256 + 10 * 512 * 4 * 512) * 2 * 4)
    small = {"context": 512, "prompt_tokens": 300}
    yield invalid("kv-bytes-full-window", "config.kv-bytes", "not capping the KV window", full_window, **small)


def _digests() -> Iterator[Vector]:
    yield invalid("model-changed", "digest.model", "not hashing the model", write("../inputs/model.gguf", MODEL + "!"))
    yield invalid("model-emptied", "digest.model", "skipping an empty model", write("../inputs/model.gguf", ""))
    trailing = write("../inputs/prompt.txt", PROMPT + "\n")
    yield invalid("prompt-changed", "digest.prompt", "not hashing the prompt, or trimming it", trailing)
    for name, catches, edit in (
        ("binary-changed", "not hashing the binary", write(f"../{BINARY}", PROGRAM + "# faster\n")),
        ("binary-absent", "treating a binary that does not exist as not given", remove(f"../{BINARY}")),
        ("binary-not-executable", "not checking that it is executable", special(f"../{BINARY}", executable=False)),
        ("receipt-cut", "matching a digest's start", write(RECEIPT, sha256(PROGRAM)[:63] + "  server\n")),
        ("receipt-long", "ignoring a 65th digit", write(RECEIPT, sha256(PROGRAM) + "0  server\n")),
        ("receipt-second-line", "searching every line", write(RECEIPT, f"{sha256('')}  a\n{sha256(PROGRAM)}  b\n")),
    ):
        yield invalid(name, "digest.binary", catches, edit, binary=True)
