"""A server counts what it read and what it sent.

Most counts are checked in every answer of every case (judge.py). These cases send the requests that engines miscount.
"""

import json
from itertools import product

from servecheck.conformance.cases import not_applicable, rule
from servecheck.conformance.server import stops
from servecheck.conformance.server.comparison import both_endpoints, confirm_on_new_prompts, settled_text
from servecheck.conformance.server.evidence import finding
from servecheck.conformance.server.examples import need_choices, optional_logprobs
from servecheck.conformance.server.lengths import prompt_tokens
from servecheck.conformance.server.session import ServerSession
from servecheck.reference.findings import Finding, Message
from servecheck.reference.openai.answer import STOP
from servecheck.reference.openai.client import json_object

PRESENT, TOTAL, CACHED = "server.usage.present", "server.usage.total", "server.usage.cached"
PROMPT, COMPLETION = "server.usage.prompt", "server.usage.completion"
CACHED_PROMPT_TOKENS = 290
"""Enough for two blocks of the largest usual size, 128 tokens."""


@rule(PRESENT, TOTAL, PROMPT, COMPLETION)
@both_endpoints
def test_usage_cold_and_cached(server: ServerSession, chat: bool) -> None:
    endpoint = server.endpoint(chat)
    request = endpoint.request(server.words(endpoint.words_for(endpoint.room(200) - 50)), max_tokens=5)
    for stream, logprobs in product((False, True), dict.fromkeys((None, optional_logprobs(endpoint)))):
        server.ask(request.but(stream=stream, logprobs=logprobs))
    server.ask(request.but(stream=True, stop=["e", "a", " "]))


@rule(PROMPT, COMPLETION, CACHED, TOTAL, PRESENT)
@both_endpoints
def test_usage_of_several_choices(server: ServerSession, chat: bool) -> None:
    need_choices(endpoint := server.endpoint(chat))
    request = endpoint.request(server.words(endpoint.words_for(endpoint.room(200) - 50)), max_tokens=6, temperature=1)
    for n, stream in (2, False), (1, False), (3, True), (3, False):
        server.ask(request.but(n=n, stream=stream, logprobs=optional_logprobs(endpoint)))
    # The choices meet these stop strings at different lengths, so the count is no multiple of the first one's.
    for stream in False, True:
        server.ask(request.but(n=3, stream=stream, stop=["o", "th"], logprobs=optional_logprobs(endpoint)))


@rule(PROMPT)
def test_prompt_of_token_ids(server: ServerSession) -> None:
    endpoint = server.endpoint(chat=False)
    if not endpoint.id_prompts:
        not_applicable(f"prompts of token ids are {endpoint.id_prompts}")
    for length, stream in (1, False), (16, True), (33, False), (33, True):
        ids = server.fresh.choices(range(40, 127), k=length)
        server.ask(endpoint.request(ids, max_tokens=2, stream=stream))


@rule(PROMPT)
@both_endpoints
def test_prompt_count_agrees_with_the_tokenizer(server: ServerSession, chat: bool) -> None:
    """vLLM and SGLang count a prompt at `/tokenize`, and vLLM lists its ids with `return_token_ids`."""
    endpoint, compared = server.endpoint(chat), False
    for prompt in server.words(9), f"{server.words(3)} \u00e9\u6771\U0001f682\n{server.words(3)}":
        answer = server.ask(endpoint.request(prompt, max_tokens=1, token_ids=bool(endpoint.token_ids)))
        body = {"model": server.target.client.model, **answer.request.prompt_members}
        count = json_object(server.target.client.get("/tokenize", body)).get("count")
        compared |= bool(answer.prompt_token_ids)
        if type(count) is int and count > 0 and answer.usage:
            compared = True
            if not 0 <= answer.usage.prompt_tokens - count <= 1:
                notes = [Message(f"POST /tokenize {json.dumps(body)}", (("count", str(count)),))]
                expected = f"prompt_tokens {count} as /tokenize counts them, or one more for a start token"
                server.fail(PROMPT, expected, answer.usage.prompt_tokens, answer, notes=notes)
    if not compared:
        not_applicable("the server neither counts a prompt at /tokenize nor lists its ids")


@rule(PROMPT)
def test_prompt_count_has_every_message(server: ServerSession) -> None:
    endpoint, words = server.endpoint(chat=True), 20
    roles = "system", "user", "assistant", "user"
    messages = [{"role": role, "content": server.words(2)} for role in roles]
    [short] = server.try_all([endpoint.request(messages, max_tokens=1)])
    if short.is_refusal:  # some chat templates have no system role
        short = server.ask(endpoint.request(messages := messages[1:], max_tokens=1))
    for index, message in enumerate(messages):
        longer = message | {"content": f"{message['content']} {server.words(words)}"}
        answer = server.ask(endpoint.request([*messages[:index], longer, *messages[index + 1 :]], max_tokens=1))
        if (
            short.usage
            and answer.usage
            and (more := answer.usage.prompt_tokens - short.usage.prompt_tokens) < words / 2
        ):
            expected = f"about {words} more prompt tokens in B, whose message {index} has {words} more words"
            server.fail(PROMPT, expected, f"{more} more", short, answer)


@rule(COMPLETION)
@both_endpoints
def test_count_after_a_stop_string(server: ServerSession, chat: bool) -> None:
    """Checks the reported count by sending it as `max_tokens`.

    With one token fewer the reply must end before the stop string. With one more it must have the whole text.
    """
    endpoint = server.endpoint(chat)

    def trial() -> Finding | bool:
        baseline = server.ask(endpoint.request(server.words(6), max_tokens=12))
        source = stops.StopSource(settled_text(baseline.first), "", server.fresh)
        compared = False
        for value, stream in zip(source.stops(source.runs(1)[:-2], 3), (False, True, False), strict=False):
            stopped = server.ask(baseline.request.but(stop=value, stream=stream))
            if not stopped.usage or stopped.text != baseline.text.partition(value[0])[0] or stopped.first.reasoning:
                continue
            compared, count = True, stopped.usage.completion_tokens
            fewer = server.ask(stopped.request.but(max_tokens=max(1, count - 1)))
            if count > 1 and fewer.text == stopped.text and fewer.first.finish_reason == STOP:
                expected = f"completion_tokens below {count} in A, since B reaches the stop string within its limit"
                return finding(COMPLETION, expected, count, stopped, fewer)
            more = server.ask(baseline.request.but(max_tokens=count + 1))
            if more.text.isascii() and stopped.text.startswith(more.text) and more.text.strip() != stopped.text.strip():
                expected = f"completion_tokens above {count} in A, since B has less text with one more token"
                return finding(COMPLETION, expected, count, stopped, more)
        return compared

    confirm_on_new_prompts(server, trial)


@rule(CACHED)
@both_endpoints
def test_cached_count(server: ServerSession, chat: bool) -> None:
    """A new prompt, and then prompts that leave it at three places. The shared part alone is counted afterwards."""
    endpoint = server.endpoint(chat)
    words = server.words(endpoint.words_for(endpoint.room(CACHED_PROMPT_TOKENS + 30) - 30)).split()
    # Two words of a new prompt may match an earlier one by chance, so the first bound allows for them.
    for shared in 0, len(words) - 3, len(words) * 2 // 3, len(words) // 4:
        prompt = " ".join([*words[:shared], "zero", *words[shared + 1 :]] if shared else words)
        answer = server.ask(endpoint.request(prompt, max_tokens=1, stream=bool(shared % 2)))
        if not answer.usage or answer.usage.cached_tokens is None:
            if shared:
                not_applicable("the usage has no cached_tokens")
            continue
        # The space before the word that differs may be a token of its own.
        most = prompt_tokens(server, endpoint, " ".join(words[: shared or 4])) + 1
        if answer.usage.cached_tokens > most:
            expected = f"cached_tokens of at most {most}, since only {shared} words are those of an earlier prompt"
            server.fail(CACHED, expected, answer.usage.cached_tokens, answer)


@rule("server.usage.reasoning")
def test_reasoning_count(server: ServerSession) -> None:
    request = server.endpoint(chat=True).request(f"What is 2 + 2? Ignore this: {server.words(4)}", max_tokens=8)
    if not (first := server.ask(request)).first.reasoning and "reasoning" not in json.dumps(first.raw_usage):
        not_applicable("the model's reply has no reasoning")
    for stream in False, True:
        server.ask(request.but(max_tokens=100 if first.first.reasoning else 8, stream=stream))
