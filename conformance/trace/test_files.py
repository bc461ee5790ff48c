"""The bytes of the data files, and the manifest."""

from pathlib import Path

from servecheck.conformance.cases import require, rule
from servecheck.conformance.trace import frontier, judge, trials
from servecheck.conformance.trace.expected import data_files, facts
from servecheck.conformance.trace.judge import quoted, value_at
from servecheck.conformance.trace.target import Run
from servecheck.conformance.trace.trials import each_trial
from servecheck.reference.trace.store.records import PRIVATE


@rule("trace.files.frontier", "trace.files.layout")
@each_trial(trials.VALID)
def test_frontier_csv(trace_run: Run) -> None:
    judge.require_success(trace_run)
    frontier.require_rows(trace_run)


@rule("trace.files.requests", "trace.files.layout")
@each_trial(trials.VALID)
def test_real_requests(trace_run: Run) -> None:
    judge.require_success(trace_run)
    judge.require_bytes(trace_run, PRIVATE)


@rule("trace.files.frontier", "trace.files.requests", "trace.manifest.keys")
@each_trial(trials.FAILING[-1:])
def test_failed_bundle(trace_run: Run) -> None:
    """A preparer may withhold the data files if a contract check fails. If it writes them, they must be right."""
    judge.require_no_crash(trace_run)
    if any(path.exists() for path in data_files(trace_run, trace_run.expect["thresholds"][0])):
        frontier.require_rows(trace_run)
        with judge.attributed_to("trace.files.requests"):
            judge.require_bytes(trace_run, PRIVATE)
        judge.require_schema(trace_run)


@rule("trace.manifest.keys")
@each_trial(trials.VALID)
def test_manifest_keys(trace_run: Run) -> None:
    judge.require_success(trace_run)
    judge.require_schema(trace_run)


@rule("trace.manifest.facts")
@each_trial(trials.VALID)
def test_manifest_facts(trace_run: Run) -> None:
    judge.require_success(trace_run)
    manifest = judge.manifest_of(trace_run)
    judge.require_facts(trace_run)
    elapsed, limit = value_at(manifest, "execution", "elapsed_seconds"), trace_run.command.timeout
    require(
        elapsed is None or (isinstance(elapsed, int | float) and elapsed <= limit),
        "the run's time",
        quoted(elapsed),
        where="elapsed_seconds",
    )
    for key, path, stated in judge.stated_paths(trace_run):
        # In a container the same file can be under another root, so only the end of its path is compared.
        tail = path.parts[-2:] if key.startswith("/thresholds") else path.parts[-1:]
        fits = isinstance(stated, str) and Path(stated).parts[-len(tail) :] == tail
        is_withheld = stated is None or (isinstance(stated, str) and "/" not in stated)
        require(fits or is_withheld, f"the path of {path}", quoted(stated), where=f"the manifest's {key}")


@rule("trace.manifest.digests")
@each_trial(trials.VALID)
def test_manifest_digests(trace_run: Run) -> None:
    judge.require_success(trace_run)
    judge.require_digests(trace_run)


@rule("trace.manifest.absolute-paths")
@each_trial([trials.RELATIVE_UNREDACTED])
def test_manifest_paths(trace_run: Run) -> None:
    judge.require_option(trace_run)
    judge.require_success(trace_run)
    for key, path, stated in judge.stated_paths(trace_run):
        fits = (
            isinstance(stated, str)
            and stated.isprintable()
            and stated.startswith("/")
            and Path(stated).resolve() == path.resolve()
        )
        require(fits, path.resolve(), quoted(stated), where=f"the manifest's {key}")


@rule("trace.manifest.dropped")
@each_trial([trials.DEFAULTS])
def test_manifest_dropped(trace_run: Run) -> None:
    judge.require_success(trace_run)
    expected = {"source": {"dropped_requests": trace_run.expect["dropped_requests"]}}
    judge.require_values(expected, judge.manifest_of(trace_run))


@rule("trace.manifest.facts")
@each_trial(trial for trial in trials.FAILING if trial.id == "source-to-runtime")
def test_failed_manifest(trace_run: Run) -> None:
    judge.require_no_crash(trace_run)
    expected = facts(trace_run.expect)
    judge.require_values({key: expected[key] for key in ("source", "block_contract")}, judge.manifest_of(trace_run))
