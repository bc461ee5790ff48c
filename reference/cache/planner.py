"""Replays picks through caches that have a budget in bytes, on the C core, in local threads or on a Dask cluster."""

from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from operator import mul
from pathlib import Path

from servecheck.native import cache as core
from servecheck.reference.cache import cluster
from servecheck.reference.cache.importing import Source
from servecheck.reference.cache.picks import Picks
from servecheck.reference.cache.pools import PhaseCounts, PlanResult, Pool, Setting
from servecheck.reference.cores import cores
from servecheck.reference.errors import InputError
from servecheck.reference.progress import Advance, ignore_progress
from servecheck.spec.cache.layouts import Policy

MAX_POOL_EXPERTS = 1 << 22
MAX_BELADY_RECORDS = (1 << 32) - 2
CLUSTER_JOBS = 64
"""The most jobs sent to a cluster. Each job reads the source again, so one job handles many settings."""


def default_budgets(picks: Picks) -> list[int]:
    """Budgets that start at the size of one token's experts, and double until all experts fit."""
    token, whole = picks.token_bytes(), picks.experts * sum(picks.expert_bytes())
    return sorted({min(token << doublings, whole) for doublings in range(picks.experts.bit_length() + 1)})


def replay_pool(picks: Picks, setting: Setting) -> PlanResult:
    return plan(picks, [setting])[0]


def plan(
    picks: Picks, settings: Sequence[Setting], *, threads: int | None = None, advance: Advance = ignore_progress
) -> list[PlanResult]:
    """Replay `picks`, as `Source.read` returns them, with each of the `settings`. Returns one result per setting.

    A result has `hit_rate`, `decode_hit_rate`, `read_bytes_per_token`, `peak_bytes`, and the counts `prompt`, `decode`
    and `total`. `threads` (by default one per core) changes only the speed, and `advance(1)` is called after each
    setting. Raises UsageError if an expert size is unknown, and InputError if the picks exceed the planner's limits.
    """
    _check(picks, settings)
    outcomes, stop = [], bytearray(1)
    with ThreadPoolExecutor(threads or cores()) as pool:  # The main thread only waits, so it can react to Ctrl-C.
        try:
            for outcome in pool.map(partial(_run, picks, picks.expert_bytes(), stop), settings):
                outcomes.append(outcome)
                advance(1)
        finally:
            stop[0] = 1
            pool.shutdown(cancel_futures=True)
    return outcomes


def _check(picks: Picks, settings: Sequence[Setting]) -> None:
    layers = len(picks.layers)
    if layers * picks.experts > MAX_POOL_EXPERTS:
        raise InputError(f"{picks.name}: {layers} layers of {picks.experts} experts; at most {MAX_POOL_EXPERTS} in all")
    if layers * picks.tokens > MAX_BELADY_RECORDS and any(each.policy is Policy.BELADY for each in settings):
        raise InputError(f"{picks.name}: with belady, tokens x layers must be at most {MAX_BELADY_RECORDS}")


def _run(picks: Picks, sizes: Sequence[int], stop: bytearray, setting: Setting) -> PlanResult:
    counts = array("Q", [0]) * (len(sizes) * core.POOL_FIELDS)
    core.run_pool(
        ids=picks.ids.data,
        prompts=array("I", chain.from_iterable(picks.prompts)),
        sizes=array("Q", sizes),
        counts=counts,
        stop=stop,
        tokens=picks.tokens,
        layers=len(sizes),
        experts=picks.experts,
        top_k=picks.top_k,
        stride=picks.ids.shape[2],
        policy=setting.policy,
        budget=setting.pool_bytes(len(sizes)),
        shared=setting.pool is Pool.SHARED,
    )

    def tally(tokens: int, lookups: Sequence[int], hits: Sequence[int]) -> PhaseCounts:
        return PhaseCounts(tokens, sum(lookups), sum(hits), sum(map(mul, lookups, sizes)) - sum(map(mul, hits, sizes)))

    *columns, prompt_peaks, decode_peaks = (counts[field :: core.POOL_FIELDS] for field in range(core.POOL_FIELDS))
    prompt, decode = tally(picks.prompt_tokens, *columns[:2]), tally(picks.tokens - picks.prompt_tokens, *columns[2:])
    return PlanResult(setting, prompt, decode, sum(map(max, prompt_peaks, decode_peaks)), sum(decode_peaks))


def plan_on_cluster(
    source: Source, picks: Picks, settings: Sequence[Setting], scheduler: str, advance: Advance = ignore_progress
) -> list[PlanResult]:
    """Like `plan`, on a Dask cluster. Workers read the ids from `source`, and get prompts and sizes from `picks`."""
    _check(picks, settings)
    source, fingerprint = replace(source, path=Path(source.path).resolve()), _fingerprint(picks)
    work = partial(_run_on_worker, source, fingerprint, replace(picks, ids=picks.ids[:0].copy()))
    shares = [settings[first::CLUSTER_JOBS] for first in range(min(CLUSTER_JOBS, len(settings)))]
    by_setting: dict[Setting, PlanResult] = {}
    for _, outcomes in cluster.run(scheduler, work, shares):
        by_setting |= {outcome.setting: outcome for outcome in outcomes}
        advance(len(outcomes))
    return [by_setting[setting] for setting in settings]


def _run_on_worker(
    source: Source, fingerprint: bytes, template: Picks, settings: Sequence[Setting]
) -> list[PlanResult]:
    picks = cluster.read_on_worker(source.read, _fingerprint, fingerprint, str(source.path))
    return plan(replace(template, ids=picks.ids), settings, threads=1)


def _fingerprint(picks: Picks) -> bytes:
    return cluster.fingerprint((picks.ids.shape, picks.experts), picks.ids.data.cast("B"))
