"""Route tables in JSON Lines: each line has a layer, and the experts that were picked in it."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from servecheck.reference.cache.importing.routes import COLUMNS, RouteRows, find_columns, normal_name
from servecheck.reference.cache.picks import Picks
from servecheck.reference.errors import InputError
from servecheck.reference.text import counted, printable

PICKS_KEYS = (
    *("selected_ids", "selected_experts", "topk_ids", "top_k_ids", "topk_indices", "top_k_indices", "top_k_index"),
    *("expert_ids", "expert_indices", "routed_experts", "experts", "picks", *COLUMNS["expert"]),
)
"""The keys under which a line may hold its picks, unless the user names another."""


def is_route_line(row: dict[str, Any]) -> bool:
    """Whether this line belongs to a single layer, unlike a line that holds all layers of a token or a response."""
    layers = (value for key, value in row.items() if normal_name(key) in COLUMNS["layer"])
    return any(isinstance(value, int | float | str) for value in layers)


def read_route_lines(lines: Iterable[tuple[int, dict[str, Any]]], name: str, field: str | None) -> Picks:
    """Read numbered lines, whose picks are under the key `field` or one of PICKS_KEYS.

    A line's picks are one id, one token's list of ids, or a list of such lists for consecutive tokens. In the last
    case, or if lines give no position, each layer's tokens are numbered in the order of the file.
    """
    picks_keys = (normal_name(field),) if field else PICKS_KEYS
    table, skipped = None, []
    for number, original in lines:
        row = {normal_name(key): value for key, value in original.items()}
        if is_route_line(row) or any(isinstance(row.get(key), list) for key in picks_keys):
            table = table or _Table(name, row, picks_keys, f"{name}, line {number}")
            table.add(number, row)
        else:  # for example, a first line that describes the model
            skipped.append(number)
    if table is None:
        raise InputError(f"{name}: holds no tokens")
    picks = table.picks()
    return replace(picks, notes=[*picks.notes, *skipped_notes(name, skipped)])


def skipped_notes(name: str, lines: list[int]) -> list[str]:
    """A warning about the lines with these numbers, if there are any."""
    return [f"{name}: skipped {counted(len(lines), 'line')} without picks, from line {lines[0]}"] if lines else []


class _Table:
    """The rows so far. The first line decides under which keys all lines have their values."""

    def __init__(self, name: str, first: dict[str, Any], picks_keys: tuple[str, ...], place: str) -> None:
        found = find_columns(first)
        present = [key for key in picks_keys if key in first]
        if not present or "layer" not in found:
            missing = "'layer'" if present else "with the picks; give --field"
            raise InputError(f"{place}: no field {missing}; the line has {printable(', '.join(first), 200)}")
        # A list is preferred, because a number under a key such as `experts` may be the size of the layer.
        self._picks_key = next((key for key in present if isinstance(first[key], list)), present[0])
        self._has_lists = isinstance(first[self._picks_key], list | None)
        self._keys = {column: key for column, key in found.items() if column != "expert"}
        if self._has_lists:
            self._keys.pop("slot", None)
        elif "step" not in found:
            raise InputError(f"{place}: has one pick, but no field such as 'pos' that says which token it belongs to")
        if _is_nested(first[self._picks_key]):
            self._keys.pop("step", None)
        names = {"step": "step", "expert": self._picks_key} | ({"slot": "slot"} if self._has_lists else {}) | self._keys
        self._name, self._columns, self._rows = name, list(names), RouteRows(name, names)
        self._tokens: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """For each request, how many tokens each layer has had. It numbers the tokens of lines without a position."""

    def add(self, number: int, row: dict[str, Any]) -> None:
        if missing := [key for key in (*self._keys.values(), self._picks_key) if key not in row]:
            raise InputError(f"{self._name}, line {number}: no field '{missing[0]}', which the earlier lines have")
        cells, picks = {column: _cell(row[key]) for column, key in self._keys.items()}, row[self._picks_key]
        if picks is None or picks == []:  # a dense layer
            return
        for ids in picks if _is_nested(picks) and "step" not in self._keys else [picks]:
            if "step" not in self._keys:
                tokens = self._tokens[cells.get("turn", "")]
                cells["step"] = str(tokens[cells["layer"]])
                tokens[cells["layer"]] += 1
            for slot, expert in enumerate(ids if self._has_lists and isinstance(ids, list) else [ids]):
                pick = {"slot": str(slot), "expert": _cell(expert)} | cells
                self._rows.add(number, [pick[column] for column in self._columns])

    def picks(self) -> Picks:
        if any(len(set(layers.values())) > 1 for layers in self._tokens.values()):
            raise InputError(
                f"{self._name}: its layers have different numbers of tokens, so the order of the lines does not show "
                "which token is which; write a line for each token and layer, with the token's position as 'pos'"
            )
        return self._rows.picks()


def _is_nested(picks: Any) -> bool:
    return isinstance(picks, list) and any(isinstance(each, list) for each in picks)


def _cell(value: Any) -> str:
    """A JSON value as the text that a CSV file would have for it."""
    return value if isinstance(value, str) else json.dumps(value)
