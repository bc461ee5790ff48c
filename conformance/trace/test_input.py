"""Reading the trace, and refusing bad traces and options."""

from servecheck.conformance.cases import require, rule
from servecheck.conformance.trace import frontier, judge, trials
from servecheck.conformance.trace.target import Run
from servecheck.conformance.trace.trials import each_trial, each_trial_by_its_rules
from servecheck.reference.trace.store.records import MANIFEST


@rule("trace.input.saved-forms")
@each_trial(trials.SAVED_FORMS)
def test_saved_as(trace_run: Run) -> None:
    with judge.attributed_to("trace.input.saved-forms"):
        frontier.require_whole_bundle(trace_run)


@rule("trace.input.any-locale")
@each_trial([trials.C_LOCALE])
def test_reads_utf8(trace_run: Run) -> None:
    with judge.attributed_to("trace.input.any-locale"):
        frontier.require_whole_bundle(trace_run)


@rule("trace.input.pipe")
@each_trial([trials.PIPE])
def test_reads_pipe(trace_run: Run) -> None:
    with judge.attributed_to("trace.input.pipe"):
        frontier.require_whole_bundle(trace_run)


@rule("trace.input.fields", "trace.selection.output")
@each_trial([trials.TOLERATED])
def test_refuses_or_reads(trace_run: Run) -> None:
    judge.require_no_crash(trace_run)
    if trace_run.done.exit_code == 0 or (trace_run.root / MANIFEST).exists():
        frontier.require_whole_bundle(trace_run)


@rule("trace.input.nothing-eligible")
@each_trial([trials.NOTHING_ELIGIBLE])
def test_refuses_to_drop_every_row(trace_run: Run) -> None:
    judge.require_refusal(trace_run)


@each_trial_by_its_rules(trials.REFUSED)
def test_refuses(trace_run: Run) -> None:
    judge.require_refusal(trace_run)


@rule(judge.NO_CRASH)
@each_trial(trials.REFUSED)
def test_no_crash(trace_run: Run) -> None:
    judge.require_no_crash(trace_run)


@rule("trace.input.names-place")
@each_trial(trial for trial in trials.REFUSED if "line" in trials.VECTORS[trial.id].expect)
def test_names_place(trace_run: Run) -> None:
    done, line, field = trace_run.done, trace_run.expect["line"], trace_run.expect["field"]
    wanted, said = f"a refusal that names line {line} {field and f'and {field}'}".strip(), done.stdout + done.stderr
    require(done.exit_code and not done.crash, wanted, done.crash or "no refusal")
    require(judge.names_line(said, line) and field in said, wanted, "another message", field="stderr")
