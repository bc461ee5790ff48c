"""What `cache info`, `cache record` and `cache import` print about a trace."""

import sys
from pathlib import Path
from statistics import fmean
from typing import Any

from servecheck.reference.files import inherited_descriptor
from servecheck.reference.text import counted, printable
from servecheck.reports.tables import print_table

_SKEW_ROWS = (
    ("busiest_tenth_share", "share of the busiest 10% of experts", ".1%"),
    ("gini", "Gini coefficient", ".3f"),
    ("unused_experts", "experts never picked", ".1f"),
)


def may_be_stdout(output: Path) -> bool:
    """Whether an output that was just written is a pipe, a device or /dev/stdout, where a summary would mix with it."""
    return not output.is_file() or inherited_descriptor(output) is not None


def print_written(output: Path, shape: tuple[int, ...], top_k: int | None) -> None:
    line = f"{printable(str(output))}: {_shape(*shape)}" + (f"; replay takes --top-k {top_k} from it" if top_k else "")
    print(line, file=sys.stderr if may_be_stdout(output) else sys.stdout)


def print_info(facts: dict[str, Any]) -> None:
    print("shape  ", _shape(facts["tokens"], facts["layers"], facts["experts"], facts["top_m"]))
    print("logits ", "none (ids only)" if facts["ids_only"] else "fp16")
    print("valid  ", "yes" if facts["valid"] else "no")
    print("picks  ", facts["top_k"] or "not stated; give --top-k to see how unevenly experts are picked")
    if facts["skew"]:
        table = [["spread of the picks in a layer", "min", "mean", "max"]]
        for key, label, style in _SKEW_ROWS:
            values = [layer[key] for layer in facts["skew"]]
            table.append([label, *(format(measure(values), style) for measure in (min, fmean, max))])
        print_table(table)


def _shape(*sizes: int) -> str:
    return ", ".join(map(counted, sizes, ("token", "layer", "expert", "candidate"))) + " per record"
