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

from servecheck.commands.common import command_line
from servecheck.reference.dspk.drafter import Drafter, HashDrafter
from servecheck.reference.dspk.profile import DEFAULT_PROFILE, Profile, load_profile
from servecheck.reference.dspk.server import Server
from servecheck.reference.dspk.transport import Address
from servecheck.reference.dspk.worker import Worker
from servecheck.reference.dspk.worker.transformer import TransformerDrafter
from servecheck.reference.errors import UsageError

app = command_line()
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
            metavar="DRAFTER", help="hash (the default), transformer, or MODULE:NAME, which makes one from the profile."
        ),
    ] = None,
) -> None:
    """Serve the reference DSPK worker until Ctrl-C. Its URL is the first line of output.

    It says on stderr why it refuses a HELLO or an ofl handshake.
    """
    address, shape = Address.parse(listen), load_profile(profile)
    plugged = _make_drafter(drafter, shape) if drafter else None
    server = Server(Worker(shape, sampled=sampled, drafter=plugged, clock=time.monotonic_ns), address)
    logging.basicConfig(format="servecheck: %(message)s")
    logging.getLogger("servecheck").setLevel(logging.INFO)
    with contextlib.closing(server), contextlib.suppress(KeyboardInterrupt):
        print(server.address, flush=True)
        server.serve_forever()


def _make_drafter(name: str, profile: Profile) -> Drafter:
    if name in _DRAFTERS:
        return _DRAFTERS[name](profile)
    sys.path.append(str(Path.cwd()))
    try:
        drafter: Drafter = pkgutil.resolve_name(name)(profile)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UsageError(
            f"cannot make a drafter with {name}(profile): {error}; built in: {', '.join(_DRAFTERS)}"
        ) from None
    return drafter
