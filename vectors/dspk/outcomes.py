"""The three kinds of vector about one message: valid, invalid, and one that a decoder may take or refuse."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from servecheck.spec.dspk.layouts import FrameStatus
from servecheck.spec.layout import Layout, type_name
from servecheck.vectors.dspk.forms import Form, as_json, build, changed, integer_range, parse, stated_fields
from servecheck.vectors.store import Vector

DECODE, ENCODE = "dspk.codec.decode", "dspk.codec.encode"
CLEAN_ERROR, ACCEPT_VALID = "dspk.codec.clean-error", "dspk.codec.accept-valid"
IGNORED = "dspk.frame.reserved-ignored"


@dataclass(frozen=True)
class MessageVectors:
    """Makes the vectors of one kind of message, most of them variations on `base`."""

    message: str
    base: Form
    limits: Form | None = None

    @property
    def data(self) -> bytes:
        return build(self.message, self.base)

    def within(self, **limits: int) -> "MessageVectors":
        return MessageVectors(self.message, self.base, {**(self.limits or {}), **limits})

    def _vector(self, name: str, rules: tuple[str, ...], catches: str, data: bytes, expect: Form) -> Vector:
        given = {"message": self.message, **({"limits": self.limits} if self.limits else {}), "hex": data.hex()}
        return Vector(f"{self.message}-{name}".replace("_", "-"), rules, catches, given, expect)

    def valid(self, name: str, catches: str, changes: Form | None = None) -> Vector:
        form = changed(self.base, changes or {})
        expect = {"result": "valid", "canonical": True, "fields": form}
        return self._vector(name, (DECODE, ENCODE), catches, build(self.message, form), expect)

    def unusual(self, name: str, catches: str, data: bytes, rule: str) -> Vector:
        """A valid message whose bytes differ from what an encoder would normally write."""
        expect = {"result": "valid", "canonical": False, "fields": parse(self.message, data)}
        return self._vector(name, (DECODE, rule), catches, data, expect)

    def either(self, name: str, catches: str, data: bytes, rule: str = IGNORED) -> Vector:
        """A message that a decoder may refuse. If it accepts it, it must return the right values."""
        expect = {"result": "either", "fields": parse(self.message, data)}
        return self._vector(name, (CLEAN_ERROR, DECODE, rule), catches, data, expect)

    def invalid(
        self, name: str, catches: str, data: bytes, rule: str, field: str, *statuses: FrameStatus, request: bool = True
    ) -> Vector:
        """A message to refuse. For a request, `statuses` are a worker's possible answers; by default MALFORMED."""
        expect: Form = {"result": "invalid", "rule": rule, "field": field}
        if request and not self.message.endswith(("reply", "stats")):
            expect["statuses"] = [status.name for status in statuses or [FrameStatus.MALFORMED]]
        return self._vector(name, (CLEAN_ERROR, rule), catches, data, expect)

    def wrong_lengths(self, rule: str, **cuts: int) -> Iterator[Vector]:
        """Invalid vectors: the message empty, a byte too short, a byte too long, and cut at each length in `cuts`."""
        data = self.data
        for name, length in {"empty": 0, **cuts, "one_byte_short": len(data) - 1}.items():
            yield self.invalid(name, "Reading past the end of the body.", data[:length], rule, "body_len")
        yield self.invalid("one-byte-long", "Ignoring bytes after the message.", data + b"\0", rule, "body_len")

    def integer_ends(self, layout: Layout, names: Sequence[str], path: str = "", label: str = "") -> Iterator[Vector]:
        """Valid vectors with each field at its minimum and maximum, and at 2^53 + 1, which a double cannot hold."""
        by_name = {field.name: field for field in stated_fields(layout)}
        for field in map(by_name.__getitem__, names):
            lowest, highest = integer_range(field)
            ends = {"min": lowest, "max": highest} | ({"past-2-53": (1 << 53) + 1} if field.size == 8 else {})
            for end, value in ends.items():
                catches = f"{field.name} stored in a type that cannot hold every {type_name(field)}."
                yield self.valid(f"{label}{field.name}-{end}", catches, {path + field.name: as_json(field, value)})
