import sys

import pytest

from servecheck.conformance.cases import CannotRun
from servecheck.conformance.process.command import Command


@pytest.mark.parametrize(
    ("script", "crash"),
    [
        ("echo refused >&2; exit 1", ""),
        ("sleep 30 & exit 0", ""),
        ("kill -SEGV $$", "a crash (SIGSEGV)"),
        ("exit 134", "a crash (SIGABRT)"),
        (f"{sys.executable} -c '1 / 0'", "a crash (ZeroDivisionError: division by zero)"),
        ("echo \"thread 'main' panicked at main.rs\" >&2; exit 101", "a crash (a panic)"),
        ("printf 'panic: index out of range\\n\\ngoroutine 1 [running]:\\n' >&2; exit 2", "a crash (a panic)"),
        ("echo 'Exception in thread \"main\" java.io.EOFException' >&2; exit 1", "a crash (an uncaught exception)"),
        ("printf 'RangeError: offset\\n\\nNode.js v20.20.2\\n' >&2; exit 1", "a crash (an uncaught exception)"),
        ("echo 'SUMMARY: AddressSanitizer: heap-buffer-overflow' >&2; exit 1", "a crash (a sanitizer's report)"),
        ("echo 'error: this needs Node.js v20' >&2; exit 1", ""),
        ("yes", "more than 16 MiB of output"),
    ],
)
def test_a_crash_is_told_from_a_refusal(script, crash):
    assert Command(("sh", "-c", script), timeout=20).run().crash == crash


@pytest.mark.parametrize("script", ["sleep 30", "exec >&- 2>&-; sleep 30"])
def test_a_hang_is_ended(script):
    assert (
        Command(("sh", "-c", script), timeout=0.2).run().crash == "a hang (no exit within 0.2 s; --timeout allows more)"
    )


def test_a_script_that_was_saved_with_crlf_is_not_called_missing(tmp_path):
    (script := tmp_path / "script").write_bytes(b"#!/bin/sh\r\n")
    script.chmod(0o755)
    with pytest.raises(CannotRun, match="CRLF"):
        Command((str(script),), timeout=20).run()


def test_a_run_does_not_read_the_environment_that_pytest_is_changing(monkeypatch):
    monkeypatch.setenv("STAGE", "made")
    command = Command(("sh", "-c", 'echo "$STAGE $EXTRA"'), timeout=20)
    monkeypatch.setenv("STAGE", "later")
    assert command.run(env={"EXTRA": "added"}).stdout == "made added\n"
