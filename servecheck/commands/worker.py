"""`servecheck worker`."""

import contextlib
import pkgutil
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from servecheck.commands.common import command_line
from servecheck.reference.dspk.drafter import Drafter
from servecheck.reference.dspk.profile import DEFAULT_PROFILE, Profile, load_profile
from servecheck.reference.dspk.server import Server
from servecheck.reference.dspk.transport import Address
from servecheck.reference.dspk.worker import Worker
from servecheck.reference.errors import UsageError

app = command_line()


@app.command()
def worker(
    listen: Annotated[
        str, typer.Option(metavar="URL", help="tcp://HOST:PORT or ofl://HOST:PORT. Port 0 takes a free one.")
    ] = "tcp://127.0.0.1:0",
    profile: Annotated[str, typer.Option(metavar="NAME|FILE", help="The model's shape.")] = DEFAULT_PROFILE,
    sampled: Annotated[bool, typer.Option("--sampled", help="Draw the drafts from q, and send PP3Q.")] = False,
    drafter: Annotated[
        str | None, typer.Option(metavar="MODULE:NAME", help="Makes a drafter from the profile. Default: a hash.")
    ] = None,
) -> None:
    """Serve the reference DSPK worker until Ctrl-C. Its URL is the first line of output."""
    address, shape = Address.parse(listen), load_profile(profile)
    plugged = _make_drafter(drafter, shape) if drafter else None
    server = Server(Worker(shape, sampled=sampled, drafter=plugged, clock=time.monotonic_ns), address)
    with contextlib.closing(server), contextlib.suppress(KeyboardInterrupt):
        print(server.address, flush=True)
        server.serve_forever()


def _make_drafter(name: str, profile: Profile) -> Drafter:
    sys.path.append(str(Path.cwd()))
    try:
        drafter: Drafter = pkgutil.resolve_name(name)(profile)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UsageError(f"cannot make a drafter with {name}(profile): {error}") from None
    return drafter
