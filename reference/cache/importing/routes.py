"""Route tables: CSV with a row for each pick, and the model's facts in `#` lines."""

import csv
import io
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.cache.picks import NO_PICK, Picks
from servecheck.reference.cache.q4rt.trace import MAX_DIMENSION, MAX_TOKENS
from servecheck.reference.errors import InputError
from servecheck.reference.text import counted, printable

COLUMNS = {
    "turn": ("turn", "request", "request_id"),
    "phase": ("phase",),
    "step": ("step", "token", "token_index", "token_idx", "position", "pos"),
    "layer": ("layer", "layer_id", "layer_index", "layer_idx"),
    "slot": ("slot", "rank"),
    "expert": ("expert", "expert_id", "expert_index", "expert_idx"),
}
"""The names that each column may have in the header. Of several, the first counts."""
REQUIRED = "step", "layer", "expert"
PROMPT, DECODE = 0, 1
PHASES = {"prompt": PROMPT, "prefill": PROMPT, "decode": DECODE}
HIGHEST = dict.fromkeys(COLUMNS, MAX_DIMENSION - 1) | {"turn": MAX_TOKENS, "step": MAX_TOKENS, "phase": DECODE}
MAX_LINE = 1 << 16
MAX_TITLE_LINES = 10
MAX_SPARSENESS = 64
"""The places for picks (tokens x layers x picks a token) that a large table may have for each of its rows."""
_FACT = re.compile(r"""(?:^|[\s#,;"])(layer|expert_bytes|n_expert)\s*=\s*([^\s;"]*)""", re.IGNORECASE)

Columns = dict[str, NDArray[Any]]


@dataclass
class _Facts:
    """What the `#` lines say."""

    sizes: dict[int, int] = field(default_factory=dict)
    experts: int = 0

    def read(self, line: str, place: str) -> None:
        facts = {}
        for key, text in _FACT.findall(re.sub(r",(?![0-9])", " ", line)):
            if not re.fullmatch(r"[0-9]{1,18}", text):
                raise InputError(f"{place}: {key} must be a whole number, not '{printable(text, 40)}'")
            facts[key.lower()] = int(text)
        self.experts = facts.get("n_expert", self.experts)
        if self.experts > MAX_DIMENSION:
            raise InputError(f"{place}: {self.experts} experts, and the limit is {MAX_DIMENSION}")
        if "layer" in facts and "expert_bytes" in facts:
            layer, size = facts["layer"], facts["expert_bytes"]
            if self.sizes.setdefault(layer, size) != size:
                raise InputError(f"{place}: layer {layer}'s experts take {size} bytes, but {self.sizes[layer]} above")


def read_routes(stream: IO[bytes], name: str) -> Picks:
    """Rows may come in any order. `experts` is 0 if the file does not say."""
    facts = _Facts()
    columns = _read_columns(_table_lines(stream, name, facts), name)
    tokens, prompts = _tokens(columns)
    layers, layer_of = np.unique(columns["layer"], return_inverse=True)
    records = tokens * len(layers) + layer_of
    order = np.lexsort((columns.get("slot", columns["line"]), records))
    records, ids = records[order], columns["expert"][order]
    ranks = np.arange(len(order)) - np.searchsorted(records, records)
    _refuse_twins(columns, records, order, name)

    shape = int(tokens.max()) + 1, len(layers), int(ranks.max()) + 1
    if shape[0] * shape[1] * shape[2] > max(1 << 24, MAX_SPARSENESS * len(order)) or shape[2] > MAX_DIMENSION:
        raise InputError(f"{name}: {len(order)} rows are no trace of [tokens, layers, picks] = {list(shape)}")
    table = np.full((shape[0] * shape[1], shape[2]), NO_PICK, np.uint16)
    table[records, ranks] = ids
    notes = _chunking(columns, tokens, prompts, name)
    return Picks(name, table.reshape(shape), shape[2], facts.experts, layers.tolist(), prompts, facts.sizes, notes)


def _table_lines(stream: IO[bytes], name: str, facts: _Facts) -> Iterator[tuple[int, str]]:
    with io.TextIOWrapper(stream, "utf-8-sig") as text:
        try:
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise InputError(f"{name}, line {number}: longer than the limit of {MAX_LINE} characters")
                if (content := line.strip(' \t\n",;|')).startswith("#"):
                    facts.read(line, f"{name}, line {number}")
                elif content:
                    yield number, line
        except UnicodeDecodeError:
            raise InputError(f"{name}: not UTF-8 text; save it as UTF-8") from None


def _header(lines: Iterator[tuple[int, str]], name: str) -> tuple[str, list[str], dict[str, int]]:
    """Its separator, its cells and the place of each known column."""
    closest: tuple[int, int, list[str]] | None = None
    for _, (number, line) in zip(range(1 + MAX_TITLE_LINES), lines, strict=False):
        separator = max(",;\t|", key=line.count)
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        names = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]
        places = {}
        for column, aliases in COLUMNS.items():
            if alias := next((each for each in aliases if each in names), None):
                if names.count(alias) > 1:
                    raise InputError(f"{name}, line {number}: two columns are called {alias}")
                places[column] = names.index(alias)
        if not (missing := [column for column in REQUIRED if column not in places]):
            return separator, cells, places
        closest = min(filter(None, [closest, (len(missing), number, missing)]))
    if closest is None:
        raise InputError(f"{name}: holds no tokens")
    raise InputError(
        f"{name}, line {closest[1]}: no column named {' or '.join(closest[2])}; expected JSON Lines, or CSV whose "
        f"header names {', '.join(REQUIRED)}"
    )


def _read_columns(lines: Iterator[tuple[int, str]], name: str) -> Columns:
    separator, header, places = _header(lines, name)
    columns = {column: array("I") for column in ("line", *places)}
    wanted = [(column, place, HIGHEST[column], columns[column].append) for column, place in places.items()]
    # A row that ends in a cell that we need may have been cut within it.
    least = min(len(header), max(places.values()) + 2)
    for number, line in lines:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        if len(cells) < least or "".join(cells[len(header) :]).strip():
            raise InputError(f"{name}, line {number}: {counted(len(cells), 'cell')}, but the header has {len(header)}")
        if cells == header:
            continue
        columns["line"].append(number)
        for column, place, highest, append in wanted:
            cell = cells[place]
            value = int(cell) if len(cell) < 11 and cell.isdecimal() else _unusual(cell, column)
            if value is None or value > highest:
                allowed = "0 (prompt) or 1 (decode)" if column == "phase" else f"a whole number from 0 to {highest}"
                raise InputError(f"{name}, line {number}: {column} must be {allowed}, not '{printable(cell, 40)}'")
            append(value)
    if not columns["line"]:
        raise InputError(f"{name}: holds no tokens")
    return {column: np.frombuffer(values, np.uint32) for column, values in columns.items()}


def _unusual(cell: str, column: str) -> int | None:
    if match := re.fullmatch(r"\+?([0-9]{1,10})(?:[.,]00?)?", cell.strip()):
        return int(match[1])
    return PHASES.get(cell.strip().lower()) if column == "phase" else None


def _tokens(columns: Columns) -> tuple[NDArray[np.int64], list[tuple[int, int]]]:
    """Each row's token, counted from 0, and the runs of tokens that are prompts."""
    step = columns["step"]
    turn, phase = columns.get("turn", np.zeros_like(step)), columns.get("phase", np.full_like(step, DECODE))
    position = turn.astype(np.uint64) << np.uint64(32) | step
    # Steps count either through a whole turn, or anew in each phase.
    restarts = np.isin(position[phase == PROMPT], position[phase == DECODE]).any()
    keys = np.stack([step, phase, turn] if restarts else [phase, step, turn])
    order = np.lexsort(keys)
    is_first = np.append(True, np.diff(keys[:, order]).any(0))
    tokens = np.empty(len(order), np.int64)
    tokens[order] = is_first.cumsum() - 1
    turn, phase = turn[order[is_first]], phase[order[is_first]]
    firsts = np.flatnonzero(np.append(True, (np.diff(turn) | np.diff(phase)) != 0)).tolist()
    runs = zip(firsts, [*firsts[1:], len(turn)], strict=True)
    return tokens, [(first, end) for first, end in runs if phase[first] == PROMPT]


def _refuse_twins(columns: Columns, records: NDArray[Any], order: NDArray[Any], name: str) -> None:
    """Two runs in one file must not pass for one with twice the picks."""
    column = "slot" if "slot" in columns else "expert"
    values, lines = columns[column][order], columns["line"][order]
    # A dense layer's filling is no pick.
    real = np.isin(columns["layer"][order], columns["layer"][columns["expert"] != 0]) | (column == "slot")
    again = np.lexsort((lines, values, records))
    twins = np.flatnonzero((np.diff(records[again]) == 0) & (np.diff(values[again]) == 0) & real[again][1:])
    if twins.size:
        first = twins[lines[again[twins + 1]].argmin()]
        raise InputError(
            f"{name}, line {lines[again[first + 1]]}: has the same step, layer and {column} as line "
            f"{lines[again[first]]}; if the file holds several runs, number them in a column named turn"
        )


def _chunking(columns: Columns, tokens: NDArray[np.int64], prompts: list[tuple[int, int]], name: str) -> list[str]:
    """A note if the rows go back to an earlier layer within a prompt."""
    if not prompts:
        return []
    prompt = np.searchsorted([first for first, _ in prompts], tokens, "right") * (columns["phase"] == PROMPT)
    if not ((prompt[1:] == prompt[:-1]) & (prompt[1:] > 0) & (columns["layer"][1:] < columns["layer"][:-1])).any():
        return []
    return [f"{name}: a prompt's rows come in several chunks; a plan takes all its tokens as one batch a layer"]
