"""`servecheck worker`."""

import contextlib
import logging
import pkgutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from servecheck.commands.common import command_line, file_option
from servecheck.commands.reporting import HtmlReport, JsonReport, conclude
from servecheck.commands.traffic import ProfileName, Strict, start_recorder, stop_on_signals
from servecheck.conformance.client.faulty_worker.catalogue import schedule
from servecheck.conformance.client.faulty_worker.chaos import chaos_report
from servecheck.conformance.client.faulty_worker.injection import ForgetfulWorker
from servecheck.conformance.client.faulty_worker.server import ChaosServer
from servecheck.conformance.dspk.live.audit import Side
from servecheck.reference.dspk.drafter import Drafter, HashDrafter
from servecheck.reference.dspk.profile import DEFAULT_PROFILE, Profile, load_profile
from servecheck.reference.dspk.server import Server
from servecheck.reference.dspk.transport import Address
from servecheck.reference.dspk.worker import Worker
from servecheck.reference.dspk.worker.transformer import TransformerDrafter
from servecheck.reference.errors import UsageError
from servecheck.reference.import_path import split_python_path
from servecheck.reference.outputs import Format, check_outputs

app = command_line()
EVERY, DEADLINE_MS = 20, 50
_DRAFTER_HELP = "hash, transformer, or MODULE:NAME of a callable that takes the profile and returns a drafter."
_DRAFTERS: dict[str, Callable[[Profile], Drafter]] = {"hash": HashDrafter, "transformer": TransformerDrafter}


@app.command()
def worker(
    listen: Annotated[
        str, typer.Option(metavar="URL", help="A tcp://, ofl:// or o1tcp:// URL. Port 0 picks a free port.")
    ] = "tcp://127.0.0.1:0",
    profile: ProfileName = DEFAULT_PROFILE,
    sampled: Annotated[bool, typer.Option("--sampled", help="Sample the drafts, and send a PP3Q trailer.")] = False,
    drafter: Annotated[str, typer.Option("--drafter", metavar="DRAFTER", help=_DRAFTER_HELP)] = "hash",
    chaos: Annotated[bool, typer.Option("--chaos", help="Inject faults, and check how the client reacts.")] = False,
    seed: Annotated[int | None, typer.Option(metavar="N", help="The seed for the order of faults. Default: 0.")] = None,
    every: Annotated[
        int | None, typer.Option(metavar="N", min=1, help=f"About how many STEPs between faults. Default: {EVERY}.")
    ] = None,
    deadline_ms: Annotated[
        int | None,
        typer.Option(metavar="MS", min=1, max=600_000, help=f"The client's deadline. Default: {DEADLINE_MS}."),
    ] = None,
    fatal: Annotated[bool, typer.Option("--fatal", help="Also inject faults after which a client may stop.")] = False,
    capture: Annotated[Path | None, file_option("--capture", "Append the traffic to this file, for `audit`.")] = None,
    strict: Strict = False,
    json: JsonReport = None,
    html: HtmlReport = None,
) -> None:
    """Serve the reference DSPK worker until Ctrl-C. Its URL is the first line of output.

    When it refuses a HELLO or an ofl handshake, it says why on stderr. The options listed after --chaos require it.
    With --chaos, Ctrl-C, SIGTERM or SIGHUP ends it with a report on the client. Exit code: 0 nothing failed, 1 a rule
    is broken, 2 bad usage or no fault was injected.
    """
    if not chaos and (seed is not None or any((every, deadline_ms, fatal, capture, strict, json, html))):
        raise UsageError("--seed, --every, --deadline-ms, --fatal, --capture, --strict, --json and --html need --chaos")
    address, shape = Address.parse(listen), load_profile(profile)
    model = _make_drafter(drafter, shape)
    logging.basicConfig(format="servecheck: %(message)s")
    logging.getLogger("servecheck").setLevel(logging.INFO)
    if not chaos:
        plain = Server(Worker(shape, sampled=sampled, drafter=model, clock=time.monotonic_ns), address)
        with contextlib.closing(plain), contextlib.suppress(KeyboardInterrupt):
            print(plain.address, flush=True)
            plain.serve_forever()
        return
    check_outputs({Format.CAPTURE: capture, Format.JSON: json, Format.HTML: html}, [profile])
    faulty = ForgetfulWorker(shape, sampled=sampled, drafter=model, clock=time.monotonic_ns)
    with contextlib.closing(start_recorder(Side.CLIENT, capture)) as recorder:
        server = ChaosServer(faulty, address, recorder.add, deadline=(deadline_ms or DEADLINE_MS) / 1000)
        server.plan(schedule(seed or 0, address.scheme, sampled=sampled, every=every or EVERY, fatal=fatal))
        with contextlib.closing(server):  # closing passes the unanswered requests to the recorder
            stop_on_signals(server.stop)
            print(server.address, flush=True)
            server.serve()
    conclude(chaos_report(server, recorder, strict=strict), json, html)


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
