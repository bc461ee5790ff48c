"""Writing into the folder of an earlier bundle."""

import hashlib

from servecheck.conformance.cases import Case, require, rule
from servecheck.conformance.trace import frontier, judge, trials
from servecheck.conformance.trace.expected import DIGESTS, data_files
from servecheck.conformance.trace.target import Run
from servecheck.conformance.trace.trials import each_trial
from servecheck.reference.trace.store.records import MANIFEST


@rule("trace.replace.whole")
@each_trial([trials.RERUN])
def test_replaces(trace_run: Run) -> None:
    with judge.attributed_to("trace.replace.whole"):
        frontier.require_whole_bundle(trace_run)


@rule("trace.replace.keeps-others")
@each_trial([trials.RERUN, trials.REFUSED_RERUN])
def test_keeps_other_files(trace_run: Run) -> None:
    judge.require_exit(trace_run)
    for name in trials.OTHER_FILES:
        data = judge.read(trace_run, trace_run.root / name, "trace.replace.keeps-others")
        require(data == name.encode(), "the file as it was", "other bytes", where=name)


@rule("trace.replace.removes-stale")
@each_trial([trials.RERUN])
def test_removes_stale_files(trace_run: Run) -> None:
    judge.require_success(trace_run)
    current = {threshold["name"] for threshold in trace_run.expect["thresholds"]}
    for threshold in trials.VECTORS["options"].expect["thresholds"]:
        for path in data_files(trace_run, threshold):
            require(threshold["name"] in current or not path.exists(), "no such file", judge.place(trace_run, path))


@rule("trace.replace.never-stale")
@each_trial([trials.REFUSED_RERUN, trials.STOPPED_RERUN])
def test_never_stale(trace_run: Run, servecheck_case: Case) -> None:
    for run in (*trace_run.earlier, trace_run):
        servecheck_case.exchange = run.done.messages
        require(not run.done.stopped, "an exit", run.done.stopped, rule=judge.NO_CRASH)
        if (run.root / MANIFEST).exists():
            with judge.attributed_to("trace.replace.never-stale"):
                _require_true_manifest(run)


def _require_true_manifest(run: Run) -> None:
    judge.require_schema(run)
    for threshold in judge.manifest_of(run)["thresholds"]:
        for path, key in zip(data_files(run, threshold), DIGESTS, strict=False):
            digest = hashlib.sha256(judge.read(run, path)).hexdigest()
            wanted = "no manifest, or one that describes this file"
            require(
                threshold.get(key) in (digest, None),
                wanted,
                "a manifest with another digest",
                where=judge.place(run, path),
            )
