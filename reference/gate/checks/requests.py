"""The requests, against the gate, the prompt and each other."""

from collections.abc import Iterator, Sequence
from typing import Any

from servecheck.reference.gate.bundle import Run
from servecheck.reference.gate.faults import Field
from servecheck.reference.gate.values import MISSING, member, same
from servecheck.reference.text import counted


def check_requests(run: Run, number: int, prompt: str) -> Field:
    """Returns the cold request's messages, which only gate schema 5 stores. `prompt` is empty if it is not at hand."""
    faults, cold = run.faults, Field.unreadable(name := f"request-{number}.json")
    if run.is_open and (cold := _read(run, name)["messages"]):
        _check_history(run, cold, cold.value, prompt)
    if messages := _read(run, f"prefix-{name}")["messages"]:
        if not cold:
            _check_history(run, messages, messages.value[:-1], prompt)
        elif len(messages.value) <= len(cold.value) or not same(messages.value[: len(cold.value)], cold.value):
            faults.add("gate.request.history", messages, f"the messages of {name}, and then more", "others")
    if messages and messages.value:
        last = messages[len(messages.value) - 1]
        faults.equal("gate.request.extension", last["role"], Field("the role that extends a prefix", "user"))
        faults.equal("gate.request.extension", last["content"], run.gate["prefix_extension_text"])
    return cold


def check_new_prompts(run: Run, cold_messages: Sequence[Field]) -> None:
    first_with: dict[str, str] = {}
    for messages in filter(None, cold_messages if run.renews_prompt else ()):
        if (first := first_with.setdefault(_words(messages.value), messages.file)) != messages.file:
            run.faults.add("gate.request.new-prompt", messages, "a prompt of its own", f"that of {first}")


def _read(run: Run, name: str) -> Field:
    request = run.bundle.document(name, "prefix-request")
    run.faults.equal("gate.request.fields", request["model"], run.profile["served_model"])
    limits = [request[key] for key in ("max_tokens", "max_completion_tokens") if request[key].value is not MISSING]
    # A null beside a number is a field left unset; alone, it lifts the limit.
    for limit in [each for each in limits if each.value is not None] or limits:
        run.faults.equal("gate.request.token-limit", limit, run.gate["requested_max_tokens"])
    return request


def _check_history(run: Run, at: Field, history: list[Any], prompt: str) -> None:
    given = [each for each in history if isinstance(each, dict) and each.get("role") != "assistant"]
    if not any(each.get("content") for each in given) or " ".join(prompt.split()) not in _words(given):
        actual = f"none among {counted(len(at.value), 'message')}"
        run.faults.add("gate.request.history", at, "a message that holds the prompt, before any extension", actual)


def _words(messages: list[Any]) -> str:
    """White space does not count: shells and editors change it on the way from a file into a request."""
    return " ".join(word for text in _texts(messages) for word in text.split())


def _texts(messages: list[Any]) -> Iterator[str]:
    for content in (member(message, "content") for message in messages):
        parts = [member(part, "text") for part in content] if isinstance(content, list) else [content]
        yield from (part for part in parts if isinstance(part, str))
