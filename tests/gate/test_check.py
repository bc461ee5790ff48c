"""`check_bundle`, on what the vectors leave out: figures by hand, limits, other profiles and free choices."""

import contextlib
import hashlib
import json

import pytest

from servecheck.reference.gate import check_bundle
from servecheck.reference.gate.checks import digests
from servecheck.reference.gate.findings import MAX_FINDINGS_PER_FILE
from servecheck.vectors.gate.builder import PROGRAM, PROMPT, RECEIPT, sha256
from servecheck.vectors.gate.edits import copy, drop, insert, put, remove, replace, rewrite, special, write
from tests.gate.support import FINCH, make_bundle, rules_of

PROGRESS = "gem: prompt prefill {}/{} tokens (50.00%)"


def nested(depth):
    return replace("print-config.json", "{", '{"deep":' + "[" * (depth - 1) + "]" * (depth - 1) + ",", 1)


def test_figures(tmp_path):
    result = check_bundle(make_bundle(tmp_path, cold_seconds=(8, 10, 12), prefix_seconds=(0.25, 0.25, 1))).result
    assert (result["cold"]["mean_first_visible_event_seconds"], result["cold"]["first_visible_cv_pct"]) == (10, 20)
    assert result["cold"]["mean_completion_seconds"] == pytest.approx(31 / 3)
    assert result["prefix_extension"]["first_visible_cv_pct"] == pytest.approx(50 * 3**0.5)
    assert result["prefix_extension"]["cold_to_prefix_visible_speedup"] == 20


def test_every_fault_is_listed_with_its_place(tmp_path):
    bundle = make_bundle(
        tmp_path,
        put("measurement-1.json/http_code", 500),
        put("measurement-1.json/usage/completion_tokens", 9),
        drop("host-monitor-2.ndjson/1/load_per_logical_cpu"),
        put("prefix-stream-3.sse/2/model", "other"),
        replace("prefix-stream-3.sse", "\n", "\r"),
        drop("server-3.log"),
    )
    assert [(f.rule, f.file, f.line, f.pointer, f.actual) for f in check_bundle(bundle).faults] == [
        ("gate.measurement.http-ok", "measurement-1.json", None, "/http_code", "500"),
        ("gate.measurement.token-limit", "measurement-1.json", None, "/usage/completion_tokens", "9"),
        ("gate.host.fields", "host-monitor-2.ndjson", 2, "/load_per_logical_cpu", "nothing"),
        ("gate.stream.one-response", "prefix-stream-3.sse", 5, "/model", '"other"'),
        ("gate.files.present", "server-3.log", None, "", "no such file or directory"),
    ]


@pytest.mark.parametrize(
    ("rule", "edit"),
    [
        (None, nested(256)),
        ("gate.files.limits", nested(257)),
        (
            "gate.host.fields",
            replace("host-preflight-1.json", '"max_load_per_logical_cpu":0.4', '"max_load_per_logical_cpu":1e999'),
        ),
        ("gate.files.one-json-value", replace("print-config.json", ":60,", f":{'9' * 5000},")),
        (None, drop("prefix-request-1.json/messages/1")),
        ("gate.request.history", drop("prefix-request-1.json/messages/0")),
        ("gate.request.history", put("prefix-request-1.json/messages/0/content", "")),
        (None, put("prefix-request-1.json/max_completion_tokens", None)),
        ("gate.request.token-limit", put("prefix-request-1.json/max_completion_tokens", 9)),
        ("gate.request.token-limit", put("prefix-request-1.json/max_tokens", None)),
        (None, put("measurement-1.json/usage/prompt_tokens_details", None)),
        (None, put("measurement-1.json/usage/prompt_tokens_details", {"cached_tokens": None})),
        ("gate.measurement.cached-tokens", put("measurement-1.json/usage/cached_tokens", 32)),
        (None, put("stream-1.sse/1/error", None)),
        (None, put("stream-1.sse/1/choices/0/delta", {"reasoning_content": "hm"})),
        (None, insert("stream-1.sse/1", "no such field: ignored")),
        ("gate.stream.finish", copy("stream-1.sse/5", 5)),
        ("gate.stream.chunks", insert("stream-1.sse/1", "data:")),
        ("gate.stream.chunks", put("stream-1.sse/1/choices/0/delta/content", 5)),
        ("gate.stream.done", rewrite("stream-1.sse", lambda text: text + "data: {}")),
        (None, rewrite("server-1.log", lambda text: text * 2)),
        (None, insert("server-1.log/3", PROGRESS.format(6010, 6019))),
        ("gate.log.order", insert("server-1.log/2", PROGRESS.format(6010, 6019))),
        ("gate.log.order", insert("server-1.log/2", PROGRESS.format(3000, 6000))),
        ("gate.log.order", copy("server-1.log/2", 0)),
        (None, write(RECEIPT, f"\ufeff{sha256(PROGRAM)} *server\r\n")),
        (None, write(RECEIPT, f"\\{sha256(PROGRAM)}  a\\\\b\n")),
        ("gate.doubt.unverified-input", put("gate-config.json/prompt_file", "a\0b")),
        ("gate.files.present", special("summary.json", link="summary.json")),
    ],
)
def test_one_edit(tmp_path, rule, edit):
    checked = check_bundle(make_bundle(tmp_path, edit), tmp_path / "inputs" / "server")
    assert rules_of(checked) == ({rule} if rule else set())


@pytest.mark.parametrize(
    "edit",
    [
        rewrite("stream-1.sse", lambda text: "data: x\n\n" * 5000 + text),
        rewrite("host-monitor-1.ndjson", lambda text: "{}\n" * 5000),
        put("prefix-request-1.json/messages", [0] * 5000),
    ],
)
def test_findings_in_one_file_are_capped(tmp_path, edit):
    faults = [fault for fault in check_bundle(make_bundle(tmp_path, edit)).faults if not fault.is_warning]
    assert len(faults) == MAX_FINDINGS_PER_FILE
    assert "no more than 100" in faults[-1].actual


def test_a_link_to_the_outside_is_followed_but_never_quoted(tmp_path):
    bundle = make_bundle(tmp_path)
    outside = (bundle / "measurement-1.json").rename(tmp_path / "private.json")
    (bundle / "measurement-1.json").symlink_to(outside)
    assert check_bundle(bundle).passed
    for text in (outside.read_text().replace("{", '{"SECRET":"SECRET",', 1), '{"SECRET":1,"SECRET":1}'):
        outside.write_text(text)
        checked = check_bundle(bundle)
        assert not checked.passed
        assert "SECRET" not in repr(checked)


def test_a_large_model_is_hashed_with_progress(tmp_path, monkeypatch):
    size, steps = 3 * digests.BLOCK_BYTES + 5, []
    monkeypatch.setattr(digests, "PROGRESS_FROM_BYTES", size)
    digest = put("gate-config.json/model_sha256", hashlib.sha256(bytes(size)).hexdigest())
    bundle = make_bundle(tmp_path, digest, special("../inputs/model.gguf", zeros=size))
    checked = check_bundle(bundle, progress=lambda _, total: contextlib.nullcontext(lambda n: steps.append(n / total)))
    assert checked.result["model_digest_verified"]
    assert (len(steps), sum(steps)) == (4, pytest.approx(1))


@pytest.mark.parametrize("schema", [1, 4])
def test_another_engine_with_five_repetitions(tmp_path, schema):
    bundle = make_bundle(tmp_path, profile=str(FINCH), schema=schema)
    assert json.loads((bundle / "print-config.json").read_text())["kv_bytes"] == 12288 * 128 * 1024
    result = check_bundle(bundle, profile=FINCH, strict=True).result
    assert (result["engine"], result["repetitions"]) == ("finch-cuda", 5)
    assert result["cold"]["mean_first_visible_event_seconds"] == pytest.approx(21.9)
    assert "gate.config.profile" in rules_of(check_bundle(bundle))


@pytest.mark.parametrize(
    ("rule", "edit"),
    [
        ("gate.measurement.http-ok", put("measurement-5.json/http_code", 500)),
        ("gate.log.lines", replace("server-4.log", "n=6000\n", "n=60001\n")),
    ],
)
def test_faults_under_another_profile(tmp_path, rule, edit):
    assert rules_of(check_bundle(make_bundle(tmp_path, edit, profile=str(FINCH)), profile=FINCH)) == {rule}


def test_an_error_field_is_quoted(tmp_path):
    (fault,) = check_bundle(make_bundle(tmp_path, insert("stream-1.sse/2", "error: out of memory"))).faults
    assert (fault.rule, fault.line, fault.actual) == ("gate.stream.no-error", 5, '"out of memory"')


def test_a_prompt_that_moved_into_the_bundle_is_still_compared(tmp_path):
    moved = remove("../inputs/prompt.txt"), write("prompt.txt", PROMPT)
    bundle = make_bundle(tmp_path, *moved, put("prefix-request-1.json/messages/0/content", "hi"))
    assert "gate.request.history" in rules_of(check_bundle(bundle))


def test_the_users_profile_replaces_the_bundles_own(tmp_path):
    assert "gate.config.profile" in rules_of(check_bundle(make_bundle(tmp_path, schema=5), profile=FINCH))


def test_a_profile_without_a_part_says_so_for_an_older_bundle_too(tmp_path):
    profile = json.loads(FINCH.read_text())
    del profile["kv_terms"]
    (tmp_path / "less.json").write_text(json.dumps(profile))
    result = check_bundle(make_bundle(tmp_path / "run", profile=str(FINCH)), profile=tmp_path / "less.json").result
    assert result["checks_not_made"] == ["kv-size"]


def test_a_bundles_own_log_texts_cannot_stall_the_check(tmp_path):
    texts = {"prefill_done": "{tokens}", "cache_hit": "{reused}", "prefill_progress": "{done}" * 50 + "x{tokens}"}
    logs = (write(f"server-{number}.log", "1" * 2000) for number in (1, 2, 3))
    bundle = make_bundle(tmp_path, put("profile.json/log", texts), *logs, schema=5)
    assert rules_of(check_bundle(bundle)) == {"gate.log.lines"}
