import hashlib
import json
import shutil

import pytest

from servecheck.reference.trace import export_frontier, verify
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
    digests = (hashlib.sha256(text.encode()).hexdigest() for text in (old, new))
    (bundle / MANIFEST).write_text((bundle / MANIFEST).read_text().replace(*digests))


def problems(bundle):
    return "\n".join(verify(bundle).problems)


def test_moved_and_halved(bundle, tmp_path, cli):
    moved = bundle.rename(tmp_path / "moved")
    assert cli("verify", moved) == (0, "verified both halves: 2 requests at 0.5, 3 requests at 1\n", "")
    shutil.rmtree(moved / "private")
    assert "the public half alone" in cli("verify", moved)[1]
    assert cli("verify", (moved / "public").rename(tmp_path / "shared"))[0] == 0
    assert cli("verify", moved)[0] == 1
    assert cli("verify", tmp_path / "nowhere")[0] == 2


@pytest.mark.parametrize("name", [CSV, REQUESTS, "public/u0p5/frontier.csv"])
def test_a_changed_or_missing_file(bundle, name):
    (bundle / name).write_bytes((bundle / name).read_bytes()[:-1])
    assert f"{name}: changed since" in problems(bundle)
    (bundle / name).unlink()
    assert f"{name}: missing" in problems(bundle)


def swap_first_ids(text):
    lines = text.splitlines(keepends=True)
    first_ids = [line.rpartition(",")[2].partition("|")[0] for line in lines[1:3]]
    return text.replace(lines[2].split("|")[1], first_ids[0])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text.replace(",70,", ",90,"), "line 3: block_hash_ids has 5 ids, but 90 tokens"),
        (lambda text: text.replace("\n", "\r\n"), "line 1: the header"),
        (lambda text: text.replace(",70,4,", ",70,0,"), "line 3: the request has no output"),
        (lambda text: text.replace(",70,4,", ",70,40891,"), "longer than max_model_len"),
        (lambda text: text.replace("|", "|hello", 1), "line 2: expected a time"),
        (lambda text: text.replace("|", "||", 1), "an id that is empty"),
        (lambda text: text.replace("|", "|999", 1), "more than 128 bits"),
        (lambda text: text + text.splitlines(keepends=True)[1], "4 rows, but selected_requests is 3"),
        (lambda text: text.replace("2.5000", "2.6000"), "the next larger threshold lacks this request"),
        (swap_first_ids, "line 3: an id had another parent"),
    ],
)
def test_a_forged_public_half(bundle, change, cause):
    shutil.rmtree(bundle / "private")
    forge(bundle, CSV, change)
    assert cause in problems(bundle)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"arrived_at":2.5', '"arrived_at":2.6', "line 1: arrived_at differs"),
        ('"input_length":70', '"input_length":71', "line 2: input_length differs"),
        ('"output_length":4', '"output_length":5', "output_length differs"),
        ('"session_id":', '"session_id":1', "session_id differs"),
        ('_ids":[', '_ids":[1,', "runtime_block_ids differs"),
        ('"max_tokens":', '"max_tokens":1', "max_tokens must equal"),
        ('"ignore_eos":true', '"ignore_eos":1', "ignore_eos must be true"),
        ('"body":', '"bod":', "body must be an object"),
        ('"source_index":2', '"source_index":1', "row_vector_sha256"),
        ('"source_index":2', '"source_index":0', "source_index must rise"),
        ("}}\n", "}}\n{}\n", "arrived_at is missing"),
    ],
)
def test_private_against_public(bundle, old, new, cause):
    forge(bundle, REQUESTS, lambda text: text.replace(old, new))
    assert cause in problems(bundle)


@pytest.mark.parametrize(("rows", "cause"), [([0, 1], "ends before"), ([0, 1, 2, 2], "the public CSV lacks")])
def test_private_rows_are_counted(bundle, rows, cause):
    forge(bundle, REQUESTS, lambda text: "".join(text.split("\n")[row] + "\n" for row in rows))
    assert cause in problems(bundle)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.pop("source"), "'source' is a required property"),
        (lambda m: m.update(status="fail"), "failed its contract checks"),
        (lambda m: m["block_contract"]["failures"].update(input_length_mismatches=2), "input_length_mismatches is 2"),
        (lambda m: m["block_contract"].update(unique_runtime_identities=99), "unique_runtime_identities is 99"),
        (lambda m: m["source"].update(requests=9), "does not add up"),
        (lambda m: m["thresholds"][0].update(request_rate=1), "request_rate 1 does not fit"),
        (lambda m: m["thresholds"][0].update(sampling_u_max=float("nan")), "threshold nan"),
        (lambda m: m["thresholds"].append(m["thresholds"][0]), "share a folder"),
        (lambda m: m.update(example=PROMPTS[1][10:73]), "manifest.json: public, but holds text"),
    ],
)
def test_a_wrong_manifest(bundle, change, cause):
    edit_manifest(bundle, change)
    assert cause in problems(bundle)


@pytest.mark.parametrize("text", [PROMPTS[1][33:96], json.dumps([PROMPTS[0]]), PROMPTS[2], '{"prompt": "x"}'])
def test_a_prompt_in_another_public_file(bundle, text):
    (bundle / "public/u1/.debug").write_bytes(f"see: {text}".encode())
    assert ".debug: public, but" in problems(bundle)


def test_a_link_to_the_private_half(bundle):
    (bundle / "public/all").symlink_to("../private")
    assert "a link to a folder" in problems(bundle)


def test_harmless_files_and_open_permissions_are_warnings(bundle):
    (bundle / "public/README").write_text("A day of traffic, sampled by session.\n")
    export_frontier(bundle, bundle / "public/run.csv")
    for path in (bundle / REQUESTS, *(bundle / REQUESTS).parents[:2]):
        path.chmod(0o755)
    result = verify(bundle)
    assert (result.problems, len(result.warnings)) == ([], 3)
