"""Modules that have moved since a release. An old name imports the very module that now holds its contents.

To move a module, add a row. Its old parent must still be a package, or have a row that leads to one.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVES = {
    f"servecheck.{old}": f"servecheck.{new}"
    for old, new in {
        "commands.gate.options": "commands.gate",
        "commands.gate.output": "commands.gate",
        "conformance.cache.simulator": "conformance.cache.target",
        "conformance.codec.adapter": "conformance.codec.target",
        "conformance.codec.compare": "conformance.codec.judge",
        "conformance.codec.defects": "conformance.codec.generated",
        "conformance.codec.examiner": "conformance.codec.judge",
        "conformance.codec.generate": "conformance.codec.generated",
        "conformance.codec.process": "conformance.codec.target",
        "conformance.dspk.comparison": "conformance.dspk.drafts.comparison",
        "conformance.dspk.dead_data": "conformance.dspk.drafts.dead_data",
        "conformance.dspk.routes": "conformance.dspk.drafts.routes",
        "conformance.dspk.script": "conformance.dspk.drafts.script",
        "conformance.dspk.walk": "conformance.dspk.drafts.walk",
        "conformance.gate.checker": "conformance.gate.target",
        "conformance.referee": "conformance.recorder",
        "conformance.trace.judging": "conformance.trace.judge",
        "conformance.trace.running": "conformance.trace.target",
        "reference.dspk.audit": "reference.dspk.traffic.audit",
        "reference.dspk.capture": "reference.dspk.traffic.capture",
        "reference.dspk.client_faults": "reference.dspk.judge.request",
        "reference.dspk.client_judge": "reference.dspk.judge.client",
        "reference.dspk.client_window": "reference.dspk.client.window",
        "reference.dspk.drafting": "reference.dspk.worker.drafts",
        "reference.dspk.draw_judge": "reference.dspk.judge.draws",
        "reference.dspk.dump": "reference.dspk.traffic.dump",
        "reference.dspk.ofl_judge": "reference.dspk.judge.ofl",
        "reference.dspk.reply_form": "reference.dspk.judge.reply",
        "reference.dspk.session_model": "reference.dspk.judge.session",
        "reference.dspk.slot": "reference.dspk.worker.slot",
        "reference.dspk.slot_model": "reference.dspk.judge.slot",
        "reference.dspk.streams": "reference.dspk.traffic.splitting",
        "reference.dspk.tap": "reference.dspk.traffic.relay",
        "reference.dspk.wiretap": "reference.dspk.traffic.pairing",
        "reference.dspk.worker_judge": "reference.dspk.judge.worker",
        "reference.gate.run": "reference.gate.bundle",
    }.items()
}


def old_attributes(package: str) -> Callable[[str], ModuleType]:
    """A `__getattr__` for a package, whose modules became its attributes as they imported each other."""

    def find(name: str) -> ModuleType:
        if f"{package}.{name}" not in MOVES:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return import_module(f"{package}.{name}")

    return find


class OldNames:
    """A finder for `sys.meta_path`, and its loader."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        # A loader needs no base class, and importlib.abc is slow to import.
        return ModuleSpec(name, self) if name in MOVES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python makes the placeholder."""

    def exec_module(self, placeholder: ModuleType) -> None:
        # An import gives whatever stands under its name in sys.modules once this returns.
        sys.modules[placeholder.__name__] = import_module(MOVES[placeholder.__name__])
