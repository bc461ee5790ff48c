"""What a report shows of a failure: each request with its answer, where two answers differ, and curl commands."""

import json
import os.path
from collections.abc import Iterator, Sequence
from string import ascii_uppercase

from servecheck.reference.findings import Finding, Message
from servecheck.reference.openai.answer import Answer

MARK = "<<HERE>>"
CONTEXT_CHARACTERS = 40
"""How much of two texts is shown on each side of their first difference."""
MAX_SHOWN_CHOICES = 4
MAX_CURL_CHARACTERS = 100_000
"""Linux takes no single argument much longer than this."""


def finding(rule: str, expected: object, actual: object, *answers: Answer, notes: Sequence[Message] = ()) -> Finding:
    """A finding whose evidence is these answers, named A, B and so on in the order in which they are to be sent."""
    named = list(zip(ascii_uppercase, answers, strict=False))
    messages = [message for name, answer in named for message in _exchange(name, answer)]
    messages += notes
    for name, answer in named:
        if len(command := answer.curl()) <= MAX_CURL_CHARACTERS:
            messages.append(Message(f"$ {command}  # {name}"))
    where = ""
    if answers:
        request = answers[-1].request
        where = f"{'chat' if request.chat else 'completions'}, {'streamed' if request.stream else 'whole'}"
    return Finding(rule, str(expected), str(actual), where, exchange=tuple(messages))


def side_by_side(first: str, second: str, names: tuple[str, str] = ("A", "B")) -> Message:
    """Two texts, one above the other, with a mark where they first differ."""
    at = len(os.path.commonprefix([first, second]))  # noqa: RUF071
    start, end = max(0, at - CONTEXT_CHARACTERS), at + CONTEXT_CHARACTERS
    lines = tuple(
        (f"{name}.text", quote(text[start:at] + MARK + text[at:end]))
        for name, text in zip(names, (first, second), strict=True)
    )
    return Message(f"The texts first differ at character {at}", lines)


def quote(value: object) -> str:
    """A value as JSON, in which spaces and line ends can be seen."""
    return json.dumps(value, ensure_ascii=False)


def _exchange(name: str, answer: Answer) -> Iterator[Message]:
    yield Message(
        f"Request {name}: POST {answer.url}", tuple((key, quote(value)) for key, value in answer.body.items())
    )
    fields = [("error", answer.error)] if answer.error else []
    if answer.raw_usage is not None:
        fields.append(("usage", quote(answer.raw_usage)))
    for index, choice in sorted(answer.by_index.items())[:MAX_SHOWN_CHOICES]:
        parts = {
            "reasoning": choice.reasoning or None,
            "text": choice.text,
            "finish_reason": choice.finish_reasons[0] if len(choice.finish_reasons) == 1 else choice.finish_reasons,
            "tokens": [token.label for token in choice.tokens] or None,
        }
        fields += [(f"choices[{index}].{key}", quote(value)) for key, value in parts.items() if value is not None]
    status = "cancelled by this client" if answer.cancelled else f"HTTP {answer.status or 'status missing'}"
    yield Message(f"Answer {name}: {status}", tuple(fields))
