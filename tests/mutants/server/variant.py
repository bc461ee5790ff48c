"""Variants of the reference server, made by editing its source as it is imported.

`python -m tests.mutants.server.variant NAME [NOISE] [OPTIONS]` serves one from `faulty.py` or `legal.py`.
"""

import dataclasses
import shlex
import sys
from pathlib import Path

from tests.mutants.patching import import_patched, patched

ROOT = Path(__file__).parents[3]
PACKAGE = "servecheck.reference.server."
PRELUDE = "import dataclasses, os, random, time; import numpy as np\n"


@dataclasses.dataclass
class Variant:
    rule: str
    """The rule that it breaks; empty if it breaks none."""
    edits: tuple
    options: str = ""
    """Options of `servecheck server`."""
    also: tuple = ()
    """SHOULDs that it cannot help breaking."""


def variant(rule, *edits, **settings):
    return Variant(rule, edits, **settings)


def _editor(module):
    return lambda old, new: (module, old, new)


app, blocks, engine, model, requests, responses, sampling, sequence, text, tokenizer = map(
    _editor, ("app", "blocks", "engine", "model", "requests", "responses", "sampling", "sequence", "text", "tokenizer")
)


def before(editor, line, statement):
    """Put a one-line statement ahead of the source line that starts with `line`."""
    return editor(line, (statement, line))


def on_body(statement):
    """Sees `chat`, and may change the request's `body` before it is checked."""
    return before(requests, 'model = _field(body, "model"', statement)


def _rounding(bits, scale):
    """Rounds activations to so many bits, on a grid that `scale` shifts as the choice of a GPU kernel would."""
    split = f"np.float32({2 ** (24 - bits) + 1})"
    grid = f"shift = np.float32({scale}); rounded = lambda x: ((s := x * shift * {split}) - (s - x * shift)) / shift"
    return (
        before(model, "tables = [", grid),
        before(model, "self.cache[depth, slots[work.start :]] =", "qkv = rounded(qkv)"),
        before(model, "state = state + np.tanh(", "state = rounded(state)"),
    )


_BY_SHAPE = "1 + (len(positions).bit_length() * 7 + len(batch).bit_length() * 3) % 11 / 11"
_COARSE_LOGITS = model("self._head + bias", "self._head + bias; logits = np.round(logits * 16) / 16")
NOISES = {
    "exact": (),
    "low": _rounding(10, _BY_SHAPE),
    "bf16": (*_rounding(6, _BY_SHAPE), _COARSE_LOGITS),
    "racy": (*_rounding(6, "1 + random.random()"), _COARSE_LOGITS),
}
"""Edits that add rounding to any variant. This model rounds less often than a real one, so it keeps fewer bits."""


def sources(edits):
    found = {}
    for module in {module for module, _, _ in edits}:
        path = ROOT / "reference" / "server" / f"{module}.py"
        source = path.read_text()
        for _, old, new in (edit for edit in edits if edit[0] == module):
            source = patched(source, old, new)
        found[PACKAGE + module] = path, PRELUDE + source
    return found


def command(name, noise="exact"):
    """A command for `--server-cmd`."""
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from tests.mutants.server.variant import serve; serve()"
    return shlex.join([sys.executable, "-P", "-c", code, name, noise, "--port"]) + " {port}"


def serve():
    from servecheck.cli import main
    from tests.mutants.server import faulty, legal

    name, *options = sys.argv[1:]
    noise = options.pop(0) if options and options[0] in NOISES else "exact"
    chosen = (faulty.FAULTS | faulty.SHOULD_VIOLATIONS | legal.LEGAL)[name]
    import_patched(sources(chosen.edits + NOISES[noise]))
    sys.exit(main(["server", *chosen.options.split(), *options]))


if __name__ == "__main__":
    serve()
