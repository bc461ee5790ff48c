"""`servecheck worker`."""

import contextlib
import logging
import pkgutil
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import typer

from servecheck.commands.common import command_line, file_option
from servecheck.commands.reporting import HtmlReport, JsonReport, conclude
from servecheck.commands.traffic import Strict, start_recorder, stop_on_signals
from servecheck.conformance.client.faulty_worker.catalogue import FAULTS, schedule
from servecheck.conformance.client.faulty_worker.injection import ForgetfulWorker, PlannedFault
from servecheck.conformance.client.faulty_worker.server import ChaosServer
from servecheck.conformance.dspk.live.audit import Side
from servecheck.conformance.results import Report
from servecheck.reference.dspk.drafter import Drafter, HashDrafter
from servecheck.reference.dspk.profile import DEFAULT_PROFILE, Profile, load_profile
from servecheck.reference.dspk.server import Server
from servecheck.reference.dspk.transport import Address
from servecheck.reference.dspk.worker import Worker
from servecheck.reference.dspk.worker.transformer import TransformerDrafter
from servecheck.reference.errors import UsageError
from servecheck.reference.import_path import split_python_path
from servecheck.reference.outputs import Format, check_outputs
from servecheck.reference.text import counted

app = command_line()
EVERY, DEADLINE_MS = 20, 50
_log = logging.getLogger("servecheck")
_DRAFTERS: dict[str, Callable[[Profile], Drafter]] = {"hash": HashDrafter, "transformer": TransformerDrafter}


@app.command()
def worker(
    listen: Annotated[
        str, typer.Option(metavar="URL", help="A tcp://, ofl:// or o1tcp:// URL. Port 0 takes a free one.")
    ] = "tcp://127.0.0.1:0",
    profile: Annotated[str, typer.Option(metavar="NAME|FILE", help="The model's shape.")] = DEFAULT_PROFILE,
    sampled: Annotated[bool, typer.Option("--sampled", help="Draw the drafts from q, and send PP3Q.")] = False,
    drafter: Annotated[
        str | None,
        typer.Option(
            "--drafter",
            metavar="DRAFTER",
            help="hash (the default), transformer, or MODULE:NAME, which makes one from the profile.",
        ),
    ] = None,
    chaos: Annotated[bool, typer.Option("--chaos", help="Misbehave on a schedule, and judge the client.")] = False,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Seeds the schedule. Default: 0.")] = None,
    every: Annotated[
        int | None, typer.Option(metavar="N", min=1, help=f"The STEPs between misbehaviours. Default: {EVERY}.")
    ] = None,
    deadline_ms: Annotated[
        int | None,
        typer.Option(metavar="MS", min=1, max=600_000, help=f"The client's deadline. Default: {DEADLINE_MS}."),
    ] = None,
    fatal: Annotated[bool, typer.Option("--fatal", help="End each pass with a fault that may stop a client.")] = False,
    capture: Annotated[Path | None, file_option("--capture", "Append the traffic to this file, for `audit`.")] = None,
    strict: Strict = False,
    json: JsonReport = None,
    html: HtmlReport = None,
) -> None:
    """Serve the reference DSPK worker until Ctrl-C. Its URL is the first line of output.

    It says on stderr why it refuses a HELLO or an ofl handshake. The options after --chaos need it. With it, Ctrl-C,
    SIGTERM or SIGHUP ends with a summary. Exit code: 0 nothing failed, 1 a rule is broken, 2 bad usage or the worker
    never misbehaved.
    """
    address, shape = Address.parse(listen), load_profile(profile)
    plugged = _make_drafter(drafter, shape) if drafter else None
    logging.basicConfig(format="servecheck: %(message)s")
    _log.setLevel(logging.INFO)
    if chaos:
        check_outputs({Format.CAPTURE: capture, Format.JSON: json, Format.HTML: html}, [profile])
        fickle = ForgetfulWorker(shape, sampled=sampled, drafter=plugged, clock=time.monotonic_ns)
        cues = schedule(seed or 0, address.scheme, sampled=sampled, every=every or EVERY, fatal=fatal)
        report = _misbehave(fickle, address, cues, (deadline_ms or DEADLINE_MS) / 1000, capture, strict=strict)
        conclude(report, json, html)
    if seed is not None or any((every, deadline_ms, fatal, capture, strict, json, html)):
        raise UsageError("--seed, --every, --deadline-ms, --fatal, --capture, --strict, --json and --html need --chaos")
    server = Server(Worker(shape, sampled=sampled, drafter=plugged, clock=time.monotonic_ns), address)
    with contextlib.closing(server), contextlib.suppress(KeyboardInterrupt):
        print(server.address, flush=True)
        server.serve_forever()


def _misbehave(
    fickle: ForgetfulWorker,
    address: Address,
    cues: Iterable[PlannedFault],
    deadline: float,
    capture: Path | None,
    *,
    strict: bool,
) -> Report:
    server = ChaosServer(fickle, address, lambda exchange, fault: recorder.add(exchange, fault), deadline=deadline)
    server.plan(cues)
    # The server reports its open exchanges when it closes, so it closes before the recorder.
    with contextlib.closing(start_recorder(Side.CLIENT, capture)) as recorder, contextlib.closing(server):
        stop_on_signals(server.stop)
        print(server.address, flush=True)
        server.serve()
    report = recorder.audit.report(f"traffic to {server.address}", strict=strict, exercised=server.exercised)
    report.errors += recorder.errors
    if all(FAULTS[name].harmless for name in server.done):
        report.errors.append("the worker never misbehaved, so nothing was tested; send more STEPs, or lower --every")
    summary = f"The worker misbehaved {counted(server.done.total(), 'time')}, in {counted(len(server.done), 'way')}."
    report.figures["chaos"] = {"summary": summary, **server.done}
    return report


def _make_drafter(name: str, profile: Profile) -> Drafter:
    if name in _DRAFTERS:
        return _DRAFTERS[name](profile)
    sys.path += [*split_python_path()[1], str(Path.cwd())]
    try:
        drafter: Drafter = pkgutil.resolve_name(name)(profile)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UsageError(
            f"cannot make a drafter with {name}(profile): {error}; built in: {', '.join(_DRAFTERS)}"
        ) from None
    return drafter
