"""Checks the stored requests against gate-config.json, against the prompt file and against each other."""

from collections.abc import Iterator, Sequence
from typing import Any

from servecheck.reference.gate.bundle import BenchmarkRun
from servecheck.reference.gate.findings import Field
from servecheck.reference.gate.values import MISSING, member, same
from servecheck.reference.text import counted


def check_requests(run: BenchmarkRun, number: int, prompt: str) -> Field:
    """Returns the cold request's messages, which only gate schema 5 stores. `prompt` is "" if its file is missing."""
    findings, cold = run.findings, Field.unreadable(name := f"request-{number}.json")
    if run.is_schema_5 and (cold := _read(run, name)["messages"]):
        _check_history(run, cold, cold.value, prompt)
    if messages := _read(run, f"prefix-{name}")["messages"]:
        if not cold:
            _check_history(run, messages, messages.value[:-1], prompt)
        elif len(messages.value) <= len(cold.value) or not same(messages.value[: len(cold.value)], cold.value):
            findings.add(
                "gate.request.history", messages, f"the messages of {name}, followed by more", "other messages"
            )
    if messages and messages.value:
        last = messages[len(messages.value) - 1]
        findings.equal("gate.request.extension", last["role"], Field("the role of the added turn", "user"))
        findings.equal("gate.request.extension", last["content"], run.config["prefix_extension_text"])
    return cold


def check_new_prompts(run: BenchmarkRun, cold_messages: Sequence[Field]) -> None:
    first_with: dict[str, str] = {}
    for messages in filter(None, cold_messages if run.uses_new_prompts else ()):
        if (first := first_with.setdefault(_words(messages.value), messages.file)) != messages.file:
            run.findings.add("gate.request.new-prompt", messages, "a prompt not sent before", f"the same as {first}")


def _read(run: BenchmarkRun, name: str) -> Field:
    request = run.bundle.document(name, "prefix-request")
    run.findings.equal("gate.request.fields", request["model"], run.profile["served_model"])
    limits = [request[key] for key in ("max_tokens", "max_completion_tokens") if request[key].value is not MISSING]
    # One of the two may be null if the other gives the limit. If only nulls are given, the request has no limit.
    for limit in [each for each in limits if each.value is not None] or limits:
        run.findings.equal("gate.request.token-limit", limit, run.config["requested_max_tokens"])
    return request


def _check_history(run: BenchmarkRun, at: Field, history: list[Any], prompt: str) -> None:
    given = [each for each in history if isinstance(each, dict) and each.get("role") != "assistant"]
    if not any(each.get("content") for each in given) or " ".join(prompt.split()) not in _words(given):
        actual = f"none among {counted(len(at.value), 'message')}"
        run.findings.add("gate.request.history", at, "a message with the prompt, before the added turn", actual)


def _words(messages: list[Any]) -> str:
    """The messages' words, joined by single spaces, as shells and editors often change a prompt's white space."""
    return " ".join(word for text in _texts(messages) for word in text.split())


def _texts(messages: list[Any]) -> Iterator[str]:
    for content in (member(message, "content") for message in messages):
        parts = [member(part, "text") for part in content] if isinstance(content, list) else [content]
        yield from (part for part in parts if isinstance(part, str))
