import io
import json
import os
from pathlib import Path

import pytest

from servecheck import spec
from servecheck.reference.errors import InputError, UsageError
from servecheck.reference.files import (
    atomic_folder,
    atomic_path,
    json_lines,
    read_files,
    read_json,
    read_text,
    write_files,
    write_text,
)
from servecheck.reference.profiles import builtin_profiles, read_profile
from servecheck.reference.text import printable


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    write_text(tmp_path / "out", "old")
    with pytest.raises(KeyboardInterrupt), atomic_path(tmp_path / "out") as staged:
        staged.write_text("half")
        raise KeyboardInterrupt
    assert read_files(tmp_path) == {"out": b"old"}


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path):
    write_files(tmp_path, {"out/old": b"1"})
    with pytest.raises(KeyboardInterrupt), atomic_folder(tmp_path / "out") as staged:
        write_files(staged, {"new": b"2"})
        raise KeyboardInterrupt
    assert read_files(tmp_path) == {"out/old": b"1"}
    with atomic_folder(tmp_path / "out") as staged:
        write_files(staged, {"deep/new": b"2"})
    assert (read_files(tmp_path), len(list(tmp_path.iterdir()))) == ({"out/deep/new": b"2"}, 1)


def test_a_write_keeps_links_devices_and_privacy(tmp_path):
    real, link = tmp_path / ("é" * 120), tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    write_text(link, "new")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (True, "new", 0o600)
    write_text(Path(os.devnull), "gone")
    assert Path(os.devnull).is_char_device()


@pytest.mark.parametrize("name", ["missing/out", "."])
def test_an_unwritable_output_is_named(tmp_path, name):
    with pytest.raises(OSError) as caught:
        write_text(tmp_path / name, "text")
    assert caught.value.filename == str(tmp_path / name)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not JSON"),
        (b'{\n"a": }', "line 2, column 6"),
        (b"\xff\xfe{\x00}\x00", "save it as UTF-8"),
        (b"[" * 200_000, "nested too deeply"),
        (b"1" * 5000, "too many digits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json_names_file_and_cause(tmp_path, data, message):
    (tmp_path / "in.json").write_bytes(data)
    with pytest.raises(InputError, match=f"in.json: .*{message}"):
        read_json(tmp_path / "in.json")


def test_an_endless_file_is_refused():
    with pytest.raises(InputError, match="limit of 10 bytes"):
        read_text(Path("/dev/zero"), 10)


def test_json_lines_as_people_save_them():
    stream = io.BytesIO(b'\xef\xbb\xbf{"a": 1}\r\n \r\n{"a": 2}')
    assert list(json_lines(stream, "in")) == [(1, {"a": 1}), (3, {"a": 2})]
    for data, message in (b"{}\n[]", "line 2: expected one JSON object"), (b"{}\n" + b" " * 99, "line 2: longer"):
        with pytest.raises(InputError, match=message):
            list(json_lines(io.BytesIO(data), "in", limit=10))


@pytest.mark.parametrize("data", [b'[\n{"a": 1}\n]', b'{\n "a": 1\n}', b'{"a": 1}\r{"a": 2}'])
def test_other_forms_of_json_are_told_what_json_lines_are(data):
    with pytest.raises(InputError, match=r"line 1: .*one JSON object on each line, ended by LF"):
        list(json_lines(io.BytesIO(data), "in"))


def test_printable_escapes_controls_and_keeps_letters():
    assert printable("é漢\x1b\n\x9b\u202e\ud800") == r"é漢\x1b\n\x9b\u202e\ud800"
    assert printable("abcdef", 2) == "ab... (4 more characters)"


BUILT_IN = [(contract, name) for contract in spec.CONTRACTS for name in builtin_profiles(contract)]


@pytest.mark.parametrize(("contract", "name"), BUILT_IN)
def test_a_copy_of_a_built_in_profile_passes_its_schema(tmp_path, contract, name):
    text = builtin_profiles(contract)[name].read_text()
    (tmp_path / "mine.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_profile(contract, tmp_path / "mine.json") == read_profile(contract, name.upper())


def test_a_wrong_profile_is_bad_usage(tmp_path):
    with pytest.raises(UsageError, match=r"the built-in profiles are .*tiny"):
        read_profile("dspk", "tinny")
    (path := tmp_path / "mine.json").write_text(json.dumps({**read_profile("dspk", "tiny"), "hidden": "4"}))
    with pytest.raises(UsageError, match=r"mine\.json, at /hidden"):
        read_profile("dspk", path)
    path.write_text("hidden = 4")
    with pytest.raises(UsageError, match="not JSON"):
        read_profile("dspk", path)
