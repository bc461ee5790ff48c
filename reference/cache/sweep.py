"""Many replays of one trace, on local threads or a Dask cluster."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

from servecheck.reference.cache import cluster
from servecheck.reference.cache.keep import KeepMap
from servecheck.reference.cache.options import Options
from servecheck.reference.cache.q4rt.trace import Trace, read_trace
from servecheck.reference.cache.result import Result
from servecheck.reference.cache.simulator import miss_curve, replay
from servecheck.reference.progress import Advance, ignore_progress
from servecheck.spec.cache.constants import Policy

CURVE_PAYS_FROM = 8
"""A whole curve costs about as much as this many replays."""


@dataclass(frozen=True)
class Point:
    keep: str
    """The keep map's name."""
    result: Result


@dataclass(frozen=True)
class Job:
    options: Options
    capacities: Sequence[int]
    keep_name: str
    keep: KeepMap | None

    def run(self, trace: Trace, threads: int | None) -> list[Point]:
        if len(self.capacities) == 1:
            results = [replay(trace, self.options, self.keep, threads=threads)]
        else:
            results = miss_curve(trace, self.options, self.keep, capacities=self.capacities, threads=threads)
        return [Point(self.keep_name, result) for result in results]


def plan(
    common: Options,
    policies: Sequence[Policy],
    capacities: Sequence[int],
    bonuses: Sequence[float],
    keeps: Mapping[str, KeepMap | None],
) -> list[Job]:
    """The jobs for every combination. `common` gives the other options."""
    jobs = []
    for (name, keep), bonus, policy in product(keeps.items(), bonuses, policies):
        options = replace(common, policy=policy, bonus=bonus)
        one_pass = not options.reroutes and len(capacities) >= CURVE_PAYS_FROM
        for group in [capacities] if one_pass else [[capacity] for capacity in capacities]:
            jobs.append(Job(replace(options, capacity=group[0]), group, name, keep))
    return jobs


def sweep(
    trace: Trace,
    jobs: Sequence[Job],
    *,
    threads: int | None = None,
    scheduler: str | None = None,
    advance: Advance = ignore_progress,
) -> list[Point]:
    """The points of all jobs, in the jobs' order. A cluster's workers open the trace by its absolute path."""
    for job in jobs:
        job.options.for_trace(trace)
    if scheduler is None:
        finished: Iterator[tuple[int, list[Point]]] = enumerate(job.run(trace, threads) for job in jobs)
    else:
        work = partial(_run_on_worker, str(Path(trace.name).resolve()), _fingerprint(trace), threads or 1)
        finished = cluster.run(scheduler, work, jobs)
    points = {}
    for index, found in finished:
        points[index] = found
        advance(1)
    return [point for index in sorted(points) for point in points[index]]


def _run_on_worker(path: str, fingerprint: bytes, threads: int, job: Job) -> list[Point]:
    return job.run(cluster.reread(partial(read_trace, path), _fingerprint, fingerprint, path), threads)


def _fingerprint(trace: Trace) -> bytes:
    return cluster.fingerprint((trace.layers, trace.experts, trace.top_m, trace.tokens), trace.records)
