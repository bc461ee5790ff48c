"""The one check, shared by every command, on what an output may replace.

An output may replace an empty file or an earlier output of its own format. It never replaces an input, another output
of the same command, or any other file, so a slip on the command line loses nothing.
"""

import os
import re
from collections.abc import Iterable, Mapping
from enum import Enum
from pathlib import Path

from servecheck.reference.errors import UsageError
from servecheck.reference.files import inherited_descriptor, stage

_SAMPLE_BYTES = 64 << 10
"""How much is read from each end of an existing file to recognise its format."""


class Format(Enum):
    """What a command writes: its name in messages, and a regular expression that matches the start of such a file."""

    JSON = "JSON report", rb'\{\s*"format":\s*\d+,.{0,2000}?"(servecheck|verdict|results|rows|tokens)":'
    HTML = "HTML report", rb"<!DOCTYPE html>.{0,2000}?<title>servecheck"
    JUNIT = "JUnit report", rb"(<\?xml[^>]*>\s*)?<testsuites?[\s>]"
    CSV = "table of results", rb'"?(keep|budget_bytes)"?[,;]'
    PLOT = "plot", rb"(\x89PNG|<\?xml|%PDF).*Matplotlib"
    KNOWN_FAILURES = "known-failures file", rb"(?i)(#[^\n]*+\s*+)*+(\Z|\w+(:\w[^\s#]*|(\.[\w-]+){2})[ \t]*(#|\r|\n|\Z))"
    CAPTURE = "capture", rb"\{"  # captures are appended to, and CaptureWriter checks every line first
    Q4RT = "Q4RT trace", rb"Q4RT"
    FRONTIER = "Frontier trace", rb"arrived_at,"
    MOONCAKE = "Mooncake trace", rb'\{"timestamp": \d+, "input_length": \d+, "output_length": \d+, "hash_ids": '
    TRACE_MANIFEST = "manifest of a trace bundle", rb'\{.*"(block_contract|sampling_u_max)"\s*:'
    TRACE_REQUESTS = "requests file of a trace bundle", rb'\{[^\n]*"(source_index|runtime_block_ids)"\s*:'
    TRACE_DELAYS = "delays file of a trace bundle", rb"line,after_line,"
    C_HEADER = "exported C header", rb"/\* Written by `servecheck spec export c`"

    def __init__(self, description: str, pattern: bytes) -> None:
        self.description, self._pattern = description, pattern

    def describes(self, path: Path) -> bool:
        """Whether the file has this format or is empty."""
        with path.open("rb") as stream:
            sample = stream.read(_SAMPLE_BYTES)
            if self is Format.PLOT:  # A PDF file names its creator near the end.
                stream.seek(max(path.stat().st_size - _SAMPLE_BYTES, 0))
                sample += stream.read()
        sample = sample.removeprefix(b"\xef\xbb\xbf").lstrip()
        return not sample or bool(re.match(self._pattern, sample, re.DOTALL))


def check_outputs(outputs: Mapping[Format, Path | None], inputs: Iterable[Path | str | None] = ()) -> None:
    """Raise UsageError or OSError, before any work, if an output cannot be written or would destroy another file.

    Standard input always counts as an input. A device or a pipe is not replaced, so it may be named more than once.
    """
    input_files = [name for name in [*inputs, "/dev/stdin"] if name and Path(name).is_file()]
    written = set()
    for file_format, path in outputs.items():
        if path is None or inherited_descriptor(path) is not None or (staged := stage(path)) is None:
            continue
        staged.unlink()
        if (real_path := os.path.realpath(path)) in written:
            raise UsageError(f"{path} is named twice; each output needs a file of its own")
        written.add(real_path)
        if not path.exists():
            continue
        if any(map(path.samefile, input_files)):
            raise UsageError(f"{path} is an input, and would be lost; name another file for the output")
        if not file_format.describes(path):
            raise UsageError(
                f"{path} is not an earlier {file_format.description}, and would be lost; "
                "name another file for the output, or delete this one first"
            )
