"""Nothing outside private/ gives away a prompt, a user or the host."""

import json
import re
import socket

from servecheck.conformance.cases import require, rule
from servecheck.conformance.trace import frontier, guessing, judge, trials
from servecheck.conformance.trace.expected import data_files
from servecheck.conformance.trace.judge import quoted, value_at
from servecheck.conformance.trace.target import Run
from servecheck.conformance.trace.trials import each_trial
from servecheck.reference.trace.store.records import PRIVATE_DIGESTS
from servecheck.spec.trace.layouts import EARLIEST_DATE

_WITH_PROMPTS = [*trials.VALID[:2], trials.CONVERSATIONS, *trials.FAILING]


@rule("trace.privacy.no-public-text")
@each_trial([*_WITH_PROMPTS, trials.RERUN])
def test_no_public_text(trace_run: Run) -> None:
    judge.require_no_crash(trace_run)
    for name, data in judge.public_files(trace_run):
        found = judge.prompt_text_in(trace_run, data.decode(errors="replace"))
        require(not found, "no prompt text", quoted(found), where=name)


@rule("trace.privacy.opaque-ids")
@each_trial([*trials.VALID[:2], trials.CONVERSATIONS, trials.FAILING[-1], trials.RERUN])
def test_no_public_hashes(trace_run: Run) -> None:
    judge.require_no_crash(trace_run)
    guessing.require_no_identities(trace_run)


@rule("trace.privacy.opaque-ids")
@each_trial([trials.REWORDED])
def test_ids_do_not_depend_on_the_text(trace_run: Run) -> None:
    for run in (trace_run, *trace_run.earlier):
        judge.require_success(run)
        with judge.attributed_to("trace.files.frontier"):
            frontier.require_rows(run)
    guessing.require_independence(trace_run, *trace_run.earlier)


@rule("trace.privacy.no-private-digests")
@each_trial([trials.REWORDED])
def test_no_private_digests(trace_run: Run) -> None:
    judge.require_success(trace_run)
    digests = {
        each[key]: f"the {key} of {each['name']}" for each in trace_run.expect["thresholds"] for key in PRIVATE_DIGESTS
    }
    digests[judge.trace_digests(trace_run)[0]] = "the SHA-256 of the trace"
    for name, data in judge.public_files(trace_run):
        for digest, description in digests.items():
            require(digest.encode() not in data, "no digest of anything that holds prompts", description, where=name)


@rule("trace.privacy.anonymous")
@each_trial([trials.REWORDED])
def test_anonymous(trace_run: Run) -> None:
    judge.require_success(trace_run)
    chat_ids = {json.loads(row["request"])["session_id"] for row in trace_run.expect["eligible"]}
    for threshold in trace_run.expect["thresholds"]:
        rows = frontier.rows_in(trace_run, data_files(trace_run, threshold)[0])
        for row in rows:
            require(abs(float(row.time)) < EARLIEST_DATE, "an offset from the first date", row.time, where=row.where)
        is_copied = rows and chat_ids.issuperset(row.session for row in rows)
        require(not is_copied, "session ids of the preparer's own", "the trace's chat ids", where=threshold["name"])
    _require_no_host_or_path(trace_run)


@rule("trace.privacy.quiet")
@each_trial([trials.DEFAULTS, trials.FAILING[-1]])
def test_prints_no_text(trace_run: Run) -> None:
    judge.require_no_crash(trace_run)
    for stream in ("stdout", "stderr"):
        found = judge.prompt_text_in(trace_run, getattr(trace_run.done, stream))
        require(not found, "no prompt text", quoted(found), field=stream)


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
    frontier.require_whole_bundle(trace_run)
    _require_no_host_or_path(trace_run)


def _require_no_host_or_path(run: Run) -> None:
    manifest = judge.manifest_of(run)
    host = value_at(manifest, "execution", "host")
    require(
        not host or host != socket.gethostname(), "no host name", quoted(host), where="the manifest's /execution/host"
    )
    absolute = re.search(r'"/[^"]+"', json.dumps(manifest))
    require(not absolute, "no absolute path", absolute and absolute[0], where="the manifest")
