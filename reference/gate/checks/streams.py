"""Checks a stored response stream, and compares it with the measurement that was taken from it."""

from collections.abc import Iterator
from typing import Any

from servecheck.reference.gate.bundle import BenchmarkRun
from servecheck.reference.gate.findings import Field
from servecheck.reference.openai.chunks import is_visible
from servecheck.reference.openai.events import DONE, Event, EventReader


def _events(lines: list[bytes]) -> Iterator[Event]:
    reader = EventReader()
    yield from reader.feed(b"".join(lines))
    yield from reader.close()


def check_stream(run: BenchmarkRun, name: str, measurement: Field) -> "Response":
    findings, response = run.findings, Response(run, name)
    if (lines := run.bundle.lines(name)) is None:
        return response
    done_at = None
    for line, kind, data in _events(lines):
        if findings.full(name):
            return response
        response.events += 1
        if done_at:
            findings.add("gate.stream.done", Field(name, data, line), f"no event after the {DONE} on line {done_at}")
            done_at = None
        if kind == "error":
            findings.add("gate.stream.no-error", Field(name, data, line), "no error event")
        elif data == DONE:
            done_at, response.saw_done = line, True
        elif chunk := run.bundle.parsed(data, name, "stream-chunk", line, "gate.stream.chunks"):
            response.take(chunk)
    if not response.saw_done:
        findings.add("gate.stream.done", Field(name, line=len(lines)), f"a last event {DONE}", "the end of the file")
    response.compare(Field(name), measurement)
    return response


class Response:
    """The state of one streamed response, updated as its chunks are read."""

    def __init__(self, run: BenchmarkRun, file: str) -> None:
        self.file, self.events, self.saw_done = file, 0, False
        self.visible: list[int] = []
        """The positions, from 0, of the events that carry generated content."""
        self.identity: dict[str, Any] = {"id": None, "created": None}
        """The `id` and `created` of the first chunk that has an id."""
        self.timings = Field.unreadable(file)
        """The server's own timings, which llama.cpp sends, from the last chunk that has them."""
        self._faults = run.findings
        self._served_model = run.profile["streamed_model"].optional or run.profile["served_model"]
        self._id: Field | None = None
        self._finish: Field | None = None
        self._usage: Field | None = None

    def take(self, chunk: Field) -> None:
        findings = self._faults
        if chunk.value.get("error") is not None:
            findings.add("gate.stream.no-error", chunk["error"], "no error")
        elif chunk.value.get("object") == "error":
            findings.add("gate.stream.no-error", chunk["object"], "a chunk, not an error")
        if chunk.value.get("id") and not (self._id and chunk.value["id"] == self._id.value):
            if not self._id:
                self._id, self.identity = chunk["id"], {key: chunk.value.get(key) for key in self.identity}
            findings.equal("gate.stream.one-response", chunk["id"], self._id)
        if chunk.value.get("model") and chunk.value["model"] != self._served_model.value:
            findings.equal("gate.stream.one-response", chunk["model"], self._served_model)
        if chunk.value.get("usage") is not None:
            self._usage = chunk["usage"]
        if "timings" in chunk.value:
            self.timings = chunk["timings"]
        # For speed, read the plain values here, and make a Field only for one that a finding may have to point at.
        choices = chunk.value.get("choices")
        visible, finished = None, []
        for index, choice in enumerate(choices) if type(choices) is list else ():
            if type(choice) is dict:
                if visible is None and is_visible(choice.get("delta")):
                    visible = index
                if choice.get("finish_reason") not in (None, ""):
                    finished.append(chunk["choices"][index]["finish_reason"])
        if visible is not None:
            self.visible.append(self.events - 1)
            if self._finish is not None:
                late = chunk["choices"][visible]["delta"]
                findings.add("gate.stream.content", late, f"no content after the finish reason {self._finish}")
        for reason in finished:
            if self._finish is not None:
                findings.add("gate.stream.finish", reason, f"no finish reason after {self._finish}")
            self._finish = reason

    def compare(self, stream: Field, measurement: Field) -> None:
        findings = self._faults
        if self.visible:
            count = Field(f"the visible events of {stream.file}", len(self.visible))
            if (tokens := measurement["usage"]["completion_tokens"]) and tokens.value < count.value:
                findings.add("gate.stream.token-count", stream, f"at most {tokens} visible events", str(count.value))
            findings.at_most("gate.stream.visible-count", measurement["visible_event_count"], count)
        else:
            findings.add("gate.stream.content", stream, "at least one event with content", "none")
        if self._finish is None:
            findings.add("gate.stream.finish", stream, "a chunk with a finish reason", "none")
        else:
            findings.equal("gate.stream.finish", self._finish, measurement["finish_reason"])
        if self._usage is None:
            findings.add("gate.stream.usage", stream, "a chunk with usage", "none")
        else:
            findings.equal("gate.stream.usage", self._usage, measurement["usage"])
