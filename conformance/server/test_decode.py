"""A server scores a generated token as it does when the same tokens come as a prompt."""

from servecheck.conformance.cases import not_applicable, rule
from servecheck.conformance.server.comparison import both_endpoints
from servecheck.conformance.server.draws.experiment import LEAST_CANDIDATES, Experiment
from servecheck.conformance.server.draws.judge import GREEDY
from servecheck.conformance.server.draws.variety import require_rare, variety
from servecheck.conformance.server.routes.agreement import Agreement
from servecheck.conformance.server.routes.diagnosis import require_agreement
from servecheck.conformance.server.routes.history import Check, History, Words, rescore
from servecheck.conformance.server.routes.trial import WINDOW
from servecheck.conformance.server.session import ServerSession
from servecheck.reference.openai.answer import Answer

AS_PROMPT = rule("server.decode.as-prompt")
EDGES = 16, 32, 64, 128, 256, 512, 1024
"""Blocks, chunks and kernel tiles usually end at a power of two."""


def decoding(server: ServerSession, *, as_text: bool = False) -> tuple[Agreement, float]:
    """The case's experiments, and the temperature for most of their replies.

    Sampled replies repeat themselves less than greedy ones, and have more speculative drafts rejected.
    """
    agreement = Agreement(server, as_text=True) if as_text else Agreement(server, chat=False)
    if not agreement.form.can_continue:
        not_applicable("a reply cannot be sent back as a prompt without a template, and without ids or logprobs")
    return agreement, 1 if agreement.form.has_logprobs else 0


@rule(GREEDY)
@both_endpoints
def test_greedy_decoding(server: ServerSession, chat: bool) -> None:
    """This comes first, since every comparison of two routes relies on it."""
    agreement = Agreement(server, chat)
    if agreement.form.has_logprobs and (agreement.form.endpoint.logprobs or 0) >= LEAST_CANDIDATES:
        experiment = Experiment(server, chat)
        experiment.run(190, experiment.each_with([{"temperature": 0}]))
        experiment.run(60, lambda _: [experiment.request(temperature=0, max_tokens=30)])
        return

    def trial() -> list[Answer]:
        request = agreement.form.endpoint.request(server.words(4), max_tokens=WINDOW)
        answers = [server.ask(request) for _ in range(3)]
        return answers if variety(answers) == len(answers) else []

    expected = "the same text for the same request at temperature 0, but for a near-tie"
    require_rare(server, trial, 0.3, GREEDY, expected, "three different texts")


@AS_PROMPT
def test_decoding_every_short_length(server: ServerSession) -> None:
    """From a prompt of one token on, which meets every block size and chunk size up to the reply's length."""
    agreement, temperature = decoding(server)
    tokens = 70 if agreement.is_thorough else 35
    sampled = rescore("a", Words("a", 1), tokens=tokens, at=range(1, tokens), temperature=temperature)
    greedy = rescore("a", Words("a", 2), tokens=18, at=range(1, 18))
    require_agreement(agreement, [(sampled,), (greedy,)])


@AS_PROMPT
def test_decoding_across_an_edge(server: ServerSession) -> None:
    """The reply runs across a power-of-two position. It is compared just before that position, at it, and after it."""
    agreement, temperature = decoding(server)

    def crossing(edge: int) -> History:
        positions = range(2, 5) if edge > 256 else range(1, 6)
        return (rescore("a", Words("a", edge - 2), tokens=7, at=positions, temperature=temperature),)

    require_agreement(agreement, map(crossing, (256, 100, 128, 512, 1024)))


@AS_PROMPT
def test_decoding_after_a_prompt_at_an_edge(server: ServerSession) -> None:
    agreement, _ = decoding(server)
    lengths = [edge + beyond for edge in EDGES[:-2] for beyond in (0, 1)] + [15, 513]
    calls = [rescore("a", Words("a", length), tokens=4, at=(1, 3)) for length in lengths]
    if agreement.is_thorough:
        calls.append(rescore("a", Words("a", agreement.room - 4), tokens=4, at=[3]))
    require_agreement(agreement, ((call,) for call in calls))


@AS_PROMPT
def test_decoding_a_long_reply(server: ServerSession) -> None:
    agreement, temperature = decoding(server)
    tokens = min(300 if agreement.is_thorough else 140, agreement.room - 8)
    positions = [*(at for edge in EDGES[2:] for at in (edge - 7, edge + 2) if at < tokens), tokens - 1]
    sampled = rescore("a", Words("a", 8), tokens=tokens, at=positions, temperature=temperature)
    require_agreement(agreement, [(sampled,), (rescore("a", Words("a", 8), tokens=48, at=range(5, 48, 6)),)])


@AS_PROMPT
def test_decoding_with_other_settings(server: ServerSession) -> None:
    agreement, temperature = decoding(server)
    call = rescore("a", Words("a", 10), tokens=12, at=(1, 2, 4, 7, 11))
    variants = [
        call.with_settings(stream=True),
        call.with_settings(adapter=True),
        call.with_settings(salt="own"),
        call.with_settings(min_tokens=8, stop=["no such text"]),
        call.with_settings(temperature=temperature, seed=1, stream=True),
    ]
    require_agreement(agreement, ((each,) for each in variants))


@AS_PROMPT
def test_decoding_text(server: ServerSession) -> None:
    """The other cases send token ids where the server takes them."""
    agreement, _ = decoding(server, as_text=True)
    if not agreement.form.has_logprobs:
        not_applicable("without logprobs, the tokens of a text are unknown")
    require_agreement(agreement, ((rescore("a", Words("a", size), tokens=5, at=range(5)),) for size in (2, 5, 14, 30)))


@rule("server.decode.echo")
def test_echo_scores_a_reply_as_decoding_did(server: ServerSession) -> None:
    if not server.endpoint(chat=False).prompt_scores:
        not_applicable("echo gives no logprobs for the prompt")
    agreement, temperature = decoding(server)
    calls = (
        rescore("a", Words("a", length), tokens=tokens, at=(), temperature=temperature).but(check=Check.ECHO)
        for length, tokens in ((2, 36), (120, 16), (250, 16), (506, 12))
    )
    require_agreement(agreement, ((call,) for call in calls))
