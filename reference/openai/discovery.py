"""Finds out what a server supports, by trying it.

A 200 does not show that a field was honoured, since most servers ignore fields that they do not know. So each feature
is probed by its effect. Every property sends a few small requests when it is first read, and remembers the result.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from functools import cached_property
from http import HTTPStatus
from time import perf_counter
from typing import Any

from servecheck.reference.errors import UsageError
from servecheck.reference.openai.answer import LENGTH, STOP, Answer
from servecheck.reference.openai.blocking import MAX_AT_ONCE, BlockingClient
from servecheck.reference.openai.client import Client, Model, Unreachable, json_object
from servecheck.reference.openai.prompts import every_word, random_words
from servecheck.reference.openai.request import Prompt, Request
from servecheck.reference.openai.tokens import objects

NEUTRAL_SAMPLING: dict[str, tuple[float, ...]] = {
    "top_p": (1,),
    "top_k": (-1, 0),
    "min_p": (0,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "repeat_penalty": (1,),
}
"""For each sampling field, the values that switch it off in one engine or another."""
SHORT_QUESTIONS = ("Reply with only the word yes.", "Question: What is 2 + 2?\nAnswer:")
"""A trained model soon ends its reply to one of these."""
ENDING_TOKENS = 24
"""How long a reply may be in the search for one that the model ends by itself."""
TOP_K_PROMPTS, VARIED_DRAWS, TIED_DRAWS = 8, 9, 3
"""Of 16 draws, 9 must differ for a prompt to show `top_k`. With `top_k` 1, near-ties explain up to 3 different ones."""
PROBE_WORDS = 4
ROOM_STEP = 1.15
"""A context that the server does not state is measured to within this factor."""
CONTEXT_MEMBERS = ("max_model_len", "context_length", "max_context_length", "context_window")


class Support(StrEnum):
    """What a server does with a field. Only HONOURED is true in a condition."""

    HONOURED = "honoured"
    IGNORED = "ignored"
    REFUSED = "refused"
    UNKNOWN = "accepted, effect not seen"

    def __bool__(self) -> bool:
        return self is Support.HONOURED

    @classmethod
    def of(cls, answer: Answer, has_effect: object) -> "Support":
        if not answer.ok:
            return cls.REFUSED
        return cls.HONOURED if has_effect else cls.IGNORED


def _give_up(answer: Answer) -> None:
    raise Unreachable(f"{answer.url} does not answer a small request: {answer.error}")


class Discovery:
    def __init__(self, client: BlockingClient, on_no_answer: Callable[[Answer], object] = _give_up) -> None:
        """`on_no_answer` is called if a probe hangs or is cut off. If it returns, the probe counts as refused."""
        self.client, self._on_no_answer = client, on_no_answer
        self.completions, self.chat = Endpoint(self, chat=False), Endpoint(self, chat=True)

    def send_all(self, requests: Sequence[Request], *, neutral: bool = False) -> list[Answer]:
        """Sends probes. With `neutral`, every sampling field that a request leaves unset is switched off."""
        defaults = {each.chat: self.endpoint(each.chat).neutral_sampling for each in requests} if neutral else None
        answers = self.client.send_all(requests, defaults)
        if lost := next((each for each in answers if each.is_lost), None):
            self._on_no_answer(lost)
        return answers

    def endpoint(self, chat: bool) -> "Endpoint":
        return self.chat if chat else self.completions

    @cached_property
    def preferred(self) -> "Endpoint":
        """Completions if the server has them, or else chat. Raises UsageError if neither answers."""
        if self.completions.exists or self.chat.exists:
            return self.completions if self.completions.exists else self.chat
        answer = self.chat.first_answer if self.completions.first_answer.status == HTTPStatus.NOT_FOUND else None
        answer = answer or self.completions.first_answer

        async def explain(client: Client) -> UsageError | None:
            doubt = f"{client.url} does not serve the model {self.client.model!r}"
            return client.misdirected(answer, answer.request.path, Model(self.client.model, {}, doubt))

        raise self.client.call(explain) or UsageError(f"{answer.url} refuses the simplest request: {answer.error}")

    @cached_property
    def models(self) -> dict[str, dict[str, Any]]:
        """The entries of `/v1/models` by name, in the server's order."""
        return self.client.call(lambda client: client.models())

    @property
    def listed(self) -> dict[str, Any]:
        """The entry of the model under test. Empty if it is not listed."""
        return self.models.get(self.client.model, {})

    @property
    def adapters(self) -> list[str]:
        """The models that are listed as adapters of the one under test."""
        model = self.client.model
        return [name for name, entry in self.models.items() if entry.get("parent") == model != name]

    @property
    def engine(self) -> str:
        """The engine's name where the model list gives it away, or else an empty string."""
        names = {"vllm": "vLLM", "sglang": "SGLang", "llamacpp": "llama.cpp", "library": "Ollama"}
        return names.get(str(self.listed.get("owned_by")), "")

    @cached_property
    def context(self) -> int | None:
        """How many tokens of prompt and reply the server says that it can hold. None if it does not say.

        Ollama says so only once the model is loaded, which any request brings about.
        """
        return next((size for size in self._stated_contexts() if type(size) is int and size > 0), None)

    def _stated_contexts(self) -> Iterator[Any]:
        yield from map(self.listed.get, CONTEXT_MEMBERS)
        if self.engine == "llama.cpp":
            settings = json_object(self.client.get("/props")).get("default_generation_settings")
            yield settings.get("n_ctx") if isinstance(settings, dict) else None
        if self.engine == "Ollama":
            loaded = objects(json_object(self.client.get("/api/ps")).get("models"))
            yield from (each.get("context_length") for each in loaded if each.get("name") == self.client.model)


class Endpoint:
    """What one of the two endpoints supports."""

    def __init__(self, server: Discovery, *, chat: bool) -> None:
        self._server, self.chat = server, chat
        self.name = "chat" if chat else "completions"
        self._accepted: dict[str, bool] = {}
        self._endings: list[Answer] = []
        self._searched_seconds = 0.0
        self._fits, self._tried, self._too_long = 0, 0, math.inf

    def request(self, prompt: Prompt | None = None, **fields: Any) -> Request:
        """A request in the form that this endpoint takes. Without a prompt, it gets a short new one."""
        fields = {"max_tokens": 2, "limit_field": self.limit_field, **fields}
        return Request(random_words(PROBE_WORDS) if prompt is None else prompt, self.chat, **fields)

    def probe(self, prompt: Prompt | None = None, **fields: Any) -> Answer:
        return self._server.send_all([self.request(prompt, **fields)])[0]

    @cached_property
    def first_answer(self) -> Answer:
        """The answer to the simplest request, with `max_completion_tokens` if the server refuses `max_tokens`."""
        request = Request(random_words(PROBE_WORDS), self.chat, max_tokens=2)
        [answer] = self._server.send_all([request])
        if answer.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
            [other] = self._server.send_all([request.but(limit_field="max_completion_tokens")])
            return other if other.ok else answer
        return answer

    @property
    def exists(self) -> bool:
        return self.first_answer.ok

    @property
    def limit_field(self) -> str:
        """`max_tokens`, or `max_completion_tokens` where the server refuses that."""
        return self.first_answer.request.limit_field

    def accepts(self, **members: Any) -> bool:
        """Whether a request with these members in its body is answered. That does not show that they are honoured."""
        if (key := repr(members)) not in self._accepted:
            self._accepted[key] = self.probe(max_tokens=1, stream="stream_options" in members, extra=members).ok
        return self._accepted[key]

    @cached_property
    def neutral_sampling(self) -> dict[str, float]:
        """The members that switch off every sampling default of the model, as far as the server accepts them."""
        usual = {name: values[0] for name, values in NEUTRAL_SAMPLING.items()}
        if self.accepts(**usual):
            return usual
        found = {}
        for name, values in NEUTRAL_SAMPLING.items():
            found[name] = next((value for value in values if self.accepts(**{name: value})), None)
        return {name: value for name, value in found.items() if value is not None}

    @cached_property
    def logprobs(self) -> int | None:
        """How many candidates the server reports with each token, up to 20. None if it gives no logprobs."""
        for count in (20, 5, 1, 0):
            if (answer := self.probe(logprobs=count, max_tokens=4)).ok:
                tokens = [token for token in answer.first.tokens if token.logprob is not None]
                return min(count, max(len(token.top) for token in tokens)) if tokens else None
        return None

    @cached_property
    def token_ids(self) -> Support:
        """Whether `return_token_ids` lists the generated ids."""
        answer = self.probe(token_ids=True)
        return Support.of(answer, answer.first.token_ids)

    @cached_property
    def id_prompts(self) -> Support:
        """Whether the prompt may be a list of token ids. The server may put a start token before it."""
        if self.chat:
            return Support.REFUSED
        ids = list(range(100, 124))
        answer = self.probe(ids, max_tokens=1)
        # A server that reads the list as text, or as many prompts, counts many more tokens or gives more choices.
        is_read_as_ids = len(answer.choices) == 1 and (not answer.usage or answer.usage.prompt_tokens < 2 * len(ids))
        return Support.of(answer, is_read_as_ids)

    @cached_property
    def prompt_scores(self) -> Support:
        """Whether `echo` with `logprobs` gives the logprob of each token of the prompt."""
        if self.chat:
            return Support.REFUSED
        answer = self.probe(random_words(8), echo=True, logprobs=1, max_tokens=1)
        return Support.of(answer, sum(token.logprob is not None for token in answer.first.tokens) > 4)

    @cached_property
    def choices(self) -> Support:
        """Whether `n` gives several choices. It is tried with sampling, since vLLM refuses it for greedy requests."""
        answer = self.probe(n=2, temperature=1)
        return Support.of(answer, any(len(objects(each.get("choices"))) > 1 for each in answer.objects))

    @cached_property
    def top_k(self) -> Support:
        """Whether `top_k` narrows the draws at all. Whether it does so exactly is for the suite to judge."""
        if not self.accepts(top_k=1):
            return Support.REFUSED

        def different_draws(request: Request) -> int:
            return len({answer.text for answer in self._server.send_all([request] * MAX_AT_ONCE, neutral=True)})

        for _ in range(TOP_K_PROMPTS):
            request = self.request(max_tokens=1, temperature=2)
            if different_draws(request) >= VARIED_DRAWS:
                return Support.HONOURED if different_draws(request.but(top_k=1)) <= TIED_DRAWS else Support.IGNORED
        return Support.UNKNOWN

    @cached_property
    def ignore_eos(self) -> Support:
        return self._passes_the_end(lambda length: {"ignore_eos": True})

    @cached_property
    def min_tokens(self) -> Support:
        return self._passes_the_end(lambda length: {"min_tokens": length})

    def _passes_the_end(self, members: Callable[[int], dict[str, Any]]) -> Support:
        """Whether these members make a reply go on past the point where the model would end it."""
        if not self.accepts(**members(1)):
            return Support.REFUSED
        if not (endings := self.natural_endings(1, seconds=2)):
            return Support.UNKNOWN
        plain = endings[0].request
        length = (endings[0].usage.completion_tokens if endings[0].usage else ENDING_TOKENS) + 3
        [answer] = self._server.send_all([plain.but(max_tokens=length, extra=members(length))])
        if answer.first.finish_reason != LENGTH:
            return Support.of(answer, False)
        # On a noisy server the reply may have gone on by chance, so the two requests are compared once more.
        [again] = self._server.send_all([plain])
        [answer] = self._server.send_all([answer.request])
        if answer.first.finish_reason != LENGTH:
            return Support.of(answer, False)
        return Support.HONOURED if again.first.finish_reason == STOP else Support.UNKNOWN

    def natural_endings(self, count: int, seconds: float) -> list[Answer]:
        """Up to `count` greedy texts that the model ends by itself. All searches together last about `seconds`."""
        while len(self._endings) < count and self._searched_seconds < seconds:
            started = perf_counter()
            if self._searched_seconds:
                client = self._server.client
                affordable = (seconds - self._searched_seconds) / (ENDING_TOKENS * client.seconds_per_token)
                prompts = [random_words(PROBE_WORDS) for _ in range(min(MAX_AT_ONCE, math.ceil(affordable)))]
            else:
                prompts = list(SHORT_QUESTIONS)
            requests = [self.request(prompt, max_tokens=ENDING_TOKENS) for prompt in prompts]
            for answer in self._server.send_all(requests):
                # Sent again alone, since neighbours and a cold cache change the rounding.
                if _ends_early(answer) and _ends_early(again := self._server.send_all([answer.request])[0]):
                    self._endings.append(again)
            self._searched_seconds += perf_counter() - started
        return self._endings[:count]

    @cached_property
    def prompt_size(self) -> tuple[float, float]:
        """The tokens that the server adds to every prompt, and the tokens for each of `random_words`' words."""
        prompt = every_word()
        short, long = self.first_answer.usage, self.probe(prompt, max_tokens=1).usage
        if not (short and long and long.prompt_tokens > short.prompt_tokens):
            return 0, 1
        per_word = max(1, (long.prompt_tokens - short.prompt_tokens) / (len(prompt.split()) - PROBE_WORDS))
        return max(0, short.prompt_tokens - PROBE_WORDS * per_word), per_word

    def words_for(self, tokens: int) -> int:
        """How many of `random_words`' words make a prompt of about so many tokens."""
        overhead, per_word = self.prompt_size
        return max(1, int((tokens - overhead) / per_word))

    @property
    def known_room(self) -> int:
        """How many tokens the server is known to hold so far. This sends no prompt."""
        return self._server.context or self._fits

    def room(self, wanted: int) -> int:
        """`wanted`, or fewer if the server cannot hold so many tokens of prompt and reply.

        Where the server does not state its context, prompts of that size and less are sent until one is read whole.
        """
        if self.exists and (context := self._server.context):
            return min(wanted, context)
        while self._tried < (size := int(min(wanted, self._too_long / ROOM_STEP))):
            answer = self.probe(random_words(self.words_for(size)), max_tokens=1)
            read = answer.usage.prompt_tokens if answer.usage else size
            if answer.ok and read * ROOM_STEP > size:
                self._fits, self._tried = max(self._fits, min(size, read)), size
            elif size < ENDING_TOKENS:
                raise UsageError(f"{answer.url} does not take a prompt of even {size} tokens: {answer.error}")
            else:
                # A server that shortens the prompt shows how much it holds, which saves the steps between.
                self._too_long = min(size, max(read, size / 2) * ROOM_STEP)
        return min(wanted, self._fits)


def _ends_early(answer: Answer) -> bool:
    """The count decides if there is one, since a faulty server may give an end token the finish reason `length`."""
    is_short = answer.usage.completion_tokens < ENDING_TOKENS if answer.usage else answer.first.finish_reason == STOP
    return answer.ok and bool(answer.text) and is_short
