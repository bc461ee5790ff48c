"""A run replaces an earlier bundle of its own kind, and loses no other file."""

import json

import pytest

from tests.trace.samples import TOKENIZER, files_of, request

PREPARE = "prepare", "--model", TOKENIZER, "--sampling-u-max", 1
IMPORT = "import", "--format", "Mooncake"


def test_an_import_without_text_leaves_a_bundle_with_prompts_alone(bundle, write_rows, cli):
    before = files_of(bundle)
    code, _, err = cli(*IMPORT, "--trace", write_rows(request(1, [0])), "--output-root", bundle)
    assert (code, files_of(bundle)) == (2, before)
    assert "holds a bundle with prompts" in err


@pytest.mark.parametrize("command", [PREPARE, IMPORT, ("import", "--format", "prompts", "--model", TOKENIZER)])
@pytest.mark.parametrize("name", ["private/u0p1/real_requests.jsonl", "public/u1/frontier.csv", "public/manifest.json"])
def test_the_trace_itself_is_never_lost(trace, tmp_path, cli, command, name):
    (path := tmp_path / "out" / name).parent.mkdir(parents=True)
    path.write_bytes(trace.read_bytes())
    assert cli(*command, "--trace", path, "--output-root", tmp_path / "out")[0] == 2
    assert files_of(tmp_path / "out") == {name: trace.read_bytes()}


@pytest.mark.parametrize(
    ("command", "name"),
    [(IMPORT, "public/manifest.json"), (PREPARE, "public/manifest.json"), (PREPARE, "private/manifest.json")],
)
def test_another_projects_manifest_is_not_replaced(trace, tmp_path, cli, command, name):
    (path := tmp_path / "site" / name).parent.mkdir(parents=True)
    path.write_text(text := json.dumps({"name": "My app", "icons": []}))
    code, _, err = cli(*command, "--trace", trace, "--output-root", tmp_path / "site")
    assert (code, files_of(tmp_path / "site")) == (2, {name: text.encode()})
    assert str(path) in err


def test_an_import_replaces_an_earlier_import(imported):
    imported("mooncake", [request(1, [0])], sampling_u_max=[0.5, 1])
    assert sorted(files_of(imported("mooncake", [request(2, [0])]))) == [
        "public/manifest.json",
        "public/u1/frontier.csv",
    ]


@pytest.mark.parametrize("command", [PREPARE, IMPORT])
def test_a_run_that_drops_every_row_fails(trace, tmp_path, cli, command):
    code, _, err = cli(*command, "--trace", trace, "--output-root", tmp_path / "out", "--max-model-len", 1)
    assert (code, (tmp_path / "out").exists()) == (1, False)
    assert "no request is left; dropped 4 of 4 rows: 3 too long, 1 without output" in err
