"""What every check starts from."""

from typing import NamedTuple

from servecheck.reference.gate.bundle import Bundle
from servecheck.reference.gate.faults import Faults, Field


class Run(NamedTuple):
    """One benchmark run: its files, the engine that it claims to be, and its gate-config.json."""

    bundle: Bundle
    faults: Faults
    profile: Field
    gate: Field
