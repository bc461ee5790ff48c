"""Route tables: one row for each pick, with its request, position and layer. The rows may come in any order."""

import re
from array import array
from collections.abc import Container, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecheck.reference.cache.picks import NO_PICK, Picks
from servecheck.reference.cache.q4rt.trace import MAX_DIMENSION, MAX_TOKENS
from servecheck.reference.errors import InputError
from servecheck.reference.text import counted, printable

AMBIGUOUS_STEP = "token"
"""A column of this name may hold a token's position, but also its text or its id in the vocabulary."""
COLUMNS = {
    "turn": ("turn", "request_id", "req_id", "rid", "seq_id", "sequence_id", "request"),
    "phase": ("phase",),
    "step": ("step", "position", "pos", "position_id", "token_pos", "token_index", "token_idx", AMBIGUOUS_STEP),
    "layer": ("layer_id", "layer_index", "layer_idx", "layer"),
    "slot": ("slot", "rank"),
    "expert": ("expert_id", "expert_index", "expert_idx", "expert"),
}
"""The names that each column may have in a file. If a file has several of them, the earliest in this list is used."""
PROMPT, DECODE = 0, 1
PHASES = {"prompt": PROMPT, "prefill": PROMPT, "decode": DECODE}
HIGHEST = dict.fromkeys(COLUMNS, MAX_DIMENSION - 1) | {"step": MAX_TOKENS, "phase": DECODE}
MAX_SPARSENESS = 64
"""A large table is refused if tokens x layers x picks per token is more than this many times its number of rows."""

Columns = dict[str, NDArray[Any]]


def normal_name(name: str) -> str:
    """A column's name in the spelling of COLUMNS: `Layer ID`, `layer-id` and `layerId` all give `layer_id`."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower()


def find_columns(names: Container[str]) -> dict[str, str]:
    """For each column that is among these normal names, the name under which it is found."""
    found = {column: [alias for alias in aliases if alias in names] for column, aliases in COLUMNS.items()}
    return {column: aliases[0] for column, aliases in found.items() if aliases}


def whole_number(cell: str) -> int | None:
    """The cell's value, if it is a whole number. Spreadsheets and data frames may have written `3` as `3.0`."""
    match = re.fullmatch(r"\+?([0-9]{1,30})(?:[.,]00?)?", cell.strip())
    return int(match[1]) if match else None


class RouteRows:
    """Collects a route table's rows. `names` maps each column that the file has to its name in the file."""

    def __init__(self, file_name: str, names: Mapping[str, str]) -> None:
        self._file_name, self._names = file_name, names
        self._lines = array("I")
        self._values = {column: array("I") for column in names}
        self._requests: dict[str, int] = {}

    def add(self, line: int, cells: Iterable[str]) -> None:
        """Add one pick. `cells` has a value for each column, in the order of `names`."""
        self._lines.append(line)
        for (column, values), cell in zip(self._values.items(), cells, strict=True):
            if column == "turn" and cell.strip():
                values.append(self._requests.setdefault(cell.strip(), len(self._requests)))
            elif cell.isdecimal() and len(cell) < 11 and int(cell) <= HIGHEST[column]:
                values.append(int(cell))
            else:
                values.append(self._unusual_value(line, column, cell))

    def _unusual_value(self, line: int, column: str, cell: str) -> int:
        value = PHASES.get(cell.strip().lower(), whole_number(cell)) if column == "phase" else whole_number(cell)
        if value is not None and value <= HIGHEST[column]:
            return value
        special = {"phase": "0 (prompt) or 1 (decode)", "turn": "the number or id of a request"}
        allowed = special.get(column, f"a whole number from 0 to {HIGHEST[column]}")
        name, hint = self._names[column], ""
        if name == AMBIGUOUS_STEP:
            hint = "; if it is the token's text, add a column named pos with its position"
        raise InputError(f"{self._file_name}, line {line}: {name} must be {allowed}, not '{printable(cell, 40)}'{hint}")

    def picks(self, experts: int = 0, sizes: Mapping[int, int] | None = None) -> Picks:
        """The picks of all rows. `experts` is 0 if the file does not say how many a layer has."""
        name = self._file_name
        if not self._lines:
            raise InputError(f"{name}: holds no tokens")
        columns = {key: np.frombuffer(each, np.uint32) for key, each in {**self._values, "line": self._lines}.items()}
        numbers = [number for number in map(whole_number, self._requests) if number is not None]
        if numbers and len(numbers) == len(self._requests):
            # Requests are replayed in the order of their numbers. Ids that are text keep their order in the file.
            ranks = {number: rank for rank, number in enumerate(sorted(set(numbers)))}
            columns["turn"] = np.array([ranks[number] for number in numbers], np.uint32)[columns["turn"]]
        if self._names["step"] == AMBIGUOUS_STEP:
            _refuse_token_ids(columns, name)
        tokens, prompts = _number_tokens(columns)
        layers, layer_of = np.unique(columns["layer"], return_inverse=True)
        records = tokens * len(layers) + layer_of
        order = np.lexsort((columns.get("slot", columns["line"]), records))
        records, ids = records[order], columns["expert"][order]
        slots = np.arange(len(order)) - np.searchsorted(records, records)
        _refuse_duplicate_rows(columns, records, order, name)

        shape = int(tokens.max()) + 1, len(layers), int(slots.max()) + 1
        if shape[0] * shape[1] * shape[2] > max(1 << 24, MAX_SPARSENESS * len(order)) or shape[2] > MAX_DIMENSION:
            raise InputError(f"{name}: {len(order)} rows are far too few for [tokens, layers, picks] = {list(shape)}")
        table = np.full((shape[0] * shape[1], shape[2]), NO_PICK, np.uint16)
        table[records, slots] = ids
        notes = _chunked_prompt_notes(columns, tokens, prompts, name)
        return Picks(name, table.reshape(shape), shape[2], experts, layers.tolist(), prompts, sizes or {}, notes)


def _refuse_token_ids(columns: Columns, name: str) -> None:
    """Refuse a `token` column that holds vocabulary ids. Positions mostly follow each other by 1, and ids do not."""
    steps = np.unique(columns["step"])
    if (jumps := np.count_nonzero(np.diff(steps) > 1)) > (len(steps) - 1) / 2:
        raise InputError(
            f"{name}: the values of {AMBIGUOUS_STEP} have {counted(int(jumps), 'gap')}, so they look like token ids "
            "and not positions; add a column named pos with each token's position, or give this column that name"
        )


def _number_tokens(columns: Columns) -> tuple[NDArray[np.int64], list[tuple[int, int]]]:
    """Number the tokens from 0 in replay order. Returns each row's token, and the (first, end) of each prompt."""
    step = columns["step"]
    turn, phase = columns.get("turn", np.zeros_like(step)), columns.get("phase", np.full_like(step, DECODE))
    position = turn.astype(np.uint64) << np.uint64(32) | step
    # Some engines count steps through a whole request, and others start again from 0 when decoding begins.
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


def _refuse_duplicate_rows(columns: Columns, records: NDArray[Any], order: NDArray[Any], name: str) -> None:
    """Refuse a pick that is listed twice. Otherwise two runs in one file would look like one with twice the picks."""
    column = "slot" if "slot" in columns else "expert"
    values, lines = columns[column][order], columns["line"][order]
    # In a dense layer every pick is reported as expert 0, so repeating that expert there is not a duplicate.
    real = np.isin(columns["layer"][order], columns["layer"][columns["expert"] != 0]) | (column == "slot")
    by_value = np.lexsort((lines, values, records))
    same = (np.diff(records[by_value]) == 0) & (np.diff(values[by_value]) == 0) & real[by_value][1:]
    if (duplicates := np.flatnonzero(same)).size:
        first = duplicates[lines[by_value[duplicates + 1]].argmin()]
        raise InputError(
            f"{name}, line {lines[by_value[first + 1]]}: has the same step, layer and {column} as line "
            f"{lines[by_value[first]]}; if the file holds several runs, number them in a column named turn"
        )


def _chunked_prompt_notes(
    columns: Columns, tokens: NDArray[np.int64], prompts: list[tuple[int, int]], name: str
) -> list[str]:
    """A warning if the rows of one prompt go back to an earlier layer, which shows that it was read in chunks."""
    if not prompts:
        return []
    prompt = np.searchsorted([first for first, _ in prompts], tokens, "right") * (columns["phase"] == PROMPT)
    if not ((prompt[1:] == prompt[:-1]) & (prompt[1:] > 0) & (columns["layer"][1:] < columns["layer"][:-1])).any():
        return []
    return [f"{name}: a prompt's rows come in several chunks; a plan treats all its tokens as one batch per layer"]
