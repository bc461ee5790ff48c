"""Lists what a contract defines, and computes digests of it, so that a change to a released version is noticed."""

import ast
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from servecheck.spec.rules import rules_of

ROOT = Path(__file__).parent


class Declaration(NamedTuple):
    module: str
    name: str
    statement: ast.stmt


def declarations(contract: str) -> Iterator[Declaration]:
    """The constants, enums, layouts and functions that a contract's own modules define, in order."""
    for path in sorted((ROOT / contract).glob("[!_]*.py")):
        for statement in ast.parse(path.read_bytes(), path).body:
            if not (isinstance(statement, ast.Import | ast.ImportFrom) or _is_docstring(statement)):
                name = _defined_name(statement) or path.name
                if name != "__all__":
                    yield Declaration(f"servecheck.spec.{contract}.{path.stem}", name, statement)


def fingerprint(contract: str) -> dict[str, str]:
    """A digest of each rule, layout and schema. Comments, formatting and a layout's notes do not count."""
    parts: dict[str, list[object]] = {
        f"rule {rule.id}": [rule.level, rule.side, rule.text] for rule in rules_of(contract).values()
    }
    for each in declarations(contract):
        parts.setdefault(f"layout {each.name}", []).append(_syntax(each.statement))
    for path in sorted((ROOT / contract / "schemas").glob("*.json")):
        parts[f"schema {path.name}"] = [json.loads(path.read_bytes())]
    return {
        name: hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()[:16] for name, part in parts.items()
    }


def _defined_name(statement: ast.stmt) -> str:
    match statement:
        case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
            return name
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
            return name
    return ""


def _is_text(node: object) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and _is_text(node.value)


def _syntax(node: object) -> object:
    """A syntax tree as JSON, without docstrings and field notes.

    Layouts are compared by syntax because they contain lambdas. `ast.dump` would differ between Python versions.
    """
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult) and _is_text(node.right):
        return _syntax(node.left)
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        return [type(node).__name__, {name: _syntax(value) for name, value in ast.iter_fields(node) if value}]
    if isinstance(node, list):
        return [_syntax(each) for each in node if not _is_docstring(each)]
    return node
