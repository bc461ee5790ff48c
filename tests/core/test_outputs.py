"""No slip on the command line makes an output destroy another file."""

import shutil

import pytest

from servecheck import cli
from servecheck.reference.errors import UsageError
from servecheck.reference.files import read_files
from servecheck.reference.outputs import Format, check_outputs
from tests.support import ROOT, servecheck

SAMPLES = {
    "a.jsonl": "cache/picks.jsonl",
    "b.jsonl": "cache/picks.jsonl",
    "a.q4rt": "cache/small.q4rt",
    "b.q4rt": "cache/small.q4rt",
    "routes.csv": "cache/routes.csv",
    "keep.txt": "cache/keep.txt",
    "one.jsonl": "dspk/capture.jsonl",
    "two.jsonl": "dspk/capture.jsonl",
    "profile.json": "gate/finch.json",
    "adapter.py": "codec/adapter.py",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name, sample in SAMPLES.items():
        shutil.copy(ROOT / "examples" / sample, tmp_path / name)
    (tmp_path / "index.html").write_text("<!DOCTYPE html>\n<title>My site</title>")
    (tmp_path / "paper.pdf").write_text("%PDF-1.7\n/Creator (TeX)")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "command",
    [
        "cache import a.jsonl b.jsonl",
        "cache plan --json a.q4rt b.q4rt",
        "cache plan --csv routes.csv b.q4rt",
        "cache sweep --json profile.json b.q4rt",
        "cache sweep --plot paper.pdf b.q4rt",
        "audit --html one.jsonl two.jsonl",
        "audit --html index.html two.jsonl",
        "run gate --junit a.jsonl",
        "run gate --write-known-failures adapter.py",
        "run gate --write-known-failures keep.txt",
        "spec export c -o adapter.py",
    ],
)
def test_a_file_of_another_format_is_not_replaced(folder, capsys, command):
    before = read_files(folder)
    assert cli.main(command.split()) == 2
    assert "would be lost" in capsys.readouterr().err
    assert read_files(folder) == before


def test_standard_input_is_not_replaced(folder):
    before = read_files(folder)
    with (folder / "one.jsonl").open() as capture:
        done = servecheck("audit", "-", "--json", "one.jsonl", stdin=capture)
    assert (done.returncode, "is an input" in done.stderr, read_files(folder)) == (2, True, before)


@pytest.mark.parametrize(
    "command",
    [
        "cache import a.jsonl out",
        "cache plan b.q4rt --expert-bytes 1MiB --top-k 2 --json out --csv out.csv --plot out.pdf",
        "cache sweep b.q4rt --top-k 2 --policies lru --json out --csv out.csv --plot out.svg",
        "audit one.jsonl --json out --html out.html",
        "spec export c -o out",
    ],
)
def test_an_empty_file_and_an_earlier_output_are_replaced(folder, command):
    (folder / "out").touch()
    assert (cli.main(command.split()), cli.main(command.split())) == (0, 0)
    assert (folder / "out").stat().st_size


def test_an_input_is_recognised_under_another_name(folder):
    (folder / "link.q4rt").hardlink_to(folder / "a.q4rt")
    with pytest.raises(UsageError, match="is an input"):
        check_outputs({Format.Q4RT: folder / "link.q4rt"}, ["a.q4rt"])


@pytest.mark.parametrize("text", ["# none yet", "\ufeff# a\r\n\r\n Gate:one[a]  # why\r\n", "dspk.tcp.newest-wins"])
def test_a_known_failures_file_is_recognised_as_people_save_it(tmp_path, text):
    (tmp_path / "known").write_text(text)
    assert Format.KNOWN_FAILURES.describes(tmp_path / "known")
