"""Running jobs on a Dask cluster. The trace is not sent to the workers; each reads it from a shared file system."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import TypeVar

from servecheck.reference.errors import UsageError

CONNECT_SECONDS = 10
_SAMPLE_BYTES = 1 << 16
T = TypeVar("T")
Job = TypeVar("Job")


def run(address: str, work: Callable[[Job], T], jobs: Sequence[Job]) -> Iterator[tuple[int, T]]:
    """Call `work` on each job in the cluster. Yields each job's index and result, in the order in which they finish."""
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
        futures = {client.submit(work, job, pure=False): index for index, job in enumerate(jobs)}
        for future in as_completed(futures, loop=client.loop):
            try:
                yield futures[future], future.result()
            except (KilledWorker, ImportError, CancelledError) as error:
                raise UsageError(f"the Dask cluster lost a job; check each worker's servecheck: {error}") from None


def fingerprint(shape: object, data: memoryview) -> bytes:
    """A quick digest of a trace: its shape, and the start and end of its data."""
    return hashlib.sha256(repr(shape).encode() + data[:_SAMPLE_BYTES] + data[-_SAMPLE_BYTES:]).digest()


def read_on_worker(read: Callable[[], T], fingerprint_of: Callable[[T], bytes], expected: bytes, path: str) -> T:
    """Call `read`, and raise UsageError unless this worker sees the same file content as the submitting machine."""
    try:
        content = read()
    except OSError as error:
        raise UsageError(f"a Dask worker cannot read {path}: {error.strerror}; use a shared file system") from None
    if fingerprint_of(content) != expected:
        raise UsageError(f"a Dask worker sees a different trace at {path} than this machine does")
    return content
