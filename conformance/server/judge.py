"""The rules that one answer can be held to by itself. Every answer of every case goes through `judge_answer`."""

import re
from collections.abc import Iterator

from servecheck.conformance.server.evidence import finding, quote, side_by_side
from servecheck.conformance.server.spelling import lost_character, spelling_of, tokens_spell_text
from servecheck.reference.findings import Finding
from servecheck.reference.openai.answer import LENGTH, STOP, Answer, Choice
from servecheck.reference.openai.chunks import FINISH_REASONS
from servecheck.reference.openai.events import DONE
from servecheck.reference.openai.reply import Usage, parse_usage
from servecheck.reference.openai.response import Flaw
from servecheck.reference.openai.tokens import objects
from servecheck.reference.schemas import schema_fault
from servecheck.reference.text import counted

CONTEXT_MARGIN = 8
"""Engines keep a few places of the context free, for an end token or for drafts."""
UNLISTED_TOKENS = 3
"""llama.cpp lists no token that ends inside a character, and a reply may end with three bytes of one."""
FORM_RULES = "server.stream.schema", "server.stream.choices", "server.stream.finish"
COUNT_RULES = tuple(f"server.{name}" for name in ("usage.completion", "limit.reason", "limit.max-tokens"))
"""A count that differs from the limit breaks one of these. Only a list of the reply's tokens shows which."""
_END_TOKEN = re.compile(r"(<\|[^<>\s]+\|>|</s>|<eos>|<end_of_turn>)\Z")


def judge_answer(answer: Answer, room: int) -> list[Finding]:
    """What is wrong with an answer that arrived. `room` is how many tokens the server is known to hold.

    A broken form hides the rest, since text and counts that were read from it cannot be trusted.
    """
    if broken_form := next(_form(answer), None):
        return [broken_form]
    return [*_conventions(answer), *_texts(answer), *_counts(answer, room)]


def _form(answer: Answer) -> Iterator[Finding]:
    request = answer.request
    schema = "completion" if not request.chat else "chat-chunk" if request.stream else "chat-completion"
    if not answer.documents:
        yield finding("server.stream.schema", "a stream of events", "a body without any", answer)
    for number, document in enumerate(answer.documents, 1):
        place = f"event {number}" if request.stream else "the body"
        if isinstance(document, str):
            yield finding("server.stream.schema", f"one JSON object as {place}", quote(document[:200]), answer)
        elif fault := schema_fault("server", schema, document):
            yield finding("server.stream.schema", f"{place} to follow {schema}.schema.json", fault, answer)
    indexes = sorted(answer.by_index)
    if not request.stream:
        indexes = sorted(choice["index"] for choice in objects(answer.objects[0].get("choices")))
    if indexes != list(range(request.n)):
        yield finding("server.stream.choices", f"the choices {list(range(request.n))}", indexes, answer)
    for index, choice in answer.by_index.items():
        if len(choice.finish_reasons) != 1:
            reasons = quote(choice.finish_reasons)
            yield finding("server.stream.finish", f"one finish reason for choice {index}", reasons, answer)
        if choice.text_after_finish:
            yield finding("server.stream.finish", f"no text after choice {index} has finished", "more text", answer)
    if answer.events_after_done:
        yield finding("server.stream.finish", f"no event after {DONE}", answer.events_after_done, answer)


def _conventions(answer: Answer) -> Iterator[Finding]:
    request, documents = answer.request, answer.objects
    if len(ids := {document["id"] for document in documents if document.get("id")}) > 1:
        yield finding("server.stream.one-response", "one id in all chunks", f"{len(ids)} different ids", answer)
    if request.stream and not answer.done:
        yield finding("server.stream.done", f"a last event {DONE}", "a stream that ends without it", answer)
    kind = "text_completion" if not request.chat else "chat.completion.chunk" if request.stream else "chat.completion"
    with_choices = [document for document in documents if document.get("choices")]
    missing = [name for name in ("id", "created", "model") if any(name not in each for each in with_choices)]
    labels = [
        (answer.untidy if request.stream else "", "the content type text/event-stream"),
        (missing and f"no {' and no '.join(missing)}", "an id, created and model"),
        (
            next((quote(each.get("object")) for each in with_choices if each.get("object") != kind), ""),
            f"object {kind}",
        ),
        *(
            (quote(c.finish_reasons[0]), c.finish_reason)
            for c in answer.choices
            if c.finish_reasons != [c.finish_reason]
        ),
    ]
    if request.chat:
        first = with_choices[0]["choices"][0]
        role = (first.get("delta") or first.get("message") or {}).get("role")
        labels.append(("" if role == "assistant" else quote(role), "the role assistant at the message's start"))
    for actual, expected in labels:
        if actual:
            yield finding("server.stream.labels", expected, actual, answer)


def _texts(answer: Answer) -> Iterator[Finding]:
    request = answer.request
    for index, choice in answer.by_index.items():
        if choice.finish_reason not in FINISH_REASONS:
            yield finding(
                "server.limit.reason", "the finish reason stop or length", quote(choice.finish_reason), answer
            )
        if request.echo or choice.reasoning:
            continue
        if not request.min_tokens and (stop := next((each for each in request.stops if each in choice.text), "")):
            expected = f"choice {index} to end before the stop string {quote(stop)}"
            yield finding("server.stop.cut", expected, "a text that contains it", answer)
        if choice.finish_reason == STOP and not request.stops and (name := _END_TOKEN.search(choice.text)):
            yield finding("server.stop.end-token", "no text for the end token", quote(name[0]), answer)
        # With a stop string, engines differ in which of the last tokens they list.
        if choice.tokens and not request.stops:
            notes = [side_by_side(spelling_of(choice), choice.text, ("tokens", "text"))]
            if character := lost_character(choice):
                expected = f"the character {quote(character)}, whose bytes are in the tokens of choice {index}"
                yield finding("server.stream.characters", expected, "a text without it", answer, notes=notes)
            elif not tokens_spell_text(choice):
                expected = f"the tokens of choice {index} to spell its text"
                yield finding("server.stream.tokens", expected, "another text", answer, notes=notes)


def _counts(answer: Answer, room: int) -> Iterator[Finding]:
    request = answer.request
    if answer.raw_usage is None and request.stream and not request.include_usage:
        return
    try:
        usage = parse_usage(answer.raw_usage)
    except Flaw as flaw:
        yield finding("server.usage.present", flaw.expected if answer.raw_usage else "a usage", flaw.actual, answer)
        return
    if usage.total_tokens != (total := usage.prompt_tokens + usage.completion_tokens):
        yield finding("server.usage.total", f"total_tokens {total}", usage.total_tokens, answer)
    if (usage.cached_tokens or 0) > usage.prompt_tokens:
        expected = f"cached_tokens of at most the prompt's {usage.prompt_tokens}"
        yield finding("server.usage.cached", expected, usage.cached_tokens, answer)
    yield from _prompt_count(answer, usage)
    yield from _reasoning_count(answer, usage)
    if broken := next(_completion_count(answer, usage, room), None):
        yield broken


def _prompt_count(answer: Answer, usage: Usage) -> Iterator[Finding]:
    request, actual = answer.request, usage.prompt_tokens
    if answer.prompt_token_ids and actual != len(answer.prompt_token_ids):
        expected = f"prompt_tokens {len(answer.prompt_token_ids)}, as many as prompt_token_ids lists"
        yield finding("server.usage.prompt", expected, actual, answer)
    elif not request.chat and not isinstance(request.prompt, str):
        if not 0 <= actual - len(request.prompt) <= 1:
            expected = f"prompt_tokens {len(request.prompt)}, or one more for a start token"
            yield finding("server.usage.prompt", expected, actual, answer)
    elif request.prompt and not actual:
        yield finding("server.usage.prompt", "prompt_tokens above 0", actual, answer)


def _reasoning_count(answer: Answer, usage: Usage) -> Iterator[Finding]:
    details = answer.raw_usage.get("completion_tokens_details") or {}
    reasoning = details.get("reasoning_tokens") or answer.raw_usage.get("reasoning_tokens") or 0
    has_text = any(choice.text.strip() for choice in answer.choices)
    # Some engines count a reply as reasoning until the end of its thinking is seen, even where there was none.
    thought = any(choice.reasoning for choice in answer.choices)
    if reasoning > usage.completion_tokens - (1 if thought and has_text else 0):
        expected = f"completion_tokens to include the {reasoning} reasoning_tokens and the text's tokens"
        yield finding("server.usage.reasoning", expected, usage.completion_tokens, answer)
    elif thought and not usage.completion_tokens:
        yield finding("server.usage.reasoning", "completion_tokens to include the reasoning", 0, answer)


def _completion_count(answer: Answer, usage: Usage, room: int) -> Iterator[Finding]:
    """The first finding is the one to report: a count that differs from the limit may be the fault of either."""
    request, actual = answer.request, usage.completion_tokens
    limit, listed = request.max_tokens, [0 if request.echo else _listed(choice) for choice in answer.choices]
    limit_rule = f"server.limit.{request.limit_field.replace('_', '-')}"
    if limit and max(listed) > limit:
        yield finding(limit_rule, f"at most {counted(limit, 'token')}", f"{max(listed)} listed tokens", answer)
    if all(listed):
        yield from _against_listed_tokens(answer, actual, listed)
    if any(choice.text for choice in answer.choices) and not request.echo and not actual:
        yield finding("server.usage.completion", "completion_tokens above 0 for a reply with text", 0, answer)
    if not limit:
        return
    if actual > limit * request.n:
        is_miscounted = all(listed) or (request.stops and answer.first.finish_reason == STOP)
        rule = "server.usage.completion" if is_miscounted else limit_rule
        yield finding(rule, f"at most {counted(limit * request.n, 'token')}", f"completion_tokens {actual}", answer)
    at_limit = sum(choice.finish_reason == LENGTH for choice in answer.choices)
    if actual < limit * at_limit and usage.prompt_tokens + limit + CONTEXT_MARGIN <= room:
        reasons = f"{counted(at_limit, 'choice')} with the finish reason length"
        rule = "server.usage.completion" if request.n > 1 and not all(listed) else "server.limit.reason"
        if any(choice.reasoning for choice in answer.choices):
            rule = "server.usage.reasoning"
        yield finding(rule, f"at least {limit * at_limit} tokens for {reasons}", f"completion_tokens {actual}", answer)


def _listed(choice: Choice) -> int:
    return max(len(choice.token_ids), len(choice.tokens))


def _against_listed_tokens(answer: Answer, actual: int, listed: list[int]) -> Iterator[Finding]:
    """An end token may be listed or not, and counted or not."""
    request = answer.request
    end_tokens = 0 if request.ignore_eos else sum(choice.finish_reason == STOP for choice in answer.choices)
    expected = f"completion_tokens {sum(listed)}, as many as the answer lists"
    if actual < sum(listed) - end_tokens:
        yield finding("server.usage.completion", expected, actual, answer)
    # Some engines list no token that has no text of its own: a special one, or part of a stop string or character.
    is_plain = all(choice.text.isascii() and not choice.reasoning for choice in answer.choices)
    if is_plain and not request.stops and not request.ignore_eos and actual > sum(listed) + UNLISTED_TOKENS * request.n:
        yield finding("server.usage.completion", expected, actual, answer)
