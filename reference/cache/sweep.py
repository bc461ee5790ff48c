"""Replays one trace with many combinations of options, in local threads or on a Dask cluster."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

from servecheck.reference.cache import cluster
from servecheck.reference.cache.keep import KeepMap
from servecheck.reference.cache.options import Options
from servecheck.reference.cache.q4rt.records import Trace
from servecheck.reference.cache.q4rt.trace import read_trace
from servecheck.reference.cache.result import Result
from servecheck.reference.cache.simulator import miss_curve, replay
from servecheck.reference.progress import Advance, ignore_progress
from servecheck.spec.cache.layouts import Policy

MIN_CAPACITIES_FOR_CURVE = 8
"""One pass over all capacities takes about as long as this many single replays, so it is used for this many or more."""
DEFAULT_STEPS = 16


@dataclass(frozen=True)
class SweepPoint:
    keep: str
    """The keep map's file name, or NONE."""
    result: Result


@dataclass(frozen=True)
class SweepJob:
    options: Options
    capacities: Sequence[int]
    keep_name: str
    keep: KeepMap | None

    def run(self, trace: Trace, threads: int | None) -> list[SweepPoint]:
        if len(self.capacities) == 1:
            results = [replay(trace, self.options, self.keep, threads=threads)]
        else:
            results = miss_curve(trace, self.options, self.keep, capacities=self.capacities, threads=threads)
        return [SweepPoint(self.keep_name, result) for result in results]


def default_capacities(top_k: int, experts: int) -> list[int]:
    """About DEFAULT_STEPS evenly spaced capacities, from one token's picks up to all experts."""
    return sorted({top_k, *range(experts, top_k, -max(1, experts // DEFAULT_STEPS))})


def jobs_for(
    common: Options,
    policies: Sequence[Policy],
    capacities: Sequence[int],
    bonuses: Sequence[float],
    keeps: Mapping[str, KeepMap | None],
) -> list[SweepJob]:
    """The jobs that cover every combination of the given values. `common` supplies all other options."""
    jobs = []
    for (name, keep), bonus, policy in product(keeps.items(), bonuses, policies):
        options = replace(common, policy=policy, bonus=bonus)
        one_pass = not options.reroutes and len(capacities) >= MIN_CAPACITIES_FOR_CURVE
        for group in [capacities] if one_pass else [[capacity] for capacity in capacities]:
            jobs.append(SweepJob(replace(options, capacity=group[0]), group, name, keep))
    return jobs


def sweep(
    trace: Trace,
    jobs: Sequence[SweepJob],
    *,
    threads: int | None = None,
    scheduler: str | None = None,
    advance: Advance = ignore_progress,
) -> list[SweepPoint]:
    """Run the jobs, and return their results in the same order. With `scheduler`, they run on that Dask cluster."""
    for job in jobs:
        job.options.for_trace(trace)
    if scheduler is None:
        finished: Iterator[tuple[int, list[SweepPoint]]] = enumerate(job.run(trace, threads) for job in jobs)
    else:
        work = partial(_run_on_worker, str(Path(trace.name).resolve()), _fingerprint(trace), threads or 1)
        finished = cluster.run(scheduler, work, jobs)
    points = {}
    for index, found in finished:
        points[index] = found
        advance(1)
    return [point for index in sorted(points) for point in points[index]]


def _run_on_worker(path: str, fingerprint: bytes, threads: int, job: SweepJob) -> list[SweepPoint]:
    return job.run(cluster.read_on_worker(partial(read_trace, path), _fingerprint, fingerprint, path), threads)


def _fingerprint(trace: Trace) -> bytes:
    return cluster.fingerprint((trace.layers, trace.experts, trace.top_m, trace.tokens), trace.records)
