"""A module of a release still imports under its old name."""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from servecheck import moves

RELEASED = (Path(__file__).parent / "stored" / "released-modules.txt").read_text().split()
MEMBERS = (Path(__file__).parent / "stored" / "released-members.txt").read_text().splitlines()
"""On each line a module, and the public classes, functions and constants that it defined when it was released."""


def test_every_released_module_imports():
    assert [importlib.import_module(name).__name__ for name in RELEASED] == [
        moves.MOVES.get(name, name) for name in RELEASED
    ]


@pytest.mark.parametrize("line", MEMBERS, ids=lambda line: line.split()[0])
def test_a_released_module_still_has_what_it_defined(line):
    name, *members = line.split()
    module = importlib.import_module(name)
    assert [member for member in members if not hasattr(module, member)] == []


def test_an_old_name_is_an_attribute_of_its_package_and_loads_only_on_demand():
    script = """
import sys
import servecheck.reference.dspk.server
from servecheck.reference import dspk
print([name for name in sys.modules if ".dspk.judge" in name or ".dspk.traffic" in name or ".dspk.client" in name])
print(dspk.slot.Slot.__name__, dspk.wiretap.__name__, dspk.worker._log.name, hasattr(dspk, "never"))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    expected = "[]\nSlot servecheck.reference.dspk.traffic.pairing servecheck.reference.dspk.worker False\n"
    assert (done.stdout, done.stderr) == (expected, "")


@pytest.mark.parametrize(("old", "new"), moves.MOVES.items())
def test_an_old_name_gives_the_same_module(old, new):
    package, _, name = old.rpartition(".")
    module = importlib.import_module(new)
    assert old in RELEASED
    assert getattr(__import__(package, fromlist=[name]), name) is importlib.import_module(old) is module
    assert module.__name__ == module.__spec__.name == new


def test_an_object_that_was_pickled_before_the_move_loads():
    from servecheck.conformance.codec.judge import Difference

    stored = b"cservecheck.conformance.codec.compare\nDifference\n(Vseq\nV1\nV2\ntR."
    loaded = pickle.loads(stored)
    assert (type(loaded), pickle.loads(pickle.dumps(loaded))) == (Difference, ("seq", "1", "2"))


@pytest.mark.parametrize(
    "first", ["import kit.slot", "from kit import slot", "from kit.slot import Slot", "import kit.worker"]
)
def test_a_module_can_move_into_a_package_that_was_a_module(tmp_path, first):
    (tmp_path / "kit/worker").mkdir(parents=True)
    (tmp_path / "kit/__init__.py").write_text(
        "from servecheck import moves\nmoves.MOVES['kit.slot'] = 'kit.worker.slot'"
    )
    (tmp_path / "kit/worker/__init__.py").write_text("from kit.worker.slot import Slot")
    (tmp_path / "kit/worker/slot.py").write_text("print('loaded')\nclass Slot: pass")
    script = f"{first}\nimport kit.slot\nprint(kit.slot is kit.worker.slot, kit.slot.Slot is kit.worker.Slot)"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("loaded\nTrue True\n", "")


def test_a_name_that_never_was_does_not_import():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("servecheck.conformance.gate.examiner")
