"""Variants of the reference client, made by editing its source as it is imported."""

import importlib
import shlex
import sys
from pathlib import Path
from typing import NamedTuple

from tests.mutants.patching import import_patched, patched

ROOT = Path(__file__).parents[3]
PRELUDE = "import os, random, sys, threading, time; import numpy as np\n"


class Variant(NamedTuple):
    rule: str
    """The rule that it breaks; empty if it breaks none."""
    edits: tuple


def variant(rule, *edits):
    """A rule of `dspk.client` may be given by its last part."""
    return Variant(rule if "." in rule or not rule else f"dspk.client.{rule}", edits)


def _editor(path):
    return lambda old, new: (path, old, new)


client, engine, window, adapter = (
    _editor(f"dspk/client/{name}.py") for name in ("__init__", "engine", "window", "adapter")
)
transport, validation, codec = (_editor(f"dspk/{name}.py") for name in ("transport", "validation", "codec"))
trailer = _editor("pp3q/trailer.py")


def before(editor, line, *statements):
    """Put statements ahead of the source line that starts with `line`."""
    return editor(line, (*statements, line))


def on_entry(statement):
    """Run a statement for each entry. It can read `update` and `window`, and change `entry` and `views`."""
    return before(client, "flags = entry.req_flags |", statement)


def on_round(*statements):
    """Run statements at the start of each round, after its deadline is set. They can change `updates`."""
    return before(engine, "self._keep(updates)", *statements)


def on_answer(*statements):
    """Run statements before the adapter answers a round. They can read `requests`, and change `drafts`."""
    return before(adapter, "return [draft and _shown", *statements)


def unchecked(condition):
    """Ignore each `fault` of a STEP reply for which the condition holds. It can read `entry` and its `index`."""
    return validation(
        "        raise fault",
        "        index = int(fault.field[8:].partition(']')[0]) if fault.field.startswith('entries[') else 0\n"
        f"        entry = step.entries[index]\n        if not ({condition}): raise fault",
    )


def sources(edits):
    found = {}
    for path, old, new in edits:
        name = "servecheck.reference." + path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        file = ROOT / "reference" / path
        found[name] = file, patched(found[name][1] if name in found else PRELUDE + file.read_text(), old, new)
    return found


def command(name):
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from {__name__} import serve; serve({name!r})"
    return shlex.join([sys.executable, "-P", "-c", code])


def serve(name):
    from tests.mutants.client import faulty, legal

    import_patched(sources((faulty.FAULTS | faulty.SHOULD_VIOLATIONS | legal.LEGAL)[name].edits))
    importlib.import_module("servecheck.reference.dspk.client.adapter").main()
