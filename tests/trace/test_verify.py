import hashlib
import json
import re
import shutil

import pytest

from servecheck.reference.trace import export_frontier, verify
from servecheck.reference.trace.verification.verifying import RULES
from tests.support import rules_with
from tests.trace.samples import vector

CSV, REQUESTS, MANIFEST = "public/u1/frontier.csv", "private/u1/real_requests.jsonl", "public/manifest.json"
PROMPTS = [json.loads(row["request"])["body"]["prompt"] for row in vector("plain").expect["eligible"]]


def edit_manifest(bundle, change):
    manifest = json.loads((bundle / MANIFEST).read_text())
    change(manifest)
    (bundle / MANIFEST).write_text(json.dumps(manifest))


def forge(bundle, name, change):
    """Change a file, and make the manifest's digest fit."""
    old = (bundle / name).read_text()
    (bundle / name).write_text(new := change(old))
    digests = [hashlib.sha256(text.encode()).hexdigest() for text in (old, new)]
    for manifest in bundle.glob("*/manifest.json"):
        manifest.write_text(manifest.read_text().replace(*digests))


def problems(bundle):
    result = verify(bundle)
    assert {each.rule for each in result.findings} <= set(RULES)
    return "\n".join(f"{each.rule} {text}" for each, text in zip(result.findings, result.problems, strict=True))


def finds(bundle, pattern):
    assert re.search(pattern, found := problems(bundle)), found


@pytest.fixture
def reported(cli, tmp_path):
    """The exit code, the JSON report, and all that the three forms of the report say."""

    def run(folder):
        files = tmp_path / "report.json", tmp_path / "report.html"
        code, out, _ = cli("verify", folder, "--json", files[0], "--html", files[1])
        return code, json.loads(files[0].read_text()), out + "".join(path.read_text() for path in files)

    return run


def test_a_rule_passes_only_on_evidence(bundle, reported):
    unseen = {"trace.identity.hash", "trace.selection.threshold"}
    code, report, _ = reported(bundle)
    assert (code, rules_with(report, "undecided"), rules_with(report, "passed")) == (0, unseen, set(RULES) - unseen)
    unseen |= {"trace.files.requests", "trace.selection.order", "trace.privacy.no-public-text"}
    assert rules_with(reported(bundle / "public")[1], "undecided") == unseen
    (bundle / CSV).unlink()
    assert rules_with(reported(bundle)[1], "passed") == {"trace.manifest.keys", "trace.checks.verdict"}
    (bundle / MANIFEST).write_text("{")
    code, report, _ = reported(bundle)
    assert (code, rules_with(report, "failed"), rules_with(report, "passed")) == (1, {"trace.manifest.keys"}, set())


def test_a_finding_in_the_report(bundle, reported):
    forge(bundle, REQUESTS, lambda text: text.replace('"input_length":70', '"input_length":71'))
    code, report, text = reported(bundle)
    (finding,) = (each for case in report["cases"] for each in case["findings"])
    assert (code, finding["expected"], finding["actual"]) == (1, "input_length 70", "71")
    assert finding["where"] == f"{bundle / REQUESTS}, line 2, against line 3 of the CSV"
    assert "FAILED  trace.files.requests (MUST)" in text


def test_a_report_does_not_replace_the_bundle(bundle, cli):
    assert [cli("verify", bundle, "--json", bundle / name)[0] for name in (MANIFEST, CSV, REQUESTS)] == [2, 2, 2]
    assert problems(bundle) == ""


SECRET = PROMPTS[1][:70]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda bundle: edit_manifest(bundle, lambda m: m.update(status=SECRET)),
        lambda bundle: edit_manifest(bundle, lambda m: m.update(thresholds={"text": SECRET})),
        lambda bundle: edit_manifest(bundle, lambda m: m["source"]["dropped_requests"].update({SECRET: None})),
        lambda bundle: edit_manifest(bundle, lambda m: m["block_contract"]["failures"].update({SECRET: 1})),
        lambda bundle: forge(bundle, CSV, lambda text: SECRET + text),
        lambda bundle: forge(bundle, CSV, lambda text: text + SECRET),
        lambda bundle: forge(bundle, REQUESTS, lambda text: text.replace("true", json.dumps(SECRET))),
        lambda bundle: forge(bundle, REQUESTS, lambda text: text.replace('"}}', "").replace("}}", "")),
        lambda bundle: (bundle / "public/notes").write_text(SECRET),
        lambda bundle: (bundle / "public" / SECRET).write_text('{"prompt": "x"}'),
    ],
)
def test_no_prompt_text_reaches_a_report(bundle, reported, spoil):
    spoil(bundle)
    code, _, text = reported(bundle)
    assert code == 1
    assert not [start for start in range(55) if SECRET[start : start + 16] in text]


def test_a_moved_bundle_and_a_public_half_alone_verify(bundle, tmp_path, cli):
    moved = bundle.rename(tmp_path / "moved")
    code, out, err = cli("verify", moved)
    assert (code, out.splitlines()[0], err) == (0, "verified both halves: 2 requests at 0.5, 3 requests at 1", "")
    shutil.rmtree(moved / "private")
    assert "the public half alone" in cli("verify", moved)[1]
    assert cli("verify", (moved / "public").rename(tmp_path / "shared"))[0] == 0
    assert cli("verify", moved)[0] == 1
    assert cli("verify", tmp_path / "nowhere")[0] == 2


@pytest.mark.parametrize("name", [CSV, REQUESTS, "public/u0p5/frontier.csv"])
def test_a_changed_or_missing_file(bundle, name):
    (bundle / name).write_bytes((bundle / name).read_bytes()[:-1])
    finds(bundle, f"manifest.digests .*{name}: .*, got {hashlib.sha256((bundle / name).read_bytes()).hexdigest()}")
    (bundle / name).unlink()
    finds(bundle, f"files.layout .*{name}: .* no such file")


def swap_first_ids(text):
    lines = text.splitlines(keepends=True)
    first_ids = [line.rpartition(",")[2].partition("|")[0] for line in lines[1:3]]
    return text.replace(f"|{lines[2].split('|')[1]}|", f"|{first_ids[0]}|")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.replace(",70,", ",90,"), "identity.blocks .*line 3: expected 6 ids for 90 .*got 5"),
        (lambda text: text.replace("\n", "\r\n"), "files.frontier .*line 1: expected the header"),
        (lambda text: text.replace(",70,4,", ",70,0,"), "selection.output .*line 3"),
        (lambda text: text.replace(",70,4,", ",70,40891,"), "length-limit .*line 3: .*40960.*got 40961"),
        (lambda text: text.replace("|", "|hello", 1), "files.frontier .*line 2: expected a time"),
        (lambda text: text.replace("|", "||", 1), "files.frontier .*an id that is empty"),
        (lambda text: text.replace("|", "|" + "9" * 160, 1), "identity.hash .*at most 512 bits"),
        (lambda text: text + text.splitlines(keepends=True)[1], "manifest.facts .*the 3 rows .*got 4"),
        (lambda text: text.replace("2.5000", "2.6000"), "selection.threshold .*u0p5/frontier.csv, line 2"),
        (swap_first_ids, "identity.hash .*line 3: .*another parent"),
    ],
)
def test_a_forged_public_half(bundle, change, cause):
    shutil.rmtree(bundle / "private")
    forge(bundle, CSV, change)
    finds(bundle, cause)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"arrived_at":2.5', '"arrived_at":2.6', "files.requests .*line 2, .*another arrived_at"),
        ('"input_length":70', '"input_length":71', "line 2, .*input_length 70, got 71"),
        ('"output_length":4', '"output_length":5', "output_length 4, got 5"),
        ('4,"session_id":', '4,"session_id":1', "another session_id"),
        ('_ids":[', '_ids":[1,', "runtime_block_ids of length 4, got 5"),
        ('"max_tokens":', '"max_tokens":1', "expected max_tokens"),
        ('"ignore_eos":true', '"ignore_eos":1', "expected ignore_eos true"),
        ('"body":', '"bod":', "files.requests .*line 1: .*body must be an object"),
        ('"source_index":2', '"source_index":1', "manifest.digests .*row_vector_sha256"),
        ('"source_index":2', '"source_index":0', "selection.order .*got 0, then 0"),
        ("}}\n", "}}\n{}\n", "files.requests .*line 2: .*body must be"),
    ],
)
def test_private_against_public(bundle, old, new, cause):
    forge(bundle, REQUESTS, lambda text: text.replace(old, new))
    finds(bundle, cause)


@pytest.mark.parametrize(
    ("rows", "cause"), [([0, 1], "line 4 of the CSV, got its end"), ([0, 1, 2, 2], "line 4: .*CSV lacks")]
)
def test_private_rows_are_counted(bundle, rows, cause):
    forge(bundle, REQUESTS, lambda text: "".join(text.split("\n")[row] + "\n" for row in rows))
    finds(bundle, cause)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.pop("source"), "manifest.keys .*'source' is a required property"),
        (lambda m: m["source"].update(requests="9"), "at /source/requests: is not of type 'integer'"),
        (lambda m: m["source"].update(requests=-1), "at /source/requests: is less than the minimum of 0"),
        (lambda m: m.update(status="fail"), "checks.verdict .*its status is fail"),
        (lambda m: m["block_contract"]["failures"].update(input_length_mismatches=2), "input_length_mismatches is 2"),
        (lambda m: m["block_contract"].update(unique_runtime_identities=99), "manifest.facts .*the 99 different"),
        (lambda m: m["source"].update(requests=9), "manifest.facts .*dropped_requests: expected 6 in all"),
        (lambda m: m["thresholds"][0].update(request_rate=1), "manifest.facts .*request_rate 2 / 18.5, got 1"),
        (lambda m: m["thresholds"][0].update(sampling_u_max=float("nan")), "sampling_u_max: is not of type"),
        (lambda m: m["thresholds"].append(m["thresholds"][0]), "share a folder"),
        (lambda m: m.update(example=PROMPTS[1][10:73]), "no-public-text .*manifest.json: .*text of the prompt"),
    ],
)
def test_a_wrong_manifest(bundle, change, cause):
    edit_manifest(bundle, change)
    finds(bundle, cause)


@pytest.mark.parametrize("text", [PROMPTS[1][33:96], json.dumps([PROMPTS[0]]), PROMPTS[2], '{"prompt": "x"}'])
def test_a_prompt_in_another_public_file(bundle, text):
    (bundle / "public/u1/.debug").write_bytes(f"see: {text}".encode())
    finds(bundle, "no-public-text .*debug: expected no prompt text")


def test_ids_that_share_other_blocks_than_the_private_ones(bundle):
    def share_a_first_block(text):
        first, second, _ = (json.loads(line)["runtime_block_ids"][0] for line in text.splitlines())
        return text.replace(str(second), str(first))

    forge(bundle, REQUESTS, share_a_first_block)
    finds(bundle, "files.requests .*line 2, .*other runtime_block_ids")


def test_the_digests_of_the_private_files_are_needed(bundle):
    (bundle / "private/manifest.json").unlink()
    finds(bundle, "files.layout .*private/manifest.json")


def test_a_link_to_the_private_half(bundle):
    (bundle / "public/all").symlink_to("../private")
    finds(bundle, "no-public-text .*a link to a folder")


def test_harmless_files_and_open_permissions_are_warnings(bundle):
    (bundle / "public/README").write_text("A day of traffic, sampled by session.\n")
    export_frontier(bundle, bundle / "public/run.csv")
    for path in (bundle / REQUESTS, *(bundle / REQUESTS).parents[:2]):
        path.chmod(0o755)
    result = verify(bundle)
    assert (result.problems, len(result.warnings)) == ([], 3)
