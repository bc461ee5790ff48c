"""Variants of the reference worker, made by editing its source as it is imported.

`python -m tests.mutants.dspk.variant NAME` serves one from `faulty.py`, `should_violations.py` or `legal.py`.
"""

import dataclasses
import shlex
import sys
from pathlib import Path

from tests.mutants.patching import import_patched, patched

ROOT = Path(__file__).parents[3]
TEST_DOUBLE_PROFILE = Path(__file__).with_name("tiny-test-double.json")
PACKAGE = "servecheck.reference.dspk."
PRELUDE = "import os, random, time, zlib; import numpy as np; from tests.mutants.dspk import tamper\n"


@dataclasses.dataclass
class Variant:
    rule: str
    """The rule that it breaks; empty if it breaks none."""
    edits: tuple
    also: tuple = ()
    """Other SHOULDs that it cannot help breaking."""
    sampled: bool = False
    scheme: str = "tcp"
    drafter: str = ""
    shape: dict = dataclasses.field(default_factory=dict)
    test_double: bool = False
    """Whether the suite is run with a profile that says so."""


def variant(rule, *edits, **options):
    return Variant(rule, edits, **options)


def _editor(module):
    return lambda old, new: (module, old, new)


worker, slot, server, drafting = map(_editor, ("worker", "worker.slot", "server", "worker.drafts"))


def before(editor, line, statement):
    """Put a one-line statement ahead of the source line that starts with `line`."""
    return editor(line, (statement, line))


def on_frame(statement):
    """Sees `frame`, and may change the reply's `header`, `status` and `reply`."""
    return before(worker, "return codec.encode_frame(header.op", statement)


def raw_frames(function):
    """`function` maps a reply's bytes to other bytes."""
    start = "return codec.encode_frame(header.op, header.seq, header.session, reply, status=status)"
    return worker(start, f"return ({function})({start.removeprefix('return ')})")


def on_request(statement):
    return before(worker, "if header.op == Op.PING:", statement)


def on_table(statement):
    """Sees `step`, and may change `table` and `results`."""
    return before(worker, "self._steps += 1", statement)


def on_reply(expression):
    """The body to send instead of `reply`, which `encode` encodes."""
    made = "table.reply(step.header.step_id, results, want_margin, micros)"
    new = f"(lambda reply, encode: {expression})({made}, codec.encode_step_reply)"
    return worker(f"codec.encode_step_reply({made})", new)


def on_entry(statement):
    return before(slot, "ahead = 1 if", statement)


def on_context(statement):
    return before(worker, "table.draft(index,", statement)


def decoding(expression):
    """Decode a STEP with this, given `body` and `limits`."""
    return worker("codec.decode_step(body, self._terms.limits)", f"(lambda limits: {expression})(self._terms.limits)")


def edited(source, edits):
    for old, new in edits:
        source = patched(source, old, new)
    return PRELUDE + source


def sources(edits):
    modules = {module for module, _, _ in edits}
    stems = {module: ROOT.joinpath("reference", "dspk", *module.split(".")) for module in modules}
    paths = {
        module: stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py") for module, stem in stems.items()
    }
    return {
        PACKAGE + module: (path, edited(path.read_text(), [edit[1:] for edit in edits if edit[0] == module]))
        for module, path in paths.items()
    }


def command(name):
    code = (
        f"import sys; sys.path.insert(0, {str(ROOT)!r}); from tests.mutants.dspk.variant import serve; serve({name!r})"
    )
    return shlex.join([sys.executable, "-P", "-c", code])


def serve(name):
    from tests.mutants.dspk import faulty, legal, should_violations

    chosen = (faulty.FAULTS | should_violations.SHOULD_VIOLATIONS | legal.LEGAL)[name]
    import_patched(sources(chosen.edits))
    from servecheck.reference.dspk import load_profile, server, transport, worker
    from tests.mutants.dspk import drafters

    profile = dataclasses.replace(load_profile("tiny"), **chosen.shape)
    drafter = getattr(drafters, chosen.drafter)(profile) if chosen.drafter else None
    address = transport.Address(chosen.scheme, "127.0.0.1", 0)
    listening = server.Server(worker.Worker(profile, sampled=chosen.sampled, drafter=drafter), address)
    print(listening.address, flush=True)
    listening.serve_forever()


if __name__ == "__main__":
    serve(sys.argv[1])
