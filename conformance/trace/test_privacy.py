"""Prompts stay private."""

import json
import re
import socket

from servecheck.conformance.cases import require, rule
from servecheck.conformance.trace import judge, trials
from servecheck.conformance.trace.expected import data_files
from servecheck.conformance.trace.judge import dig, shown
from servecheck.conformance.trace.target import Run
from servecheck.conformance.trace.trials import each_trial
from servecheck.reference.trace.store.records import PRIVATE

_WITH_PROMPTS = [*trials.VALID[:2], trials.CONVERSATIONS, *trials.FAILING]


@rule("trace.privacy.no-public-text")
@each_trial([*_WITH_PROMPTS, trials.RERUN])
def test_no_public_text(trace_run: Run) -> None:
    judge.require_no_crash(trace_run)
    for path in sorted(trace_run.root.rglob("*")):
        if path.is_file() and not path.is_relative_to(trace_run.root / PRIVATE):
            found = judge.prompt_text_in(trace_run, judge.read(trace_run, path).decode(errors="replace"))
            require(not found, "no prompt text", shown(found), where=judge.place(trace_run, path))


@rule("trace.privacy.quiet")
@each_trial([trials.DEFAULTS, trials.FAILING[-1]])
def test_prints_no_text(trace_run: Run) -> None:
    judge.require_no_crash(trace_run)
    for stream in ("stdout", "stderr"):
        found = judge.prompt_text_in(trace_run, getattr(trace_run.done, stream))
        require(not found, "no prompt text", shown(found), field=stream)


@rule("trace.privacy.permissions")
@each_trial([trials.DEFAULTS, trials.RERUN])
def test_permissions(trace_run: Run) -> None:
    judge.require_success(trace_run)
    for threshold in trace_run.expect["thresholds"]:
        path = data_files(trace_run, threshold)[1]
        judge.read(trace_run, path)
        file, *folders = (each.stat().st_mode & 0o777 for each in (path, *path.parents[:2]))
        where = judge.place(trace_run, path)
        require(not file & 0o077, "mode 0600", f"{file:04o}", where=where)
        require(any(not mode & 0o077 for mode in folders), "a folder of mode 0700", f"{folders[0]:04o}", where=where)


@rule("trace.privacy.redact")
@each_trial([trials.REDACT])
def test_redacted(trace_run: Run) -> None:
    judge.require_option(trace_run)
    judge.require_whole_bundle(trace_run)
    manifest = judge.manifest_of(trace_run)
    host = dig(manifest, "execution", "host")
    require(
        not host or host != socket.gethostname(), "no host name", shown(host), where="the manifest's /execution/host"
    )
    absolute = re.search(r'"/[^"]+"', json.dumps(manifest))
    require(not absolute, "no absolute path", absolute and absolute[0], where="the manifest")
