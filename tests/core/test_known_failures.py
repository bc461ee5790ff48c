from pathlib import Path

import pytest

from servecheck.conformance.known import KnownFailures
from servecheck.reference.errors import UsageError

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize(
    ("cases", "listed", "arguments", "code", "message"),
    [
        ("breaks_must keeps_must", "gate:breaks_must", [], 0, "1 passed, 1 known"),
        ("breaks_must breaks_assert keeps_must", "gate.toy.must", [], 0, "1 passed, 2 known"),
        ("breaks_should", "gate.toy.should", ["--strict"], 0, "1 known"),
        ("breaks_must breaks_assert", "gate:breaks_must", [], 1, "1 failed, 1 known"),
        ("passes", "gate:passes", [], 1, "line 1: gate:passes is listed as a known failure but did not fail"),
        ("keeps_must", "gate.toy.must", [], 1, "did not fail"),
        ("passes", "\ngate:typo", [], 1, "line 2: gate:typo matches no case and no rule"),
        ("passes", "gate.toy.typo", [], 1, "matches no case and no rule"),
        ("passes keeps_must", "gate:keeps_must\ncache:elsewhere", ["-k", "passes"], 0, "1 passed"),
        ("breaks_must rests_on_must", "gate:breaks_must", [], 0, "1 known, 1 not-run"),
        (
            "breaks_must rests_on_must avoids_must",
            "gate:breaks_must\ngate:rests_on_must\ngate:avoids_must",
            [],
            0,
            "PASS",
        ),
        ("breaks_must rests_on_must", "", [], 1, "so not-run gate.toy.sound"),
        ("keeps_must rests_on_must", "", [], 0, "2 passed"),
        ("has_a_bug", "gate:has_a_bug", [], 2, "could not run"),
    ],
)
def test_the_file_is_strict_both_ways(lab, tmp_path, cases, listed, arguments, code, message):
    (tmp_path / "known.txt").write_text(listed)
    done = lab.run(cases, "--known-failures", "known.txt", "--junit", "r.xml", *arguments, cwd=tmp_path)
    assert (done.returncode, message in done.stdout + done.stderr) == (code, True), done.stdout
    junit = (tmp_path / "r.xml").read_text()
    assert ("<failure" in junit or "<error" in junit) == bool(code)


def test_a_written_file_excuses_its_run(lab, tmp_path):
    cases, path = "passes breaks_must breaks_should", tmp_path / "known.txt"
    assert lab.run(cases, "--write-known-failures", path).returncode == 1
    assert path.read_text().splitlines()[1:] == [
        "gate:breaks_must  # gate.toy.must",
        "gate:breaks_should  # gate.toy.should",
    ]
    text = path.read_text()
    assert lab.run(cases, "--strict", "--known-failures", path, "--write-known-failures", path).returncode == 0
    assert path.read_text() == text


def test_a_run_that_ends_early_keeps_the_old_file(lab, tmp_path):
    (path := tmp_path / "known.txt").write_text("gate:breaks_must\n")
    done = lab.run("unreachable breaks_must", "--write-known-failures", path)
    assert (done.returncode, path.read_text()) == (2, "gate:breaks_must\n")
    assert "is not written" in done.stderr


def test_a_file_as_people_save_it(tmp_path):
    (path := tmp_path / "known.txt").write_bytes(b"\xef\xbb\xbfGate:One \t# why\r\n\r\n# all\r\n  gate.toy.MUST")
    assert KnownFailures.read(path).places == {"gate:one": f"{path}, line 1", "gate.toy.must": f"{path}, line 4"}
    path.write_text("gate:one", encoding="utf-16")
    with pytest.raises(UsageError, match="save it as UTF-8"):
        KnownFailures.read(path)


def test_a_file_of_the_first_release_keeps_working(lab):
    done = lab.run("passes breaks_must breaks_should", "--strict", "--known-failures", STORED / "known-failures.txt")
    assert (done.returncode, "1 passed, 2 known" in done.stdout) == (0, True)


def test_writing_keeps_comments_and_the_entries_that_were_not_selected(lab, tmp_path):
    kept = "# Ours\ngate:breaks_assert  # ticket 7\n\ndspk.tcp.newest-wins\ncache:other\nGate:breaks_must  # ticket 8\n"
    (path := tmp_path / "known.txt").write_text(f"{kept}gate:passes  # fixed since\n")
    lab.run("passes breaks_must breaks_assert breaks_should", "-k", "not breaks_assert", "--write-known-failures", path)
    assert path.read_text() == f"{kept}gate:breaks_should  # gate.toy.should\n"
