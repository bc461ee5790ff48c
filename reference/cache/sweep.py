"""Many replays of one trace, on local threads or a Dask cluster."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from servecheck.reference.cache.keep import KeepMap
from servecheck.reference.cache.options import Options
from servecheck.reference.cache.result import Result
from servecheck.reference.cache.simulator import miss_curve, replay
from servecheck.reference.cache.trace import Trace, read_trace
from servecheck.reference.errors import UsageError
from servecheck.reference.progress import Advance, unheard
from servecheck.spec.cache.constants import Policy

CURVE_PAYS_FROM = 8
"""A whole curve costs about as much as this many replays."""
CONNECT_SECONDS = 10
_SAMPLE_BYTES = 1 << 16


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
    advance: Advance = unheard,
) -> list[Point]:
    """The points of all jobs, in the jobs' order. A cluster's workers open the trace by its absolute path."""
    for job in jobs:
        job.options.check(trace, None)
    if scheduler is None:
        finished: Iterator[tuple[int, list[Point]]] = enumerate(job.run(trace, threads) for job in jobs)
    else:
        finished = _on_cluster(trace, jobs, threads or 1, scheduler)
    points = {}
    for index, found in finished:
        points[index] = found
        advance(1)
    return [point for index in sorted(points) for point in points[index]]


def _on_cluster(trace: Trace, jobs: Sequence[Job], threads: int, address: str) -> Iterator[tuple[int, list[Point]]]:
    try:
        from distributed import Client, KilledWorker, as_completed
    except ImportError:
        raise UsageError("--scheduler needs Dask: install servecheck with its [dask] extra") from None
    if not address.strip():
        raise UsageError("the scheduler's address is empty")
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot reach the Dask scheduler at {address}: {error}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=3 * CONNECT_SECONDS)
        except TimeoutError:
            raise UsageError(f"the Dask scheduler at {address} has no workers") from None
        path, fingerprint = str(Path(trace.name).resolve()), _fingerprint(trace)
        futures = {
            client.submit(_run_on_worker, job, path, fingerprint, threads, pure=False): index
            for index, job in enumerate(jobs)
        }
        for future in as_completed(futures, loop=client.loop):
            try:
                yield futures[future], future.result()
            except (KilledWorker, ImportError, CancelledError) as error:
                raise UsageError(f"the Dask cluster lost a job (has each worker this servecheck?): {error}") from None


def _run_on_worker(job: Job, path: str, fingerprint: bytes, threads: int) -> list[Point]:
    try:
        trace = read_trace(path)
    except OSError as error:
        raise UsageError(f"a Dask worker cannot read {path}: {error.strerror}; use a shared file system") from None
    if _fingerprint(trace) != fingerprint:
        raise UsageError(f"a Dask worker sees another trace at {path} than this machine does")
    return job.run(trace, threads)


def _fingerprint(trace: Trace) -> bytes:
    shape = repr((trace.layers, trace.experts, trace.top_m, trace.tokens)).encode()
    return hashlib.sha256(shape + trace.records[:_SAMPLE_BYTES] + trace.records[-_SAMPLE_BYTES:]).digest()
