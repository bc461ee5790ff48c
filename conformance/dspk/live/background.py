"""A thread for work that must never delay the live traffic."""

import queue
import threading
from collections.abc import Callable

MAX_BACKLOG_BYTES = 256 << 20
STALL_SECONDS = 3.0
"""`close` gives up on a thread that finishes no job for this long."""
_JOB_BYTES = 2048
"""Roughly the memory that a waiting job takes, apart from its data."""


class BackgroundQueue:
    """Runs jobs in order on a thread of its own, so that `put` never blocks.

    It stops for good when a job raises or the backlog passes MAX_BACKLOG_BYTES. It then calls `on_failure` once,
    with the reason. The jobs that it has run are therefore always the first ones, without a gap.
    """

    def __init__(self, on_failure: Callable[[str], None] = lambda reason: None) -> None:
        self.failed = False
        self._on_failure = on_failure
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], int] | None] = queue.SimpleQueue()
        self._put_bytes = self._done_bytes = 0  # each is written by one thread only
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def put(self, job: Callable[[], object], size: int = 0) -> None:
        """Queue a job that keeps `size` bytes of data alive until it has run."""
        if self._put_bytes - self._done_bytes > MAX_BACKLOG_BYTES:
            self._fail(f"it fell more than {MAX_BACKLOG_BYTES >> 20} MiB behind the traffic")
        if not self.failed:
            self._put_bytes += size + _JOB_BYTES
            self._jobs.put((job, size + _JOB_BYTES))

    def close(self) -> None:
        """Wait for the queued jobs, as long as they make progress."""
        self._jobs.put(None)
        while self._thread.is_alive():
            before = self._done_bytes
            self._thread.join(STALL_SECONDS)
            if self._thread.is_alive() and self._done_bytes == before:
                self._fail(f"it made no progress for {STALL_SECONDS:g} s")
                return

    def _run(self) -> None:
        try:
            for job, size in iter(self._jobs.get, None):
                job()
                self._done_bytes += size
        except OSError as error:
            self._fail(error.strerror or str(error))
        except Exception as error:  # noqa: BLE001 (a bug in a job must not cut off a live engine)
            self._fail(f"internal error: {error!r}")

    def _fail(self, reason: str) -> None:
        if not self.failed:
            self.failed = True
            self._on_failure(reason)
