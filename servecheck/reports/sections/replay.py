"""A replay as a run's report."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from servecheck.conformance.results import CaseResult, Plot, Report, Status, Table
from servecheck.conformance.settings import Settings
from servecheck.conformance.trace.replay.judging import SECTION, judge
from servecheck.conformance.trace.replay.measuring import TIMES, Row, figures_of, rows_of
from servecheck.reference.findings import Finding
from servecheck.reference.openai.reply import Aspect
from servecheck.reference.text import counted
from servecheck.reference.trace.replay.sending import Replay, ReplayOptions
from servecheck.reference.trace.replay.workload import Workload
from servecheck.reports.sections import replay_plots
from servecheck.spec.rules import rules_of

MAX_FINDINGS_OF_A_RULE = 100
MAX_LAG_SECONDS = 0.1
"""At p99. Beyond it, the server did not get the trace's load."""
CACHED = f"{SECTION}.cached-tokens"
PLOTS = {
    "Hit rate": replay_plots.hit_rates,
    "Response times": replay_plots.distributions,
    "Time to the first token": replay_plots.first_tokens,
    "Send lag of this client": replay_plots.send_lags,
}


def replay_report(
    source: str, workload: Workload, replay: Replay, options: ReplayOptions, settings: Settings
) -> tuple[Report, list[str]]:
    """The report, with one case for each rule, and what the user must be warned of."""
    findings = judge(workload, replay)
    rows = rows_of(workload, replay, findings)
    figures = figures_of(rows, replay)
    pace = f"{options.concurrency} at a time" if options.concurrency else f"at {options.speed or 1:g} times its speed"
    target = f"{replay.url}, model {replay.model.name or 'unnamed'}; {source}"
    target += f" as {'text' if workload.has_text else 'token ids'}, {pace}"
    report = Report(settings, targets={"trace": target}, interrupted=replay.interrupted, figures=figures)
    report.errors += filter(None, [replay.error])
    report.cases += _cases(chain.from_iterable(findings.values()), replay, figures["observed_hit_rate"] is not None)
    report.tables.append(Table("requests", Row._fields, rows))
    report.plots += (Plot(title, partial(draw, rows)) for title, draw in PLOTS.items() if rows)

    voids = dict(_voids(report, workload, options))
    figures["void"] = list(voids)
    summaries = {"load": _load(figures, workload), "cache": _cache(figures), "times": _times(figures), **voids}
    figures |= {name: {"summary": sentence} for name, sentence in summaries.items()}
    doubts = [f"{replay.model.doubt}, and may have used another"] if options.model and replay.model.doubt else []
    return report, [*doubts, *voids.values()]


def _cases(findings: Iterable[Finding], replay: Replay, reports_cache: bool) -> Iterator[CaseResult]:
    by_rule = defaultdict(list)
    for finding in findings:
        by_rule[finding.rule].append(finding)
    any_whole = any(each.usage for each in replay.outcomes.values())
    for rule in (rule.id for rule in rules_of("trace").values() if rule.section == SECTION):
        case = CaseResult(rule, (rule,), Status.PASSED)
        if found := by_rule[rule]:
            first = replace(found[0], where=f"{found[0].where}; {len(found)} of {len(replay.outcomes)} in all")
            case.findings = (first, *found[1:MAX_FINDINGS_OF_A_RULE])
        elif not replay.outcomes:
            case.outcome, case.reason = Status.NOT_RUN, "no request was answered"
        elif not any_whole and rule != f"{SECTION}.{Aspect.STATUS}":
            case.outcome, case.reason = Status.UNDECIDED, "no stream was whole"
        elif rule == CACHED and not reports_cache:
            case.outcome, case.reason = Status.UNDECIDED, "the server reports no cached tokens"
        yield case


def _voids(report: Report, workload: Workload, options: ReplayOptions) -> Iterator[tuple[str, str]]:
    """Why the figures do not show what the trace would do to this server."""
    if any(case.id == CACHED and case.findings for case in report.cases):
        cure = "restart it or empty its cache" + ", or give another --seed" * (not workload.has_text)
        cause = "the server claims more cached tokens than the trace allows. It may be warm from earlier requests"
        yield "warm", f"the figures are void: {cause}: {cure}"
    lag = report.figures["send_lag_seconds"]["p99"]
    if not options.concurrency and lag and lag > MAX_LAG_SECONDS:
        cause = f"this client fell behind the trace's times, by {lag:.3g} s at p99, which is no fault of the server"
        yield "behind", f"the times are void: {cause}. Lower --speed, or give the client a core of its own"


def _load(figures: dict[str, Any], workload: Workload) -> str:
    missing = len(workload.requests) - figures["requests"]
    return f"{counted(figures['requests'], 'request')}, {figures['failed']} failed" + (
        f"; {missing} more not sent or not finished" if missing else ""
    )


def _cache(figures: dict[str, Any]) -> str:
    predicted, observed = figures["predicted_hit_rate"], figures["observed_hit_rate"]
    seen = (
        "none reported (vLLM needs --enable-prompt-tokens-details)" if observed is None else f"{observed:.2%} observed"
    )
    return "" if predicted is None else f"hit rate {predicted:.2%} predicted, {seen}"


def _times(figures: dict[str, Any]) -> str:
    known = {label: figures[name].values() for name, label in TIMES.items() if figures[name]["p50"] is not None}
    parts = (f"{label} {' / '.join(f'{1000 * each:.1f}' for each in values)}" for label, values in known.items())
    return f"p50 / p90 / p99 in ms: {'; '.join(parts)}" if known else ""
