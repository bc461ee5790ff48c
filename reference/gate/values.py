"""Parses JSON strictly, compares JSON values, and shortens them for messages."""

import json
from collections import Counter
from typing import Any, NoReturn

from servecheck.reference.text import counted

MAX_DEPTH = 256
MAX_SHOWN = 160
MISSING: Any = object()


class NotOneValue(ValueError):
    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


class TooDeep(ValueError):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise NotOneValue(f"the key {shown(repeated)} more than once")
    return members


def _constant(name: str) -> NoReturn:
    raise NotOneValue(f"{name}, which JSON does not have")


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_constant)


def parse(text: str) -> Any:
    """Parse exactly one JSON value. Repeated keys, NaN and Infinity are refused, as parsers disagree about them."""
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        if not text.strip():
            raise NotOneValue("only white space") from None
        cause = "more after the first value" if error.msg == "Extra data" else f"bad syntax: {error.msg}"
        raise NotOneValue(f"{cause} (column {error.colno})", error.lineno) from None
    except RecursionError:
        raise TooDeep from None
    except NotOneValue:
        raise
    except ValueError:
        raise NotOneValue("a number with too many digits") from None
    if len(text) > MAX_DEPTH and text.count("[") + text.count("{") > MAX_DEPTH:
        _limit_depth(value)
    return value


def _limit_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = [each.values() if type(each) is dict else each for each in level if type(each) in (dict, list)]
        if not containers:
            return
        level = [member for container in containers for member in container]
    raise TooDeep


def child_pointer(pointer: str, key: str | int) -> str:
    return f"{pointer}/{str(key).replace('~', '~0').replace('/', '~1')}"


def member(value: Any, key: str | int) -> Any:
    if isinstance(key, int):
        return value[key] if isinstance(value, list) and key < len(value) else MISSING
    return value.get(key, MISSING) if isinstance(value, dict) else MISSING


def same(one: Any, other: Any) -> bool:
    """Equality as JSON has it: 200.0 is 200, but true is not 1."""
    return difference(one, other) is None


def difference(one: Any, other: Any) -> list[str | int] | None:
    """The path of keys to the first place where two values differ, or None if they are equal."""
    keys: Any
    if isinstance(one, dict) and isinstance(other, dict):
        keys = one | other
    elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        keys = range(len(one))
    else:
        return None if one == other and isinstance(one, bool) == isinstance(other, bool) else []
    for key in keys:
        if (below := difference(member(one, key), member(other, key))) is not None:
            return [key, *below]
    return None


def shown(value: Any) -> str:
    """The value as JSON for a message, shortened if it is long."""
    if value is MISSING:
        return "nothing"
    text = json.dumps(value, ensure_ascii=False)
    if len(text) <= MAX_SHOWN:
        return text
    if isinstance(value, list):
        return f"a list of {counted(len(value), 'item')}"
    return f"{text[:MAX_SHOWN]}... ({len(text) - MAX_SHOWN} more characters)"
