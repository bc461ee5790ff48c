"""The tables in each contract's `spec.md`, derived from its rules and layouts.

A table stands between `<!-- KIND: NAME -->` and `<!-- end -->`. KIND is `rules` (NAME is a section such as
`dspk.frame`), `layout` (a fixed layout in the contract's `layouts.py`), `enum` (an enum there) or `constants`
(names there, separated by spaces).
"""

import re
from collections.abc import Iterable, Sequence
from importlib import import_module
from pathlib import Path

from servecheck.spec import version
from servecheck.spec.layout import Field, fields, type_name
from servecheck.spec.rules import rules_of

_TITLE = re.compile(r"\A(# .*, version )\d+")
_BLOCK = re.compile(r"(<!-- (rules|layout|enum|constants): ([\w. -]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def prose_path(contract: str) -> Path:
    return Path(__file__).parent / contract / "spec.md"


def refreshed_prose(contract: str) -> str:
    """The contract's prose with the version in its title and every derived table brought up to date."""
    prose = _TITLE.sub(rf"\g<1>{version(contract)}", prose_path(contract).read_text(encoding="utf-8"))
    return _BLOCK.sub(lambda block: block[1] + _derived_table(contract, block[2], block[3]) + block[4], prose)


def _derived_table(contract: str, kind: str, name: str) -> str:
    if kind == "rules":
        rules = [rule for rule in rules_of(contract).values() if rule.section == name]
        return _table(("Rule", "Level", "Side", "Requirement"), ((f"`{r.id}`", r.level, r.side, r.text) for r in rules))
    layouts = import_module(f"servecheck.spec.{contract}.layouts")
    if kind == "constants":
        return _table(("Constant", "Value"), ((each, _literal(getattr(layouts, each))) for each in name.split()))
    if kind == "enum":
        members = getattr(layouts, name).__members__
        return _table((name, "Value"), ((label, member.value) for label, member in members.items()))
    rows = ((f.offset, f"`{f.name}`", type_name(f), _meaning(f)) for f in fields(getattr(layouts, name)))
    return _table(("Offset", "Field", "Type", f"Meaning ({getattr(layouts, name).sizeof()} bytes in all)"), rows)


def _literal(value: object) -> str:
    if isinstance(value, bytes):
        return f"`{value.decode('ascii')}`"
    return f"{value} (0x{value:X})" if isinstance(value, int) and value > 0xFFFF else str(value)


def _meaning(field: Field) -> str:
    always = "" if field.constant is None else f"Always {_literal(field.constant)}. "
    return (always + field.doc).strip()


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |\n" for line in lines)
