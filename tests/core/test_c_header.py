import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from servecheck.spec import CONTRACTS
from servecheck.vectors import store
from tests.support import servecheck

CC = [*shlex.split(os.environ.get("CC", "cc")), "-Wall", "-Wextra", "-Werror", "-pedantic"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("header")
    assert servecheck("spec", "export", "c", "-o", folder / "servecheck.h").returncode == 0
    source = Path(__file__).with_name("read_golden.c")
    subprocess.run([*CC, "-std=c11", "-I", folder, source, "-o", folder / "read"], check=True)
    return folder


def read(folder, kind, data):
    return json.loads(subprocess.run([folder / "read", kind], input=data, capture_output=True, check=True).stdout)


def cut_down(golden, found):
    """The golden fields that the C program prints."""
    if isinstance(found, dict):
        return {name: cut_down(golden[name], value) for name, value in found.items()}
    if isinstance(found, list):
        return [cut_down(*pair) for pair in zip(golden, found, strict=True)]
    return golden


@pytest.mark.parametrize(
    ("contract", "kind"), [("dspk", "frame"), ("dspk", "hello"), ("dspk", "step"), ("pp3q", "sampled_step")]
)
def test_c_reads_golden_messages(folder, contract, kind):
    vectors = [
        v for v in store.load(contract, "messages") if (v.input["message"], v.expect["result"]) == (kind, "valid")
    ]
    vectors = [vector for vector in vectors if vector.expect["canonical"]]  # the others leave out what is ignored
    assert vectors
    for vector in vectors:
        found = read(folder, kind, bytes.fromhex(vector.input["hex"]))
        assert found == cut_down(vector.expect["fields"], found), vector.id


def test_c_reads_a_q4rt_header(folder):
    found = read(folder, "q4rt", bytes.fromhex("51345254 0100 3000 0002 4000 04030201"))
    assert found == {"named": 1, "layers": 48, "experts": 512, "top_m": 64, "tokens": 0x01020304}


def test_the_assertions_catch_a_struct_that_moved(folder):
    header = (folder / "servecheck.h").read_text().replace("uint32_t session;", "uint16_t session;", 1)
    done = subprocess.run([*CC, "-fsyntax-only", "-xc", "-"], input=header, capture_output=True, text=True)
    assert (done.returncode != 0, "dspk_header.body_len" in done.stderr) == (True, True)


@pytest.mark.skipif(not shutil.which("c++"), reason="no C++ compiler")
def test_every_contract_compiles_as_cxx_and_twice():
    header = servecheck("spec", "export", "c", *CONTRACTS).stdout
    assert "TRACE_ROOT" in header
    subprocess.run(
        ["c++", "-std=c++11", "-Werror", "-fsyntax-only", "-xc++", "-"], input=header * 2, text=True, check=True
    )
