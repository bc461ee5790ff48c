"""Route tables in CSV. Lines that start with `#` are comments, which may give the model's sizes."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

from servecheck.reference.cache.importing.routes import RouteRows, find_columns, normal_name, whole_number
from servecheck.reference.cache.picks import Picks
from servecheck.reference.cache.q4rt.trace import MAX_DIMENSION
from servecheck.reference.errors import InputError
from servecheck.reference.text import counted, printable

REQUIRED = "step", "layer", "expert"
MAX_LINE = 1 << 16
MAX_TITLE_LINES = 10
_PADDING = ' \t\n",;|'
"""What a spreadsheet may put around a comment, and all that an empty row consists of."""
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?])")
"""Such as #REF!. It stands for a cell's value, and does not begin a comment."""
_FACT = re.compile(r"""(?:^|[\s#,;"])(layer|expert_bytes|n_expert)\s*=\s*([^\s;"]*)""", re.IGNORECASE)

Lines = Iterator[tuple[int, str]]


@dataclass
class _ModelFacts:
    """What the comments say: `n_expert=N`, and `layer=N expert_bytes=N` for each layer."""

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


@dataclass(frozen=True)
class _Header:
    separator: str
    names: list[str]
    """The normal name of every column in the file."""
    used: dict[str, str]
    """The columns that are read, each with its name in the file."""


def read_route_csv(stream: IO[bytes], name: str) -> Picks:
    with io.TextIOWrapper(stream, "utf-8-sig") as text:
        lines, facts = _numbered_lines(text, name), _ModelFacts()
        header = _read_header(lines, name, facts)
        rows, width = RouteRows(name, header.used), len(header.names)
        places = [header.names.index(alias) for alias in header.used.values()]
        # Cells at the end may be missing, but not the one after the last that is read: that row may be cut mid-number.
        fewest = min(width, max(places) + 2)
        for number, line in lines:
            if not line.strip(_PADDING) and line.count('"') % 2 == 0:
                continue
            cells = _read_row(number, line, lines, header, name)
            if _is_comment(line) and not _is_row_of_token_text(cells, places):
                facts.read(line, f"{name}, line {number}")
            elif len(cells) < fewest or "".join(cells[width:]).strip():
                raise InputError(f"{name}, line {number}: {counted(len(cells), 'cell')}, but the header has {width}")
            elif cells[places[-1]].isdecimal() or _names(cells) != header.names:  # Joined files repeat the header.
                rows.add(number, [cells[place] for place in places])
    return rows.picks(facts.experts, facts.sizes)


def _numbered_lines(text: IO[str], name: str) -> Lines:
    try:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise InputError(f"{name}, line {number}: longer than the limit of {MAX_LINE} characters")
            yield number, line
    except UnicodeDecodeError:
        raise InputError(f"{name}: not UTF-8 text; save it as UTF-8") from None


def _is_comment(line: str) -> bool:
    return (text := line.lstrip(_PADDING)).startswith("#") and not _SPREADSHEET_ERROR.match(text)


def _is_row_of_token_text(cells: list[str], places: list[int]) -> bool:
    """Whether a line that looks like a comment is a row whose first cell is a token such as `##ing`.

    It is if the `#` is in a column that is not read, and a column that is read holds a number.
    """
    first_filled = next((place for place, cell in enumerate(cells) if "#" in cell), 0)
    numbers = (whole_number(cells[place]) for place in places if place < len(cells))
    return first_filled not in places and len(cells) > max(places) and any(each is not None for each in numbers)


def _names(cells: list[str]) -> list[str]:
    return [normal_name(cell.lstrip("#")) for cell in cells]


def _read_header(lines: Lines, name: str, facts: _ModelFacts) -> _Header:
    """Find the first line that names all required columns. It may start with `#`, as numpy's savetxt writes it."""
    titles: list[tuple[int, int, list[str]]] = []
    for number, line in lines:
        separator = max(",;\t|", key=line.count)
        names = _names(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        used = find_columns(names)
        if not (missing := [column for column in REQUIRED if column not in used]):
            if repeated := [alias for alias in used.values() if names.count(alias) > 1]:
                raise InputError(f"{name}, line {number}: two columns are called {repeated[0]}")
            return _Header(separator, names, used)
        if _is_comment(line):
            facts.read(line, f"{name}, line {number}")
        elif line.strip(_PADDING):
            titles.append((len(missing), number, missing))
            if len(titles) > MAX_TITLE_LINES:
                break
    if not titles:
        raise InputError(f"{name}: holds no tokens")
    _, number, missing = min(titles)
    raise InputError(
        f"{name}, line {number}: no column named {' or '.join(missing)}; expected JSON Lines, or CSV whose header "
        f"names {', '.join(REQUIRED)}"
    )


def _read_row(number: int, line: str, lines: Lines, header: _Header, name: str) -> list[str]:
    """The cells of the row that starts with `line`. If a quoted token contains a line break, it reads on in `lines`."""

    def lines_of_row() -> Iterator[str]:
        yield line
        if line.lstrip().startswith("#"):  # An odd quote in a comment must not swallow the rows after it.
            return
        # If the row's first line and a later one both have all the separators, a quote token was not escaped.
        separators, length = len(header.names) - 1, len(line)
        for _, more in lines:
            length += len(more)
            if min(line.count(header.separator), more.count(header.separator)) >= separators or length > MAX_LINE:
                raise InputError(f'{name}, line {number}: a quote is not closed; write the token " as """" in CSV')
            yield more

    return next(csv.reader(lines_of_row(), delimiter=header.separator, skipinitialspace=True))
