"""A wire field is declared only in its layout, and everything else is derived from that."""

import re
import subprocess
import sys

import pytest

from servecheck import spec
from tests.core.lab import Copy
from tests.support import ROOT
from tools.stub import STUB, stub_text

FIELD = re.search(r'^ *("priority" / .*),$', (ROOT / "docs/bump.md").read_text(), re.MULTILINE)[1]
DSPK = "HEADER HELLO_REPLY STEP_HEADER STEP_ENTRY REPLY_HEADER ENTRY_RESULT RESET_REQUEST OFL_HEADER OFL_HELLO"
OTHERS = {"dspk": DSPK.split(), "pp3q": ["SAMPLE_META", "TRAILER_HEADER", "DRAW_KEY"]}


def add_field(copy, contract, layout, field):
    path = copy.package / "spec" / contract / "layouts.py"
    body = re.search(rf"^{layout} = Struct\((\n.*?\n|[^\n]*?)\)$", path.read_text(), re.MULTILINE | re.DOTALL)
    copy.edit(path, body[0], f"{layout} = Struct({body[1].strip().rstrip(',')}, {field})")


def test_the_stub_is_what_the_layouts_give():
    assert STUB.read_text() == stub_text(), "run `python -m tools.released`"


def test_a_session_opens_after_a_field_is_added_to_hello(tmp_path):
    copy = Copy(tmp_path)
    add_field(copy, "dspk", "HELLO_REQUEST", FIELD)
    script = """
from servecheck.reference import dspk
from servecheck.reference.dspk import client, server, worker
profile = dspk.load_profile("tiny")
with server.serving(worker.Worker(profile)) as address, client.Client(str(address), profile) as session:
    (draft,) = session.step([client.Update(0, bytes(profile.row_bytes), 1, 1)])
print(draft.status.name, dspk.decode_hello(dspk.encode_hello(dspk.Hello(priority=7))).priority)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("OK 7\n", "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layouts", "field"),
    [({"dspk": ["HELLO_REQUEST"]}, FIELD), (OTHERS, '"extra" / Array(3, Int32ul)')],
    ids=["hello", "every-other-layout"],
)
def test_the_guide_to_a_new_field_ends_in_passing_suites(tmp_path, layouts, field):
    copy = Copy(tmp_path)

    def succeed(*arguments):
        done = copy(*arguments, timeout=900)
        assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
        return done.stdout

    succeed("vectors", "regenerate", "dspk", "pp3q")  # a draft has to be released before the next version
    for contract, names in layouts.items():
        version = spec.version(contract)
        copy.edit(f"spec/{contract}/__init__.py", f"VERSION = {version}", f"VERSION = {version + 1}")
        for name in names:
            add_field(copy, contract, name, field)
    assert "changed layout" in succeed("vectors", "regenerate", "dspk", "pp3q")
    succeed("vectors", "check", "dspk", "pp3q")
    name = field.split('"')[1]
    assert f"`{name}`" in succeed("spec", "show", "dspk")
    assert name in succeed("spec", "export", "c")
    succeed("run", "dspk", "codec", "--strict")
