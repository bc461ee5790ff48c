"""Turns an edited bundle into a vector, which stores only how the bundle differs from a base bundle."""

import json
import re
import tempfile
from difflib import SequenceMatcher
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from servecheck.reference.gate import check_bundle
from servecheck.vectors.gate.builder import BundleBuilder
from servecheck.vectors.gate.edits import Edit
from servecheck.vectors.gate.schema5_builder import new_builder
from servecheck.vectors.gate.unpack import BINARY, unpack_vector
from servecheck.vectors.store import Vector

SCHEMAS = (1, 2, 3, 4, 5)


def base_name(schema: int) -> str:
    return f"schema-{schema}"


@cache
def base_texts(schema: int) -> dict[str, str]:
    return new_builder(schema=schema).texts()


def pack(*edits: Edit, binary: bool = False, **shape: Any) -> dict[str, Any]:
    """Build a bundle with these settings, apply the edits, and return it in the form of a vector's `input`."""
    builder = new_builder(**shape)
    for edit in edits:
        edit(builder)
    base, texts = base_texts(builder.schema), builder.texts()
    stored: dict[str, dict[str, Any]] = {name: {"becomes": "absent"} for name in base if name not in texts}
    stored |= {name: _difference(base.get(name, ""), text) for name, text in texts.items() if text != base.get(name)}
    stored |= {builder.path(name): kind for name, kind in builder.special.items()}
    if edits and not stored:
        raise ValueError("the edits change nothing")
    return {
        "base": base_name(builder.schema),
        "edits": [{"file": name, **edit} for name, edit in sorted(stored.items())],
        "arguments": [builder.bundle, BINARY] if binary else [builder.bundle],
    }


def _difference(old: str, new: str) -> dict[str, Any]:
    old_words, new_words = (re.findall(r"[^,\n]*[,\n]|.+", text) for text in (old, new))
    offsets = [0, *accumulate(map(len, old_words))]
    splices = [
        [offsets[start], offsets[end] - offsets[start], "".join(new_words[new_start:new_end])]
        for tag, start, end, new_start, new_end in SequenceMatcher(None, old_words, new_words, False).get_opcodes()
        if tag != "equal"
    ]
    return {"splices": splices} if len(json.dumps(splices)) < len(json.dumps(new)) else {"text": new}


def passing(name: str, rules: tuple[str, ...], catches: str, *edits: Edit, **shape: Any) -> Vector:
    """A vector that must pass. Its expected figures are computed by the reference checker."""
    packed = pack(*edits, **shape)
    with tempfile.TemporaryDirectory() as root:
        checked = check_bundle(
            *unpack_vector(packed, Path(root), base_texts(shape.get("schema", BundleBuilder.schema)))
        )
    if not checked.passed:
        raise ValueError(f"the reference refuses the vector {name}: {checked.faults[0]}")
    return Vector(name, rules, catches, packed, {"verdict": "pass", "result": checked.result})


def valid(name: str, rule: str, catches: str, *edits: Edit, **shape: Any) -> Vector:
    return passing(name, (f"gate.accept.{rule}", "gate.checker.result"), catches, *edits, **shape)


def doubtful(name: str, rule: str, catches: str, *edits: Edit, **shape: Any) -> Vector:
    return passing(name, ("gate.accept.doubtful", f"gate.doubt.{rule}"), catches, *edits, **shape)


def invalid(name: str, rule: str, catches: str, *edits: Edit, **shape: Any) -> Vector:
    return Vector(name, (f"gate.{rule}",), catches, pack(*edits, **shape), {"verdict": "refuse"})
