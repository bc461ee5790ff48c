"""The options of `prepare` and `import_trace`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from servecheck.reference.errors import UsageError
from servecheck.spec.trace import layouts

MAX_SECONDS = 1e300


@dataclass(frozen=True, kw_only=True)
class BundleOptions:
    """The options that `prepare` and `import_trace` share."""

    sampling_u_max: Sequence[float] = (1.0,)
    served_model_name: str = layouts.DEFAULT_SERVED_MODEL_NAME
    max_model_len: int | None = None
    runtime_block_size: int = layouts.DEFAULT_RUNTIME_BLOCK_SIZE
    window_seconds: float | None = None
    trust_remote_code: bool = False
    redact: bool = True

    def check(self, source_block_size: int) -> None:
        """Raise UsageError if a size or the window is out of range."""
        if not 0 < (size := self.runtime_block_size) <= layouts.MAX_BLOCK_SIZE:
            raise UsageError(f"--runtime-block-size must be from 1 to {layouts.MAX_BLOCK_SIZE}, not {size}")
        if source_block_size <= 0 or source_block_size % size:
            wanted = f"a positive multiple of --runtime-block-size ({size})"
            raise UsageError(f"--source-block-size must be {wanted}, not {source_block_size}")
        if self.max_model_len is not None and self.max_model_len <= 0:
            raise UsageError(f"--max-model-len must be positive, not {self.max_model_len}")
        if self.window_seconds is not None and not 1e-9 <= self.window_seconds <= MAX_SECONDS:
            raise UsageError(f"--window-seconds must be a positive number, not {self.window_seconds}")


@dataclass(frozen=True, kw_only=True)
class PrepareOptions(BundleOptions):
    """The options of `prepare`. Each keyword is the flag of the same name of `servecheck trace prepare`.

    They are `sampling_u_max` (a list of thresholds), `served_model_name`, `max_model_len`, `source_block_size`,
    `runtime_block_size`, `batch_size`, `window_seconds`, `trust_remote_code` and `redact`. Without `window_seconds`,
    the window is the time from the first arrival to the last, or 600 seconds if `redact` is off. A value that is out
    of range makes `prepare` raise UsageError.
    """

    max_model_len: int = layouts.DEFAULT_MAX_MODEL_LEN
    source_block_size: int = layouts.DEFAULT_SOURCE_BLOCK_SIZE
    batch_size: int = layouts.DEFAULT_BATCH_SIZE


@dataclass(frozen=True, kw_only=True)
class ImportOptions(BundleOptions):
    """The options of `import_trace`. Each keyword is the flag of the same name of `servecheck trace import`.

    They are those of PrepareOptions without `batch_size`, and `seed`, `time_unit` and `model`. By default there is no
    length limit, and the block size and the time unit are those of the trace's format. A value that is out of range
    makes `import_trace` raise UsageError.
    """

    seed: int = 0
    source_block_size: int | None = None
    time_unit: str | None = None
    model: str | Path | None = None
