"""Turns a finished replay into one case for each rule of `trace.replay`, with the replay's figures."""

from collections import defaultdict
from dataclasses import replace
from itertools import chain
from typing import Any

from servecheck.conformance.results import CaseResult, Report, Status
from servecheck.conformance.settings import Settings
from servecheck.conformance.trace.replay.cache_state import CacheState, examine_cache
from servecheck.conformance.trace.replay.judging import SECTION, expected_hits, found_hits, judge
from servecheck.conformance.trace.replay.measuring import RequestRow, figures_of, rows_of, void_reasons
from servecheck.reference.findings import Finding
from servecheck.reference.trace.replay.sending import Replay
from servecheck.spec.rules import rules_of

MAX_FINDINGS_PER_RULE = 100
MIN_HIT_RATE, MAX_TTFT = f"{SECTION}.min-hit-rate", f"{SECTION}.max-ttft"


def judge_replay(replay: Replay, strict: bool) -> tuple[Report, list[RequestRow]]:
    """The report's cases, errors and figures, and a row for each request. This may send a few probes to the server."""
    cache = examine_cache(replay)
    findings, void = judge(replay, cache), void_reasons(replay, cache)
    rows = rows_of(replay, cache, findings, bool(void))
    figures = figures_of(replay, cache, findings, rows) | {"void": list(void)}
    report = Report(Settings(strict=strict, seed=replay.seed), interrupted=replay.interrupted, figures=figures)
    report.errors += filter(None, [replay.error, *void.values()])

    by_rule = defaultdict(list)
    for finding in chain.from_iterable(findings.values()):
        by_rule[finding.rule].append(finding)
    undecided = _undecided_rules(replay, cache)
    for rule in (rule.id for rule in rules_of("trace").values() if rule.section == SECTION):
        if rule in (MIN_HIT_RATE, MAX_TTFT):
            continue
        report.cases.append(case := CaseResult(rule, (rule,), Status.PASSED))
        if found := by_rule[rule]:
            first = replace(found[0], where=f"{found[0].where}; {len(found)} of {len(rows)} requests in all")
            case.findings = (first, *found[1:MAX_FINDINGS_PER_RULE])
        elif not rows:
            case.outcome, case.reason = Status.NOT_RUN, "no request was answered"
        elif reason := undecided.get(rule.removeprefix(f"{SECTION}.")):
            case.outcome, case.reason = Status.UNDECIDED, reason
    _check_limits(report, replay, figures)
    return report, rows


def _undecided_rules(replay: Replay, cache: CacheState) -> dict[str, str]:
    """For each rule that the replay had no evidence for, the reason."""
    if not any(each.usage for each in replay.outcomes.values()):
        names = (rule.id.rpartition(".")[2] for rule in rules_of("trace").values() if rule.section == SECTION)
        return {name: "no response arrived whole, with its usage" for name in names if name != "status"}
    reasons = {}
    if not replay.has_exact_prompts:
        reasons["prompt-tokens"] = reasons["no-bos"] = "the prompts' exact lengths are unknown in this request form"
    if not any(each.usage and each.usage.cached_tokens is not None for each in replay.outcomes.values()):
        reasons["cached-tokens"] = "the server's usage has no cached tokens"
    if found_hits(replay) is None:
        reasons["cache-hits"] = "the server reports cached tokens neither in its usage nor in /metrics"
    elif not (found_hits(replay) or expected_hits(replay, cache)):
        reasons["cache-hits"] = "the prompts shared too little with earlier ones"
    if cache.warm_evidence:
        reasons["cached-tokens"] = reasons["cache-hits"] = "the server's cache was already warm"
    return reasons


def _check_limits(report: Report, replay: Replay, figures: dict[str, Any]) -> None:
    """Add a case for each limit that the user gave. A limit whose figure could not be measured is never a pass."""
    hit_rate, ttft, options = figures["observed_hit_rate"], figures["ttft_seconds"]["p99"], replay.options
    for rule, limit, measured in (MIN_HIT_RATE, options.min_hit_rate, hit_rate), (MAX_TTFT, options.max_ttft, ttft):
        if limit is None:
            continue
        report.cases.append(case := CaseResult(rule, (rule,), Status.PASSED))
        if measured is None:
            case.outcome, case.reason = Status.NOT_RUN, "the replay could not measure this figure"
            if not report.errors:
                report.errors.append(f"--{rule.rpartition('.')[2]} cannot be checked: {case.reason}")
        elif rule == MIN_HIT_RATE and measured < limit:
            case.findings = (Finding(rule, f"a hit rate of at least {limit:.2%}", f"{measured:.2%}"),)
        elif rule == MAX_TTFT and measured > limit:
            case.findings = (Finding(rule, f"a first token within {limit:g} s at p99", f"{measured:.4g} s"),)
