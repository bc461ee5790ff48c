"""Which rows a bundle has, with which sessions and identities."""

import json

from servecheck.conformance.cases import fail, require, rule
from servecheck.conformance.trace import frontier, judge, trials
from servecheck.conformance.trace.expected import data_files
from servecheck.conformance.trace.judge import quoted, value_at
from servecheck.conformance.trace.target import Run
from servecheck.conformance.trace.trials import each_trial


@rule("trace.selection.threshold", "trace.selection.length-limit", "trace.selection.output", "trace.selection.order")
@each_trial(trials.VALID)
def test_selection(trace_run: Run) -> None:
    # Keeping a row that should be dropped can fail the contract checks. If files exist, they show which row it was.
    if not all(data_files(trace_run, threshold)[1].exists() for threshold in trace_run.expect["thresholds"]):
        judge.require_success(trace_run)
    judge.require_no_crash(trace_run)
    rows = [json.loads(line) for line in trace_run.vector.input["trace"].split("\n") if line]
    limit = trace_run.expect["max_model_len"]
    for threshold in trace_run.expect["thresholds"]:
        where, requests = judge.requests_of(trace_run, threshold)
        expected, actual = threshold["selected"], [request["source_index"] for request in requests]
        if len(actual) == len(expected) and set(actual) != set(expected):
            # If the rows are right and only their source_index is wrong, the file is at fault, not the selection.
            same_times = [value_at(each, "arrived_at") for each in requests] == [
                rows[at]["timestamp"] for at in expected
            ]
            got = f"source_index {quoted(actual)}"
            require(not same_times, quoted(expected), got, rule="trace.files.requests", where=where)
        for index in sorted(set(expected) ^ set(actual)):
            require(0 <= index < len(rows), "a row of the trace", f"source_index {index}", where=where)
            row, broken = rows[index], "trace.selection.threshold"
            if row["output_length"] <= 1 and row["input_length"] + row["output_length"] < limit:
                broken = "trace.selection.output"
            elif row["input_length"] + row["output_length"] >= limit - 1:
                broken = "trace.selection.length-limit"
            about = ", ".join(f"{name} {row[name]}" for name in ("input_length", "output_length", "sampling_u"))
            wanted, got = ("selected", "left out") if index in expected else ("left out", "selected")
            fail(
                f"row {index} ({about}; limit {limit}) to be {wanted}",
                f"a file in which it is {got}",
                rule=broken,
                where=where,
            )
        require(
            actual == expected, f"rows {quoted(expected)}", quoted(actual), rule="trace.selection.order", where=where
        )


def _require_sessions(run: Run) -> None:
    judge.require_success(run)
    for where, expected, actual in judge.paired_requests(run):
        session = actual.get("session_id")
        require(session == expected["session_id"], f"session_id {expected['session_id']}", quoted(session), where=where)


@rule("trace.session.root")
@each_trial([trials.DEFAULTS, trials.CONVERSATIONS])
def test_sessions(trace_run: Run) -> None:
    _require_sessions(trace_run)


@rule("trace.session.any-order")
@each_trial([trials.CHILD_FIRST])
def test_sessions_in_any_order(trace_run: Run) -> None:
    _require_sessions(trace_run)
    frontier.require_whole_bundle(trace_run)


@rule("trace.identity.hash", "trace.identity.blocks", "trace.identity.tokens")
@each_trial(trial for trial in trials.VALID if trial.id != "nothing-eligible")
def test_identities(trace_run: Run) -> None:
    judge.require_success(trace_run)
    for where, request, actual in judge.paired_requests(trace_run):
        expected, identities = request["runtime_block_ids"], actual.get("runtime_block_ids")
        count = len(identities) if isinstance(identities, list) else quoted(identities)
        wanted = f"{len(expected)} identities for {request['input_length']} tokens"
        require(count == len(expected), wanted, count, rule="trace.identity.blocks", where=where)
        for block, (right, given) in enumerate(zip(expected, identities, strict=True)):
            if right != given:
                fail(right, quoted(given), where=f"{where}, block {block}, prompt {quoted(request['body']['prompt'])}")


@rule("trace.identity.tokens")
@each_trial([trials.CONFIG_TOKEN])
def test_tokens(trace_run: Run) -> None:
    judge.require_success(trace_run)
    frontier.require_rows(trace_run)
