"""A server draws from the distribution that it reports, as temperature, top_k and top_p shape it."""

from collections.abc import Callable
from functools import partial

from servecheck.conformance.cases import not_applicable, rule
from servecheck.conformance.server.comparison import both_endpoints
from servecheck.conformance.server.draws.experiment import Experiment
from servecheck.conformance.server.draws.judge import DISTRIBUTION, INDEPENDENT, REPORTED, TEMPERATURE, TOP_K, TOP_P
from servecheck.conformance.server.draws.variety import replies, require_rare, same_texts, variety
from servecheck.conformance.server.routes.agreement import Agreement
from servecheck.conformance.server.routes.setup import setup_of
from servecheck.conformance.server.session import ServerSession
from servecheck.reference.openai.answer import Answer
from servecheck.reference.openai.discovery import Endpoint, Support
from servecheck.reference.openai.request import Request

SEED = "server.sampling.seed"


def needs_top_k(server: ServerSession, endpoint: Endpoint) -> None:
    """A `top_k` that works on one endpoint has to work on the other, unless it is refused there."""
    if endpoint.top_k is Support.REFUSED or not any(form.endpoint.top_k for form in setup_of(server).forms.values()):
        not_applicable(f"top_k is {endpoint.top_k}")


def without_logprobs(server: ServerSession) -> Endpoint:
    if setup_of(server).main.has_logprobs:
        not_applicable("the server's logprobs allow a sharper test")
    return server.endpoint()


@rule(TEMPERATURE)
@both_endpoints
def test_a_high_temperature_gives_variety(server: ServerSession, chat: bool) -> None:
    endpoint = server.endpoint(chat)

    def trial() -> list[Answer]:
        request = endpoint.request(server.words(4), temperature=1.5)
        return same_texts(server, [request.but(temperature=0), request], alone=True)

    expected = "another text in B, at temperature 1.5, than the greedy one in A"
    require_rare(server, trial, 0.3, TEMPERATURE, expected, "the same text")


@rule(INDEPENDENT)
@both_endpoints
def test_replies_to_one_prompt_differ(server: ServerSession, chat: bool) -> None:
    endpoint = server.endpoint(chat)
    server.case.rests_on(TEMPERATURE)
    kinds: dict[str, Callable[[Request, int], list[Request]]] = {"two requests without a seed": lambda r, _: [r, r]}
    if endpoint.accepts(seed=1):
        kinds["two requests with different seeds"] = lambda r, seed: [r.but(seed=seed), r.but(seed=seed + (1 << 16))]
    if endpoint.choices:
        kinds["the choices of one request"] = lambda r, _: [r.but(n=3)]
    if endpoint.choices and endpoint.accepts(seed=1):
        kinds["the choices of one seeded request"] = lambda r, seed: [r.but(n=3, seed=seed)]

    def trial(kind: str) -> list[Answer]:
        request = endpoint.request(server.words(4), temperature=1.8)
        return same_texts(server, kinds[kind](request, server.fresh.getrandbits(30)))

    for kind in kinds:
        require_rare(server, partial(trial, kind), 0.3, INDEPENDENT, f"different texts for {kind}", "the same text")


@rule(DISTRIBUTION, REPORTED, INDEPENDENT)
@both_endpoints
def test_draws_follow_the_logprobs(server: ServerSession, chat: bool) -> None:
    experiment = Experiment(server, chat)
    experiment.run(1920, experiment.each_with([{"max_tokens": 24}]))
    experiment.require_randomness()


@rule(TEMPERATURE)
@both_endpoints
def test_draws_at_other_temperatures(server: ServerSession, chat: bool) -> None:
    experiment = Experiment(server, chat)
    for temperature, budget in (0.5, 570), (1.6, 380), (0.15, 190):
        experiment.run(budget, experiment.each_with([{"temperature": temperature}]))
    experiment.require_randomness()


@rule(TOP_K)
@both_endpoints
def test_draws_with_top_k(server: ServerSession, chat: bool) -> None:
    experiment = Experiment(server, chat)
    needs_top_k(server, experiment.endpoint)
    for settings in {"top_k": 2}, {"top_k": 5, "temperature": 1.6}:
        experiment.run(380, experiment.each_with([settings]))
    experiment.run(190, experiment.each_with([{"top_k": 1, "temperature": 1.6}, {"top_k": 12, "temperature": 2}]))
    experiment.run(190, experiment.each_with([{"top_k": 4, "temperature": 0.5}]))
    experiment.require_randomness()


@rule(TOP_P)
@both_endpoints
def test_draws_with_top_p(server: ServerSession, chat: bool) -> None:
    experiment = Experiment(server, chat)
    for settings in {"top_p": 0.5}, {"top_p": 0.85}, {"top_p": 0.97, "temperature": 0.5}:
        experiment.run(380, experiment.each_with([settings]))
    experiment.run(190, experiment.each_with([{"top_p": 0.9, "temperature": 2}]))
    experiment.run(190, experiment.each_with([{"top_p": 0.05}, {"top_p": 0.05, "temperature": 0.7}]))
    if experiment.endpoint.top_k:
        experiment.run(380, experiment.each_with([{"top_p": 0.6, "top_k": 10}, {"top_p": 0.95, "top_k": 3}]))


@rule(DISTRIBUTION)
@both_endpoints
def test_frequencies_at_later_positions(server: ServerSession, chat: bool) -> None:
    """Many short replies to one prompt, from few candidates, so that each context comes often.

    Speculation with a wrong acceptance rule favours the drafter's tokens. Its logprobs look right, and over different
    contexts its errors may cancel, but within one context they add up.
    """
    experiment, prompts = Experiment(server, chat), dict[int, str]()
    endpoint = experiment.endpoint

    def requests(number: int) -> list[Request]:
        prompt = prompts.setdefault(number // 3, server.words(4))
        narrow = {"top_k": 2 + number // 3 % 2} if endpoint.top_k else {"temperature": 0.6}
        request = experiment.request(prompt, max_tokens=5, **narrow)
        return [request.but(n=4)] * 4 if endpoint.choices and number % 3 else [request] * 16

    experiment.run(1920, requests)
    experiment.require_randomness()


@rule(DISTRIBUTION)
@both_endpoints
def test_draws_among_other_settings(server: ServerSession, chat: bool) -> None:
    """In one batch, each request has to be sampled with its own settings."""
    experiment = Experiment(server, chat)
    settings: list[dict[str, float]] = [
        {"temperature": 0},
        {},
        {"top_p": 0.4},
        {"temperature": 0.4},
        {"temperature": 2},
    ]
    if experiment.endpoint.top_k:
        settings += [{"top_k": 2}, {"top_k": 8, "temperature": 1.5}]
    experiment.run(1150, experiment.each_with(settings))
    experiment.require_randomness()


@rule(DISTRIBUTION)
def test_draws_alone_and_in_long_replies(server: ServerSession) -> None:
    """An engine may speculate only while its batch is small, and may take another path for a single sequence."""
    experiment = Experiment(server, setup_of(server).main.chat)
    narrow = {"top_k": 3} if experiment.endpoint.top_k else {"temperature": 0.7}
    experiment.run(300, lambda number: [experiment.request(max_tokens=100, **(narrow if number % 2 else {}))])
    experiment.require_randomness()


@rule(DISTRIBUTION)
def test_no_hidden_limit_on_the_candidates(server: ServerSession) -> None:
    """With `top_k` switched off, a very high temperature reaches more tokens than the usual defaults of 40 and 50."""
    endpoint, draws, most_hidden = server.endpoint(), 144, 56
    if not endpoint.top_k or not endpoint.accepts(temperature=10):
        not_applicable("top_k cannot be switched off, or the server refuses a temperature of 10")
    server.case.rests_on(TEMPERATURE, INDEPENDENT)
    n = 4 if endpoint.choices else 1

    def trial() -> list[Answer]:
        request, texts = endpoint.request(server.words(2), max_tokens=1, temperature=10, n=n), set[str]()
        for _ in range(3):
            answers = replies(server, request, draws // 3 // n)
            texts.update(choice.reasoning + choice.text for answer in answers for choice in answer.choices)
            if len(texts) > most_hidden:
                return []
        return answers[:1]

    expected = f"more than {most_hidden} different tokens in {draws} draws at temperature 10"
    require_rare(server, trial, 0.05, DISTRIBUTION, expected, "no more than that")


@rule(TEMPERATURE)
def test_a_low_temperature_gives_little_variety(server: ServerSession) -> None:
    endpoint = without_logprobs(server)

    def trial() -> list[Answer]:
        answers = replies(server, endpoint.request(server.words(4), max_tokens=2, temperature=0.01), 8)
        return answers if variety(answers) > 4 else []

    require_rare(server, trial, 0.2, TEMPERATURE, "nearly always one text at temperature 0.01", "over 4 texts in 8")


@rule(TOP_K)
def test_top_k_limits_the_variety(server: ServerSession) -> None:
    """Rounding may swap the second and third candidates from one request to the next, but only for some prompts."""
    needs_top_k(server, endpoint := without_logprobs(server))

    def trial() -> list[Answer]:
        answers = replies(server, endpoint.request(server.words(4), max_tokens=1, temperature=2, top_k=2), 16)
        return list({answer.text: answer for answer in answers}.values()) if variety(answers) > 2 else []

    require_rare(server, trial, 0.5, TOP_K, "at most 2 different first tokens with top_k 2", "more")


@rule(TOP_P)
def test_top_p_limits_the_variety(server: ServerSession) -> None:
    endpoint = without_logprobs(server)

    def trial() -> list[Answer]:
        answers = replies(server, endpoint.request(server.words(4), max_tokens=2, temperature=1.5, top_p=1e-5), 8)
        return answers if variety(answers) > 4 else []

    require_rare(server, trial, 0.2, TOP_P, "nearly always one text with top_p 0.00001", "over 4 texts in 8")


@rule(SEED)
@both_endpoints
def test_a_seed_repeats_a_reply(server: ServerSession, chat: bool) -> None:
    agreement = Agreement(server, chat)
    endpoint, noise = agreement.form.endpoint, agreement.noise
    if not endpoint.accepts(seed=1):
        not_applicable("the server refuses seed")
    # Rounding changes a draw now and then, so a noisy server is held to the start of its reply only.
    tokens = 6 if noise.has_logprobs and noise.usual < 0.01 else 2
    for neighbours, seed in (0, 0), (2, server.fresh.getrandbits(30)):

        def trial(neighbours: int = neighbours, seed: int = seed) -> list[Answer]:
            request = endpoint.request(server.words(4), max_tokens=tokens, temperature=1.2, seed=seed)
            others = [request.but(prompt=server.words(4), seed=None) for _ in range(neighbours)]
            first, second = server.ask(request), server.ask_all([*others, request])[-1]
            return [first, second] if variety([first, second]) > 1 else []

        beside = ", also beside other requests" if neighbours else ""
        require_rare(server, trial, 0.5, SEED, f"the same text for the same seed{beside}", "another text")
