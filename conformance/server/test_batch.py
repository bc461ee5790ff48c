"""A server answers a request among others as it does alone."""

from collections.abc import Iterator
from typing import Any

from servecheck.conformance.cases import not_applicable, rule
from servecheck.conformance.server.comparison import both_endpoints
from servecheck.conformance.server.routes.agreement import Agreement
from servecheck.conformance.server.routes.coin_toss import OTHER, require_no_effect
from servecheck.conformance.server.routes.diagnosis import require_agreement
from servecheck.conformance.server.routes.history import Call, History, Words, again, check, rescore, send
from servecheck.conformance.server.session import ServerSession

NEIGHBOURS = rule("server.batch.neighbours")
AT_ONCE = 16
UNUSUAL_SETTINGS: list[dict[str, Any]] = [
    {"temperature": 2, "top_p": 0.9, "seed": 1, "logprobs": 2, "ignore_eos": False},
    {"temperature": 2, "top_k": 50, "logprobs": None, "min_tokens": 8},
    {"extra": {"frequency_penalty": -2, "presence_penalty": -2}, "logprobs": 20},
    {"temperature": 1, "n": 3},
]


def outlasting(agreement: Agreement) -> int:
    """Enough tokens for a reply to go on until a request that joins it has ended. A fast server needs more."""
    return 28 if agreement.setup.share(agreement.setup.main) >= 0.5 else 12


def crowd(width: int, checked: int, length: int = 6, tokens: int = 12, **settings: Any) -> History:
    """Requests of different lengths at once, of which about `checked` are checked, the last among them."""
    calls = []
    for at in range(width):
        kind = check if (width - 1 - at) % max(1, width // checked) == 0 else send
        prompt = Words(f"{at}", length + at * 7 % 23)
        calls.append(kind(f"{at}", prompt, tokens=tokens + at * 5 % 7, **settings).together)
    return tuple(calls)


@NEIGHBOURS
@both_endpoints
def test_beside_one_neighbour(server: ServerSession, chat: bool) -> None:
    """The checked request joins a neighbour that is decoding, or is joined by one, for pairs of lengths."""
    agreement = Agreement(server, chat)
    tokens = outlasting(agreement)

    def histories() -> Iterator[History]:
        for own, other in (8, 40), (40, 8), (14, 14), (1, 20), (12, 300), (300, 12), (1100, 12):
            mine, neighbour = check("mine", Words("a", own), tokens=8), send("neighbour", Words("b", other), tokens=4)
            yield neighbour.but(tokens=tokens + own // 50), mine.meanwhile
            if own < 1000:
                yield mine.but(tokens=tokens * 2 // 3), neighbour.meanwhile

    require_agreement(agreement, histories())


@NEIGHBOURS
@both_endpoints
def test_many_requests_at_once(server: ServerSession, chat: bool) -> None:
    agreement = Agreement(server, chat)
    same_length = tuple(check(f"{at}", Words(f"{at}", 13), tokens=8).together for at in range(4))
    same_prompt = tuple(check(f"{at}", Words("a", 13), tokens=8).together for at in range(3))
    widest = crowd(AT_ONCE, AT_ONCE if agreement.is_thorough else 3, tokens=14 if agreement.is_thorough else 6)
    require_agreement(agreement, [widest, crowd(3, 3), crowd(9, 3), same_length, same_prompt, crowd(20, 3, tokens=4)])


@NEIGHBOURS
@both_endpoints
def test_prompts_that_share_a_step(server: ServerSession, chat: bool) -> None:
    """Their chunks are cut at other places than when each is alone."""
    agreement = Agreement(server, chat)

    def at_once(*lengths: int) -> History:
        return tuple(check(f"{at}", Words(f"{at}", length)).together for at, length in enumerate(lengths))

    # While the server computes a long prompt, the short ones behind it pile up and are then admitted together.
    piled_up = send("long", Words("long", 500)), *at_once(5, 17, 30, 1, 64)
    decoding = send("decoding", Words("decoding", 8), tokens=outlasting(agreement)), *at_once(200, 100)
    histories = [piled_up, at_once(300, 270), at_once(150, 150, 150), (decoding[0], decoding[1].meanwhile, decoding[2])]
    require_agreement(agreement, histories)


@NEIGHBOURS
@both_endpoints
def test_hits_among_neighbours(server: ServerSession, chat: bool) -> None:
    agreement, shared = Agreement(server, chat), Words("shared", max(32, min(server.cache.block_size or 0, 256)))
    first, neighbour = (
        send("first", shared, Words("old", 2)),
        send("neighbour", Words("b", 20), tokens=outlasting(agreement)),
    )
    hits = [check(f"hit {at}", shared, Words(f"hit {at}", 1 + 3 * at), tokens=8).together for at in range(3)]
    histories = [
        (first, neighbour, hits[1].meanwhile, send("cold", Words("c", 30), tokens=4).together),
        (first, hits[0].but(start=first.start), *hits[1:]),
        (first, send("long", Words("long", 400)), hits[2]),
        (first, neighbour, *(call.but(tokens=16) for call in crowd(10, 1)), *hits[:2]),
    ]
    require_agreement(agreement, histories)


@NEIGHBOURS
@both_endpoints
def test_the_words_of_a_neighbour_have_no_effect(server: ServerSession, chat: bool) -> None:
    agreement = Agreement(server, chat)
    mine = check("mine", Words("a", 6), tokens=6)
    neighbour = send("neighbour", Words(OTHER, 30), tokens=outlasting(agreement))
    histories = [(neighbour, mine.meanwhile), (mine.but(tokens=16), neighbour.but(tokens=16).meanwhile)]
    require_no_effect(agreement, histories, "the words of a request that runs at the same time")


@rule("server.batch.settings")
@both_endpoints
def test_neighbours_with_other_settings(server: ServerSession, chat: bool) -> None:
    agreement = Agreement(server, chat)
    tokens = outlasting(agreement)
    alone, neighbour = send("mine", Words("a", 10), tokens=12), send("neighbour", Words("b", 10), tokens=tokens)

    def around(mine: Call, other: Call) -> History:
        """One such neighbour comes before the checked request in the batch, and one after it."""
        return other, mine.meanwhile, other.but(name="newcomer", tokens=12).meanwhile

    def histories() -> Iterator[History]:
        mine = check("mine", *alone.prompt, tokens=12)
        for settings in UNUSUAL_SETTINGS:
            yield around(mine, neighbour.with_settings(**settings))
        yield alone, *around(again(alone), neighbour.with_settings(stop_from="mine"))
        stopping = alone.but(name="stopping").with_settings(stop_from="mine")
        yield alone, stopping, *around(again(stopping), neighbour)
        yield mine, send("short", Words("b", 10), tokens=2).meanwhile
        yield around(rescore("mine", *alone.prompt, tokens=8, at=(0, 3, 7), temperature=1), neighbour)

    require_agreement(agreement, histories())


@rule("server.batch.choices")
@both_endpoints
def test_each_choice_of_a_request(server: ServerSession, chat: bool) -> None:
    """The choices share their prompt's blocks, and each must then go on from its own tokens."""
    if not server.endpoint(chat).choices:
        not_applicable("the server has no n")
    agreement = Agreement(server, chat)
    if not agreement.form.has_logprobs:
        not_applicable("without logprobs, a sampled choice cannot be compared")
    calls = (
        rescore("choices", Words("a", length), tokens=10, at=(0, 2, 9), n=n, temperature=1, stream=stream)
        for length, n, stream in ((10, 3, False), (21, 2, True), (32, 2, False))
    )
    require_agreement(agreement, ((call,) for call in calls))


@rule("server.batch.reused-slot")
@both_endpoints
def test_after_another_request(server: ServerSession, chat: bool) -> None:
    agreement = Agreement(server, chat)
    alone, earlier = send("mine", Words("a", 5), tokens=8), send("earlier", Words("b", 60), tokens=10)
    predecessors = [
        (earlier,),
        (earlier.but(prompt=(Words("b", 300),), tokens=2),),
        (earlier.with_settings(cancel_after_events=2).but(tokens=30),),
        (earlier.with_settings(stop_from="mine"),),
        (earlier.with_settings(adapter=True),),
        *((earlier.with_settings(**settings),) for settings in UNUSUAL_SETTINGS),
    ]
    require_agreement(agreement, ((alone, *calls, again(alone)) for calls in predecessors))


@rule("server.batch.reused-slot")
@both_endpoints
def test_the_words_of_an_earlier_request_have_no_effect(server: ServerSession, chat: bool) -> None:
    histories = (
        (send("earlier", Words(OTHER, earlier), tokens=4), check("mine", Words("a", own), tokens=6))
        for earlier, own in ((60, 5), (8, 3), (40, 17))
    )
    require_no_effect(Agreement(server, chat), histories, "the words of an earlier request")


@rule("server.batch.cancel", "server.stream.answered")
@both_endpoints
def test_beside_a_cancelled_request(server: ServerSession, chat: bool) -> None:
    agreement = Agreement(server, chat)
    tokens = outlasting(agreement)
    cancelled = send("cancelled", Words("gone", 20), tokens=2 * tokens, cancel_after_events=6)
    mine, other = (check(name, Words(name, length), tokens=tokens * 3 // 4) for name, length in (("a", 9), ("b", 14)))
    newcomer = check("newcomer", Words("new", 7), tokens=6, delay=0.03).together
    long = send("cancelled", Words("gone", min(700, agreement.room // 2)), tokens=4, cancel_in_prefill=0.4)
    histories = [
        (mine, cancelled.together, other.together, newcomer),
        (cancelled, mine.meanwhile, other.together),
        (mine, cancelled.with_settings(cancel_after_events=1).meanwhile, newcomer),
        (mine, long.meanwhile, newcomer),
        (cancelled.with_settings(n=2, temperature=1), mine.meanwhile),
    ]
    require_agreement(agreement, histories)


@rule("server.batch.preemption")
def test_more_tokens_at_once_than_the_pool_holds(server: ServerSession) -> None:
    """The replies grow until the newest requests lose their blocks, if the pool holds up to 4,096 or 16,384 tokens."""
    agreement = Agreement(server)

    def pressure(length: int, tokens: int, checked: dict[int, Call]) -> History:
        others = (send(f"{at}", Words(f"{at}", length), tokens=tokens, logprobs=None) for at in range(AT_ONCE))
        return tuple(checked.get(at, call).together for at, call in enumerate(others))

    length, tokens = (min(240, agreement.room // 8), 48) if agreement.is_thorough else (agreement.room // 32, 12)
    # Which requests are preempted depends on the size of the pool and on the order in which they arrive.
    checked = range(1, AT_ONCE) if agreement.is_thorough else (15,)
    histories = [
        pressure(length, tokens, {at: check(f"{at}", Words(f"{at}", length), tokens=tokens) for at in checked})
    ]
    if agreement.is_thorough:
        last = {15: rescore("15", Words("15", 1010), tokens=80, at=(4, 40, 79))}
        histories.append(pressure(1010, 80, last))
    require_agreement(agreement, histories)


@rule("server.batch.adapters")
@both_endpoints
def test_beside_requests_for_another_model(server: ServerSession, chat: bool) -> None:
    server.endpoint(chat)
    if not server.discovery.adapters:
        not_applicable("the server lists no adapter of this model")
    agreement = Agreement(server, chat)
    first, second = (
        check("first", Words("a", 10), tokens=outlasting(agreement)),
        check("second", Words("b", 20), tokens=6),
    )

    def alternating(calls: History) -> History:
        return tuple(call.with_settings(adapter=True) if at % 2 else call for at, call in enumerate(calls))

    histories = [
        (first.with_settings(adapter=True), second.meanwhile),
        (first, second.with_settings(adapter=True).meanwhile),
        alternating(crowd(4, 4)),
        alternating(crowd(12, 4)),
        alternating((send("long", Words("long", 400)), *crowd(3, 3, tokens=2))),
        crowd(3, 3, adapter=True),
    ]
    require_agreement(agreement, histories)
