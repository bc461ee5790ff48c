import json
import shutil
import subprocess

import pytest

from servecheck.reference.files import read_files
from tests.core.lab import Lab
from tests.support import respecting_permissions

DEFINITIONS, RULES, LAYOUTS = "vectors/gate/definitions.py", "spec/gate/rules.toml", "spec/gate/layouts.py"
BUMP = "spec/gate/__init__.py", "VERSION = 1", "VERSION = 2"
NEW_RESULT = DEFINITIONS, '{"sum": 3}', '{"sum": 4}'
NEW_CASE = DEFINITIONS, "SUMS = [", 'SUMS = [Vector("big", ("gate.toy.sound",), "Overflow.", {}, {"sum": 9}),'
NEW_RULE = (
    RULES,
    '["gate.toy.must"]',
    '["gate.toy.new"]\nlevel = "MUST"\nside = "checker"\ntext = "A."\n["gate.toy.must"]',
)


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("released"))
    assert regenerate(lab, "--release").returncode == 0
    return lab


@pytest.fixture
def released(first_release, tmp_path):
    lab = Lab(tmp_path / "lab")
    for part in ("spec/gate", "vectors/gate"):
        shutil.copytree(first_release.package / part, lab.package / part, dirs_exist_ok=True)
    return lab


def regenerate(lab, *options):
    return lab("vectors", "regenerate", "gate", *options)


def problems(lab):
    done = lab("vectors", "check", "gate")
    assert done.returncode == bool(done.stderr)
    return done.stderr


def test_a_first_version_is_a_draft_until_it_is_released(tmp_path):
    lab = Lab(tmp_path)
    assert regenerate(lab).stdout.startswith("gate v1: written, a draft\n")
    lab.edit(*NEW_RESULT)
    assert regenerate(lab).stdout.endswith("  gate.toy.sound\n    changed sums/small (expect)\n")
    assert "gate v1 is not released" in problems(lab)


def test_regenerating_a_release_changes_nothing(released):
    before = read_files(released.package)
    assert regenerate(released).stdout == "gate v1: unchanged, released\n"
    assert (problems(released), read_files(released.package)) == ("", before)
    assert regenerate(released, "--draft").returncode == 2


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (NEW_RESULT, "changed sums/small (expect)"),
        ((DEFINITIONS, '{"sum": 3}', '{"sum": 3.0}'), "changed sums/small (expect)"),
        ((DEFINITIONS, "[1, 2]", "[2, 1]"), "changed sums/small (input)"),
        ((DEFINITIONS, '"sums": SUMS', '"sums": SUMS[:1]'), "removed sums/empty"),
        ((DEFINITIONS, r"\x02", r"\x03"), "changed file assets/terms.bin"),
        (("vectors/gate/schemas/sums.schema.json", "number", "integer"), "changed file schemas/sums.schema.json"),
        (("spec/gate/schemas/profile.schema.json", "name", "title"), "changed schema profile.schema.json"),
        ((RULES, "It adds up.", "It adds."), "changed rule gate.toy.sound"),
        ((RULES, "SHOULD", "MUST"), "changed rule gate.toy.should"),
        (NEW_RULE, "added rule gate.toy.new"),
        ((LAYOUTS, '"length" / Int32ul', '"length" / Int16ul'), "changed layout HEADER"),
        ((LAYOUTS, "< LIMIT", "<= LIMIT"), "changed layout MESSAGE"),
        ((LAYOUTS, "FAST = 1", "FAST = 1\n    WIDE = 2"), "changed layout Capability"),
        ((LAYOUTS, "LIMIT = 100", "LIMIT = 0"), "changed layout LIMIT"),
        ((*NEW_CASE[:2], NEW_CASE[2].replace("9", '"9"')), "case sums/big breaks its schema at /expect/sum"),
        ((*NEW_CASE[:2], NEW_CASE[2].replace("sound", "typo")), "unknown rule gate.toy.typo"),
        ((*NEW_CASE[:2], NEW_CASE[2].replace("big", "empty").replace("{}", "[]")), "sums.json breaks"),
        ((DEFINITIONS, "SUMS = [", "SUMS = [1 / 0,"), "ZeroDivisionError"),
        ((RULES, '"SHOULD"', '"MAY"'), "rules.toml, table gate.toy.should: a rule has"),
        ((RULES, '"SHOULD"', "SHOULD"), "rules.toml: Invalid value (at line 12"),
        (("spec/gate/__init__.py", "1", "3"), "v2 has no release record"),
    ],
)
def test_a_release_refuses(released, edit, named):
    released.edit(*edit)
    before = read_files(released.package)
    done = regenerate(released)
    assert (done.returncode, named in done.stderr) == (1, True), done.stderr
    assert read_files(released.package) == before


@pytest.mark.parametrize("edit", [NEW_RESULT, NEW_RULE, (LAYOUTS, "LIMIT = 100", "LIMIT = 101")])
def test_check_asks_for_a_bump(released, edit):
    released.edit(*edit)
    assert "raise VERSION in spec/gate/__init__.py to 2" in problems(released)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (NEW_CASE, "added sums/big"),
        ((DEFINITIONS, "No addition.", "None."), "changed sums/small (catches)"),
        ((LAYOUTS, '"What follows."', '\n# A comment.\n"The kind."'), "the tables in spec.md are stale"),
        (("spec/gate/spec.md", "It is polite", "It is rude"), "the tables in spec.md are stale"),
        (("vectors/gate/golden/v1/sums.json", '"sum": 3', '"sum": 4'), "the file sums.json was edited"),
    ],
)
def test_check_fails_until_regenerate_has_run(released, edit, named):
    released.edit(*edit)
    assert named in problems(released)
    assert regenerate(released).returncode == 0
    assert problems(released) == ""


def test_check_sees_added_and_missing_files(released):
    golden = released.package / "vectors/gate/golden/v1"
    (golden / "assets/terms.bin").rename(golden / "extra.json")
    found = problems(released)
    assert "assets/terms.bin is missing" in found
    assert "extra.json does not belong there" in found


@pytest.mark.parametrize("cover_up", ["edit", "delete"])
def test_changing_the_golden_file_too_hides_nothing(released, cover_up):
    released.edit(*NEW_RESULT)
    released.edit("vectors/gate/golden/v1/sums.json", *NEW_RESULT[1:])
    if cover_up == "delete":
        shutil.rmtree(released.package / "vectors/gate/golden")
    done = regenerate(released)
    assert (done.returncode, "sums.json is not as released" in done.stderr) == (1, True)


def test_a_bump_keeps_the_old_version_and_protects_the_new(released):
    golden = released.package / "vectors/gate/golden"
    first = read_files(golden / "v1")
    for edit in (NEW_RESULT, NEW_CASE, NEW_RULE, BUMP, (DEFINITIONS, '"sums": SUMS', '"sums": SUMS[:2]')):
        released.edit(*edit)
    assert regenerate(released).stdout == (
        "gate v2: written, released\n"
        "  added rule gate.toy.new\n"
        "  gate.toy.sound\n    changed sums/small (expect)\n    added sums/big\n"
        "  gate.toy.client\n    removed sums/empty\n"
    )
    assert (problems(released), read_files(golden / "v1")) == ("", first)

    released.edit(DEFINITIONS, '{"sum": 4}', '{"sum": 5}')
    assert "gate v2 is released" in regenerate(released).stderr
    released.edit("vectors/gate/golden/v1/sums.json", "small", "tiny")
    assert "gate v1: the file sums.json was edited" in problems(released)
    released.edit(BUMP[0], "2", "1")
    assert "never lowered" in regenerate(released).stderr


def test_a_draft_of_a_bump_may_change_but_does_not_pass(released):
    released.edit(*BUMP)
    assert "a draft" in regenerate(released, "--draft").stdout
    assert "gate v2 is not released" in problems(released)
    released.edit(*NEW_RESULT)
    assert regenerate(released).stdout.startswith("gate v2: written, released")
    assert (released.package / "spec/gate/spec.md").read_text().startswith("# A toy contract, version 2\n")


def test_a_read_only_package_says_so(released):
    released.edit(*NEW_CASE)
    before = read_files(released.package)
    subprocess.run(["chmod", "-R", "a-w", released.package], check=True)
    process = released.start("vectors", "regenerate", "gate", before=respecting_permissions())
    _, stderr = process.communicate()
    subprocess.run(["chmod", "-R", "u+w", released.package], check=True)
    assert (process.returncode, "the package is read-only" in stderr, stderr.count("\n")) == (2, True, 1)
    assert read_files(released.package) == before


def test_export_replaces_an_export_and_nothing_else(first_release, tmp_path):
    folder = tmp_path / "new/out"
    for _ in range(2):
        assert first_release("vectors", "export", folder, "gate").returncode == 0
    files = read_files(folder / "gate")
    assert {"vectors.schema.json", "v1/schemas/sums.schema.json", "v1/assets/terms.bin", "spec/spec.md"} < files.keys()
    assert json.loads(files["v1/sums.json"])["cases"][0]["expect"] == {"sum": 3}

    (folder / "gate/mine.txt").write_text("mine")
    done = first_release("vectors", "export", folder, "gate")
    assert (done.returncode, "mine.txt" in done.stderr, (folder / "gate/mine.txt").exists()) == (2, True, True)
    assert first_release("vectors", "export", folder / "gate/mine.txt", "gate").returncode == 2


def test_coverage_takes_a_case_a_vector_or_an_exemption(first_release):
    done = first_release("spec", "coverage", "gate", env={"TOY_CASES": "passes keeps_must"})
    assert (done.returncode, done.stderr) == (1, "servecheck: error: no case and no vector for gate.toy.should\n")
    assert [line.split() for line in done.stdout.splitlines()[1:-1]] == [
        ["gate.toy.sound", "MUST", "1", "1"],
        ["gate.toy.must", "MUST", "1", "0"],
        ["gate.toy.should", "SHOULD", "0", "0", "NOT", "COVERED"],
        ["gate.toy.client", "MUST", "0", "1"],
        ["gate.toy.hidden", "MUST", "0", "0", "exempt"],
    ]


def test_show_and_list(first_release):
    assert first_release("spec", "show", "GATE.toy.sound").stdout == (
        "gate.toy.sound (MUST, checker, gate v1)\n  It adds up.\n  case    gate:passes\n  vector  gate/sums/small\n"
    )
    assert "| `gate.toy.sound` | MUST |" in first_release("spec", "show", "gate").stdout
    assert len(first_release("spec", "list", "gate.toy").stdout.splitlines()) == 5
    done = first_release("spec", "show", "gate.toy.sund")
    assert (done.returncode, "did you mean gate.toy.sound" in done.stderr) == (2, True)
