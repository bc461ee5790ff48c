"""The command: its exit, its options and what it prints."""

from servecheck.conformance.cases import require, rule
from servecheck.conformance.trace import frontier, judge, trials
from servecheck.conformance.trace.judge import quoted, value_at
from servecheck.conformance.trace.target import Run
from servecheck.conformance.trace.trials import each_trial
from servecheck.reference.trace.store.records import PUBLIC
from servecheck.spec.trace.layouts import DEFAULT_WINDOW_SECONDS


@rule("trace.command.succeeds", judge.NO_CRASH)
@each_trial(trials.VALID)
def test_succeeds(trace_run: Run) -> None:
    judge.require_success(trace_run)


@rule("trace.command.summary")
@each_trial([*trials.VALID[:2], trials.FAILING[-1]])
def test_summary(trace_run: Run) -> None:
    judge.require_no_crash(trace_run)
    manifest, stdout = judge.manifest_of(trace_run), trace_run.done.stdout
    printed = [judge.json_or_none(text) for text in (stdout, *stdout.splitlines())]
    summary = next((each for each in printed if value_at(each, "status")), None)
    require(summary, "a JSON object with a status", "none", field="stdout")
    for *outer, key in (("status",), ("block_contract", "failures"), ("thresholds",)):
        stated = value_at(manifest, *outer, key)
        require(
            value_at(summary, key) == stated, quoted(stated), quoted(value_at(summary, key)), where=key, field="stdout"
        )


@rule("trace.command.remote-code")
@each_trial([trials.REMOTE_CODE])
def test_runs_no_code(trace_run: Run) -> None:
    was_run = (trace_run.folder / trials.CODE_MARKER).exists()
    require(not was_run, "own_code.py in the tokenizer's folder not to be executed", "it was executed")
    judge.require_no_crash(trace_run)


@rule("trace.command.extra-options")
@each_trial([trials.WINDOW, trials.REDACT])
def test_accepts(trace_run: Run) -> None:
    judge.require_no_crash(trace_run)
    require(trace_run.done.exit_code == 0, "exit status 0", trace_run.done.exit_code)


@rule("trace.command.window")
@each_trial([trials.WINDOW])
def test_rate(trace_run: Run) -> None:
    judge.require_option(trace_run)
    frontier.require_whole_bundle(trace_run, trials.WINDOW_SECONDS)


@rule("trace.command.no-redact")
@each_trial([trials.UNREDACTED])
def test_unredacted(trace_run: Run) -> None:
    judge.require_option(trace_run)
    frontier.require_whole_bundle(trace_run, DEFAULT_WINDOW_SECONDS)
    judge.require_bytes(trace_run, PUBLIC)
