"""The public half of a bundle tells nothing about the text, the users or the host."""

import base64
import gzip
import hashlib
import json
import shutil
import socket
from pathlib import Path

import pytest

from servecheck.reference import trace as library
from servecheck.reference.trace import ImportOptions, PrepareOptions, block_identities, import_trace, prepare
from servecheck.reference.trace.ingest import preparing
from servecheck.vectors.trace.tokenizer import tokens_of
from tests.trace.samples import TOKENIZER, files_of, request, rows_of

STORED = Path(__file__).with_name("stored")
TEMPLATE = "<|im_start|>user\nMy one-time code is {}<|im_end|>\n<|im_start|>assistant\n"
# These have the same number of tokens, so the lengths in the public half fit them all.
SECRET, GUESSES = "480973", ["903487", "480973", "480974", "777777"]
CHAT_ID, DATE = 918273645, 1_766_664_000.5


def log_row(code):
    prompt = TEMPLATE.format(code)
    length = len(tokens_of(prompt))
    return request(length, [55], DATE, chat_id=CHAT_ID, parent_chat_id=-1, sampling_u=0.5, prompt=prompt)


@pytest.fixture(params=["prepare", "import"])
def make(request, write_rows, tmp_path, monkeypatch):
    """Makes a bundle from a log that holds one code, and returns the bundle's folder."""
    tokenizer = preparing.load_tokenizer(TOKENIZER)
    monkeypatch.setattr(preparing, "load_tokenizer", lambda *arguments: tokenizer)

    def run(code, name, **options):
        if request.param == "prepare":
            prepare(write_rows(log_row(code)), TOKENIZER, tmp_path / name, PrepareOptions(**options))
        else:
            options = ImportOptions(model=TOKENIZER, **options)
            import_trace(write_rows(log_row(code)), "prompts", tmp_path / name, options)
        return tmp_path / name

    return run


def confirmed_guesses(make, public):
    """The guesses for which someone with the tokenizer, the template and the rest of the log finds a match."""
    published = b"".join(files_of(public).values()).decode()
    confirmed = []
    for guess in GUESSES:
        own = make(guess, "guess", redact=False)
        manifest = json.loads((own / "public/manifest.json").read_text())
        evidence = [manifest["source"]["trace_sha256"], manifest["thresholds"][0]["row_vector_sha256"]]
        evidence += [hashlib.sha256(data).hexdigest() for data in files_of(own / "private").values()]
        evidence.append(str(block_identities(tokens_of(TEMPLATE.format(guess)))[-1]))
        if any(each in published for each in evidence):
            confirmed.append(guess)
    return confirmed


def test_a_guessed_prompt_can_be_confirmed_only_without_redaction(make):
    assert confirmed_guesses(make, make(SECRET, "open", redact=False) / "public") == [SECRET]
    assert confirmed_guesses(make, make(SECRET, "default") / "public") == []


def test_the_public_half_is_the_same_for_every_secret(make):
    """This rules out every way of confirming a guess, and not only those that the test above tries."""
    halves = [files_of(make(code, f"bundle-{code}") / "public") for code in GUESSES]
    assert all(half == halves[0] for half in halves)


def test_the_public_half_names_no_user_date_host_or_path(make, tmp_path):
    folder = make(SECRET, "bundle")
    published = b"".join(files_of(folder / "public").values()).decode()
    for private in (str(CHAT_ID), str(int(DATE)), f'"{socket.gethostname()}"', str(tmp_path), "rows.jsonl", "assets"):
        assert private not in published
    assert {path.stat().st_mode & 0o077 for path in (folder / "private", *(folder / "private").rglob("*"))} == {0}


def test_an_import_publishes_no_source_id_chat_id_or_date(write_rows, tmp_path):
    def public_half(ids, chat, day):
        rows = [
            request(20, ids[:2], f"2025-01-{day}T08:00:00Z", chat_id=chat, parent_chat_id=-1),
            request(40, ids, f"2025-01-{day}T08:00:03Z", chat_id=chat + 1, parent_chat_id=chat),
        ]
        assert import_trace(write_rows(*rows), "bailian", tmp_path / str(day))["source"]["warnings"]
        return files_of(tmp_path / str(day))

    half = public_half([7001, 7002, 7003], 500, 30)
    assert half == public_half([2**70, -5, 3], 9000, 31)
    assert half["public/u1/frontier.csv"].splitlines()[1:] == [
        b"0.000000000000,20,1,0,0|1",
        b"3.000000000000,40,1,0,0|2|3",
    ]


def test_redaction_changes_no_hit_rate(imported):
    rows = [request(600 + 40 * n, [n % 3, 10 + n % 7], 1_766_664_000_000 - 250 * (n % 9)) for n in range(10)]
    redacted, plain = (library.report(imported("mooncake", rows, redact=flag), capacities=[]) for flag in (True, False))
    assert redacted.summary == plain.summary
    assert redacted.summary["hit_tokens"] > 0


def test_an_export_of_an_unredacted_bundle_has_no_chat_id_or_date(imported, cli, tmp_path):
    folder = imported("bailian", [request(16, [1], DATE, chat_id=CHAT_ID)], redact=False)
    for form, flags, expected in [
        ("frontier", [], "0.000000000000,16,1,0,[0]"),
        ("frontier", ["--no-redact"], f"{DATE:.12f},16,1,{CHAT_ID},[0]"),
        ("mooncake", [], json.dumps(request(16, [0]))),
    ]:
        assert cli("export", folder, "--format", form, "--output", tmp_path / form, *flags)[0] == 0
        assert (tmp_path / form).read_text().splitlines()[-1] == expected


def test_a_rerun_opens_no_file_to_others(bundle, trace):
    (bundle / "public/u1/frontier.csv").chmod(0o600)
    prepare(trace, TOKENIZER, bundle)
    assert (bundle / "public/u1/frontier.csv").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("kind", ["prepared", "imported"])
@pytest.mark.parametrize("release", ["0ba82bb", "64b87d1"])
def test_a_stored_bundle_opens_with_a_warning(release, kind, tmp_path, cli):
    folder = shutil.copytree(STORED / release / kind, tmp_path / "stored")
    for half in (folder, folder / "public"):
        code, _, err = cli("verify", half)
        assert code == 0
        assert "a guessed prompt can be confirmed" in err and "servecheck trace export" in err
    assert library.report(folder).summary == json.loads((STORED / release / f"{kind}.report.json").read_text())
    assert cli("export", folder, "--output", tmp_path / "run.csv")[0] == 0


def test_no_redact_gives_the_files_of_the_releases(tmp_path):
    examples = Path(__file__).parents[2] / "examples/trace"
    options = PrepareOptions(sampling_u_max=[0.5, 1], redact=False)
    prepare(examples / "chats.jsonl", examples / "tokenizer", tmp_path / "prepared", options)
    import_trace(examples / "mooncake.jsonl", "mooncake", tmp_path / "imported", ImportOptions(redact=False))
    for kind in ("prepared", "imported"):
        ours, stored = files_of(tmp_path / kind), files_of(STORED / "64b87d1" / kind)
        assert ours | {"public/manifest.json": b""} == stored | {"public/manifest.json": b""}
        assert len(rows_of(tmp_path / kind)) == 4


@pytest.mark.parametrize(
    "encode",
    [gzip.compress, lambda log: log.decode().encode("utf-16"), base64.encodebytes, None],
    ids=["gzip", "utf-16", "base64", "broken-link"],
)
def test_verify_fails_a_public_file_that_it_cannot_search(bundle, trace, encode):
    if encode:
        (bundle / "public/log").write_bytes(encode(trace.read_bytes()))
    else:
        (bundle / "public/log").symlink_to("elsewhere")
    for folder in (bundle, bundle / "public"):
        (finding,) = library.verify(folder).findings
        assert (finding.rule, finding.where) == ("trace.privacy.no-public-text", str(bundle / "public/log"))
