"""The options and the set-up that `tap`, `audit`, `bench`, `parity` and `worker` share."""

import contextlib
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from servecheck.conformance.dspk.live.audit import Side, TrafficAudit
from servecheck.conformance.dspk.live.recorder import Recorder
from servecheck.terminal import warn

WorkerUrl = Annotated[str, typer.Option("--worker", metavar="URL", help="The worker's tcp://, ofl:// or o1tcp:// URL.")]
ProfileName = Annotated[str | None, typer.Option("--profile", metavar="NAME|FILE", help="The shape of the model.")]
Timeout = Annotated[float, typer.Option("--timeout", metavar="SECONDS", help="How long to wait for one reply.")]
Seed = Annotated[int, typer.Option("--seed", metavar="N", help="The random seed of the generated traffic.")]
JudgedSide = Annotated[Side, typer.Option("--judge", case_sensitive=False, help="Which side's rules to check.")]
Strict = Annotated[bool, typer.Option("--strict", help="Also fail if a SHOULD rule is broken.")]
_SWITCH_SECONDS = 0.0002
"""How long a recorder thread may hold Python's global lock while traffic waits. The default would be 5 ms."""


def start_recorder(side: Side, capture: Path | None) -> Recorder:
    """A recorder that prints findings to stdout and warnings to stderr."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    return Recorder(TrafficAudit(side), capture, _show, warn)


def _show(line: str) -> None:
    with contextlib.suppress(OSError):  # the caller may have closed stdout after reading the URL
        print(line, flush=True)


def stop_on_signals(stop: Callable[[], None]) -> None:
    """Call `stop` at SIGINT, SIGTERM or SIGHUP. A second SIGINT or SIGTERM interrupts without a report."""

    def handle(number: int, frame: object) -> None:
        stop()
        if number != signal.SIGHUP:  # closing a terminal sends it twice
            signal.signal(number, signal.default_int_handler)

    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:  # nohup ignores it
            signal.signal(number, handle)
