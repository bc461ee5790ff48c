"""Groups a trace's rows into sessions."""

from itertools import count
from typing import Any, NamedTuple

from servecheck.reference.errors import InputError
from servecheck.reference.trace.ingest.source import Row
from servecheck.spec.trace.layouts import NO_PARENT

SESSION_FIELDS = "session_id", "conversation_id"


class Sessions:
    """Finds each chat's session, which is its furthest ancestor. A row may come before its parent in the file."""

    def __init__(self) -> None:
        self._file = ""
        self._parents: dict[int, int] = {}
        self._lines: dict[int, int] = {}

    def add(self, row: Row) -> int:
        """Record the row's parent, and return its chat id."""
        chat_id = row.integer("chat_id")
        if (first := self._lines.setdefault(chat_id, row.line)) != row.line:
            row.refuse("chat_id", f"{chat_id} is repeated; line {first} has it too")
        self._file, self._parents[chat_id] = row.file, row.integer("parent_chat_id")
        return chat_id

    def roots(self) -> dict[int, int]:
        """The session of each chat id, once all rows are added. Raises InputError if the parents form a cycle."""
        roots: dict[int, int] = {}
        for chat_id in self._parents:
            path: set[int] = set()
            while chat_id not in roots and chat_id in self._parents:
                if chat_id in path:
                    place = f"{self._file}, line {self._lines[chat_id]}"
                    raise InputError(f"{place}: parent_chat_id makes a cycle: chat {chat_id} is its own ancestor")
                path.add(chat_id)
                if self._parents[chat_id] == NO_PARENT:
                    break
                chat_id = self._parents[chat_id]
            roots.update(dict.fromkeys(path, roots.get(chat_id, chat_id)))
        return roots


def session_name(row: Row) -> str:
    """The name that the row gives its session, or an empty string."""
    return next(filter(None, map(row.label, SESSION_FIELDS)), "")


class _Links(NamedTuple):
    """The fields of a row that say which session it is in. A field that is null counts as absent."""

    line: int
    name: str
    chat_id: Any
    parent_chat_id: Any


class ImportedSessions:
    """Finds the sessions of an imported trace, whose rows may name their session, their parent, both or neither."""

    def __init__(self, has_parents: bool) -> None:
        """With `has_parents`, every row needs a chat id, and only the parents count."""
        self._has_parents, self._file = has_parents, ""
        self._rows: list[_Links] = []

    def add(self, row: Row) -> None:
        chat_id = row.integer("chat_id") if self._has_parents else row.fields.get("chat_id")
        name, self._file = "" if self._has_parents else session_name(row), row.file
        self._rows.append(_Links(row.line, name, chat_id, row.fields.get("parent_chat_id")))

    def resolve(self) -> list[int]:
        """The session of each row: its first chat's id if parents are needed, and otherwise its first row's index."""
        has_parents = self._has_parents or any(row.parent_chat_id is not None for row in self._rows)
        if has_parents and not all(row.name for row in self._rows):
            return self._by_parents_and_names()
        # Without parents, rows that repeat a chat id are turns of that chat.
        names = ((row.name, "" if row.name else self._row(row).label("chat_id")) for row in self._rows)
        first_rows: dict[tuple[str, str], int] = {}
        return [first_rows.setdefault(name, index) if any(name) else index for index, name in enumerate(names)]

    def _row(self, links: _Links, default_chat_id: int | None = None) -> Row:
        chat_id = default_chat_id if links.chat_id is None else links.chat_id
        parent = NO_PARENT if links.parent_chat_id is None else links.parent_chat_id
        return Row(self._file, links.line, {"chat_id": chat_id, "parent_chat_id": parent})

    def _by_parents(self) -> list[int]:
        used = {each for row in self._rows for each in (row.chat_id, row.parent_chat_id) if type(each) in (int, float)}
        unused, chats = (number for number in count() if number not in used), Sessions()
        chat_ids = [chats.add(self._row(row, default_chat_id=next(unused))) for row in self._rows]
        return list(map(chats.roots().__getitem__, chat_ids))

    def _by_parents_and_names(self) -> list[int]:
        """Join the trees of chats that have a session name in common, by union-find."""
        roots = self._by_parents()
        joined_to, root_of_name = {root: root for root in roots}, dict[str, int]()

        def find(root: int) -> int:
            while joined_to[root] != root:
                joined_to[root] = joined_to[joined_to[root]]
                root = joined_to[root]
            return root

        for row, root in zip(self._rows, roots, strict=True):
            if row.name:
                root_of_name.setdefault(row.name, root)
                joined_to[find(root)] = find(root_of_name[row.name])
        return list(map(find, roots))
