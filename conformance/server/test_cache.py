"""A server answers after a hit as it does cold, reads the whole prompt, and shares nothing across salts or models."""

from collections.abc import Iterable, Iterator
from typing import Any

from servecheck.conformance.cases import not_applicable, rule, undecided
from servecheck.conformance.server.comparison import both_endpoints
from servecheck.conformance.server.routes.agreement import Agreement
from servecheck.conformance.server.routes.coin_toss import OTHER, require_no_effect
from servecheck.conformance.server.routes.diagnosis import Diagnosis, require_agreement
from servecheck.conformance.server.routes.history import (
    Call,
    History,
    Part,
    Reply,
    Turn,
    Words,
    again,
    check,
    rescore,
    send,
)
from servecheck.conformance.server.routes.reading import require_every_part_read, require_other_answers
from servecheck.conformance.server.session import ServerSession
from servecheck.reference.openai.answer import Answer

HIT, PREFIX_ONLY, IN_FLIGHT = (rule(f"server.cache.{name}") for name in ("hit", "prefix-only", "in-flight"))
FLOOD_TOKENS, FLOOD_PROMPT = 18_000, 500
"""A little more than a pool of 16,384 tokens holds, in prompts of this length."""


def block_of(server: ServerSession) -> int:
    """The size of a cached block. Caches of single tokens, and unknown ones, are tested as if it were 16."""
    return min(max(server.cache.block_size or 0, 16), 256)


def require_cached_agreement(agreement: Agreement, histories: Iterable[History]) -> None:
    """A server that reports no hit is tested all the same, since its report may be wrong."""
    require_agreement(agreement, histories)
    if agreement.server.cache.hits is False:
        not_applicable("the server has no prefix cache")


@rule("server.cache.whole-prompt")
@both_endpoints
def test_unrelated_prompts_get_other_answers(server: ServerSession, chat: bool) -> None:
    require_other_answers(Agreement(server, chat))


@rule("server.cache.whole-prompt")
@both_endpoints
def test_every_part_of_the_prompt_matters(server: ServerSession, chat: bool) -> None:
    agreement = Agreement(server, chat)
    server.case.rests_on("server.cache.whole-prompt")
    if not agreement.form.has_logprobs:
        not_applicable("without logprobs, a changed prompt may well get the same text")
    first = agreement.form.added_tokens if agreement.form.is_raw else 0
    require_every_part_read(agreement, 20, [range(at, at + 1) for at in (first, first + 1, 8, 15, 16, 18)])
    for length in (320, 1200) if agreement.is_thorough else (160,):
        quarter = min(length, agreement.room - 4) // 4
        require_every_part_read(agreement, 4 * quarter, [range(at * quarter, (at + 1) * quarter) for at in range(4)])


@rule("server.cache.reuse")
def test_a_repeated_prompt_hits(server: ServerSession) -> None:
    if server.cache.hits is None:
        not_applicable("the server reports no cached tokens")
    if not server.cache.hits:
        server.fail("server.cache.reuse", "cached tokens for a long prompt that is sent again", "0")


def fork(shared: int, suffix: int, tokens: int = 4, **settings: Any) -> History:
    prefix = Words("shared", shared)
    return send("first", prefix, Words("old", 3)), check("hit", prefix, Words("new", suffix), tokens=tokens, **settings)


@HIT
@both_endpoints
def test_the_same_prompt_again(server: ServerSession, chat: bool) -> None:
    agreement, block = Agreement(server, chat), block_of(server)
    lengths = dict.fromkeys([130, block, block + 1, block + 2, 2 * block - 1, 2 * block, 2 * block + 1, 2, 128, 257])
    firsts = (send("first", Words("a", length), tokens=4) for length in lengths)
    require_cached_agreement(agreement, ((first, again(first)) for first in firsts))


@HIT
@both_endpoints
def test_hits_that_end_near_the_edge_of_a_block(server: ServerSession, chat: bool) -> None:
    agreement, block = Agreement(server, chat), block_of(server)
    ends = [(2 * block + 1, 5), (block - 1, 3), (2 * block - 1, 2), (3 * block, 1), (64, 2), (129, 7), (256, 1)]
    one_block = [(block, suffix) for suffix in (1, 2, block - 1, block, block + 1, 40)]
    require_cached_agreement(agreement, (fork(*each) for each in ends + one_block))


@HIT
@both_endpoints
def test_long_hits_and_long_suffixes(server: ServerSession, chat: bool) -> None:
    agreement, block = Agreement(server, chat), block_of(server)
    histories = [fork(2 * block, 300), fork(block, 257), fork(256, 530), fork(300, 4), fork(1100, 4)]
    require_cached_agreement(agreement, [*histories, fork(block, 3, tokens=block + 20), fork(128, 4, tokens=12)])


@HIT
@both_endpoints
def test_a_cached_prefix_that_is_used_many_times(server: ServerSession, chat: bool) -> None:
    """A request that reuses a cached prefix must not alter it for later requests, or drop the cached text after it."""
    agreement, block = Agreement(server, chat), block_of(server)

    def histories() -> Iterator[History]:
        for length in 2 * block + 5, 2 * block, 2 * block + 1:
            long, prefix = send("long", Words("a", 3 * block + 2), tokens=4), Words("a", length)
            yield long, check("shorter", prefix, tokens=8), again(long)
            yield long, send("fork", prefix, Words("b", block), tokens=8), again(long)
        growing = [check(f"turn {turn}", Words("a", turn * (block + 3))) for turn in range(1, 6)]
        yield (*growing, check("first again", *growing[0].prompt))
        forks = [send(f"fork {at}", Words("a", block), Words(f"{at}", block + 2)) for at in range(9)]
        yield (*forks, check("early fork", *forks[1].prompt), check("last fork", *forks[-1].prompt))

    require_cached_agreement(agreement, histories())


@HIT
@both_endpoints
def test_hits_with_other_settings(server: ServerSession, chat: bool) -> None:
    agreement, prompt = Agreement(server, chat), Words("a", 2 * block_of(server) + 3)
    first, hit = send("first", prompt, tokens=2), check("hit", prompt, tokens=6)
    histories = [
        (first.with_settings(temperature=1.5, logprobs=None), hit),
        (first, hit.with_settings(stream=True)),
        (first.with_settings(n=3, temperature=1), hit),
        (first, rescore("hit", prompt, tokens=4, at=(0, 3), n=2, temperature=1)),
        (first.with_settings(salt="own"), hit.with_settings(salt="own")),
        (first.with_settings(adapter=True), hit.with_settings(adapter=True)),
    ]
    require_cached_agreement(agreement, histories)


@HIT
@both_endpoints
def test_a_hit_on_its_own_reply(server: ServerSession, chat: bool) -> None:
    """Reuse a reply as a prompt. Its last token has no KV cache entry, and its blocks have held rejected drafts."""
    agreement, block = Agreement(server, chat), block_of(server)

    def conversation(total: int, tokens: int, dropped: int = 0, **settings: Any) -> History:
        question = Words("question", total - tokens)
        turns = question, Turn("assistant"), Reply("first", dropped), Turn("user"), Words("next", 2)
        return send("first", question, tokens=tokens, **settings), check("next turn", *turns)

    histories = [
        conversation(2 * block + 4, 24),
        conversation(block, 8),
        conversation(block + 1, 12, temperature=1),
        conversation(2 * block - 1, 9),
        conversation(2 * block, 20, temperature=1),
        conversation(2 * block, 1),
        conversation(128, 6),
        conversation(3 * block + 2, 44, temperature=1),
        conversation(2 * block + 1, 12, dropped=2),
        conversation(2 * block + 8, 24, stop=[" t", " s"], temperature=1),
        conversation(2 * block + 20, 32, cancel_after_events=14),
    ]
    require_cached_agreement(agreement, histories)


def twins(first: tuple[Part, ...], second: tuple[Part, ...]) -> History:
    return send("twin", *first, tokens=4), check("near miss", *second).but(twin="twin")


@PREFIX_ONLY
@both_endpoints
def test_a_prompt_that_differs_in_one_token(server: ServerSession, chat: bool) -> None:
    """One token differs, at the start, middle or end of a block. This finds a cache key that omits part of a block."""
    agreement, block = Agreement(server, chat), block_of(server)

    def changed(at: int, length: int, count: int = 1) -> History:
        parts = Words("a", at), Words("b", count), Words("a", length - at - count, at + count)
        return twins((Words("a", length),), parts)

    places = dict.fromkeys([block - 1, 1, 0, 2, 3, block // 2 - 1, block // 2, block - 3, block - 2])
    histories = [changed(at, block + 2) for at in places]
    histories += [changed(block + at, 2 * block + 2) for at in (0, 5, block - 1)]
    histories += [changed(2, 4 * block + 2, 4), changed(127, 130), changed(300, 322, 8), changed(280, 600, 40)]
    require_cached_agreement(agreement, [*histories, changed(1040, 1058, 8)])


@PREFIX_ONLY
@both_endpoints
def test_cached_tokens_in_another_order_or_place(server: ServerSession, chat: bool) -> None:
    agreement, block = Agreement(server, chat), block_of(server)
    a, b, c, d, e = (Words(name, block) for name in "abcde")
    end, half = Words("end", 2), block // 2

    def chat_of(system: Words, question: Words, role: str = "assistant") -> tuple[Part, ...]:
        return Turn("system"), system, Turn("user"), question, Turn(role), c, Turn("user"), d

    histories = [
        (send("first", a, b, end), send("second", c, d, end), check("mixed", a, d, end)),
        (send("first", a, b, c, end), send("second", d, b, e, end), check("mixed", a, b, e, end)),
        (send("first", a, b, end), send("second", c, b, end), check("second again", c, b, end)),
        twins((a, b, end), (b, end)),
        twins((a, b, end), (b, a, end)),
        twins((a, b, end), (a, a, end)),
        twins((a, b, c, end), (a, c, end)),
        twins((a, b, end), (c, b, end)),
        twins((a, end), (Words("a", half, half), Words("a", half), end)),
        twins((a, end), (Words("a", block - 2), Words("a", 1, block - 1), Words("a", 1, block - 2), end)),
    ]
    conversations = [twins(chat_of(a, b), chat_of(e, b)), twins(chat_of(a, b), chat_of(a, e))]
    require_cached_agreement(agreement, conversations + histories if chat else histories)


@PREFIX_ONLY
@both_endpoints
def test_cached_text_past_the_fork_has_no_effect(server: ServerSession, chat: bool) -> None:
    agreement, block = Agreement(server, chat), block_of(server)
    histories = (
        (send("first", Words("a", shared), Words(OTHER, 2 * block)), check("hit", Words("a", shared), Words("b", 2)))
        for shared in (block + 5, block)
    )
    require_no_effect(agreement, histories, "the cached text after the shared prefix")


@IN_FLIGHT
@both_endpoints
def test_a_prefix_that_is_still_being_computed(server: ServerSession, chat: bool) -> None:
    agreement = Agreement(server, chat)

    def at_once(shared: int, own: int, count: int) -> History:
        calls = (check(f"{at}", Words("shared", shared), Words(f"{at}", own)).together for at in range(count))
        return *calls, check("later", Words("shared", shared), Words("later", 2))

    long = min(600 if agreement.is_thorough else 270, agreement.room // 3)
    require_cached_agreement(agreement, [at_once(long, 3, 2), at_once(130, 0, 3), at_once(2 * block_of(server), 4, 4)])


@IN_FLIGHT
@both_endpoints
def test_a_prefill_that_is_cancelled_half_way(server: ServerSession, chat: bool) -> None:
    agreement = Agreement(server, chat)
    prompt = Words("a", min(1000 if agreement.is_thorough else 600, agreement.room - 8))
    histories = [
        (send("cancelled", prompt, tokens=4, cancel_in_prefill=share), check("retry", prompt, delay=0.02))
        for share in (0.3, 0.15, 0.55)
    ]
    require_cached_agreement(agreement, histories)


@IN_FLIGHT
@both_endpoints
def test_a_prefix_whose_other_user_leaves(server: ServerSession, chat: bool) -> None:
    """Two requests share a prefix and the first one ends. If that freed the blocks, others would overwrite them."""
    agreement, shared = Agreement(server, chat), Words("shared", 2 * block_of(server))
    stays = check("stays", shared, Words("a", 3), tokens=28)
    newcomers = [send(f"new {at}", Words(f"{at}", 40), tokens=2, delay=0.01 * at).meanwhile for at in (1, 2)]
    leaves = send("leaves", shared, Words("b", 3), tokens=3)
    histories = [
        (stays, leaves.meanwhile, *newcomers),
        (stays, leaves.but(tokens=12).with_settings(cancel_after_events=2).meanwhile, *newcomers),
        (leaves.but(tokens=16), stays.meanwhile, *newcomers, check("later", shared, Words("c", 2))),
    ]
    require_cached_agreement(agreement, histories)


@rule("server.cache.eviction")
def test_prompts_after_their_eviction(server: ServerSession) -> None:
    """Many new prompts fill the cache while a long reply runs, whose prefix a finished request had also used."""
    agreement, block = Agreement(server), block_of(server)
    length = min(FLOOD_PROMPT, agreement.room // 4)
    scale = min(max(agreement.share, 1), 4) if agreement.is_thorough else agreement.share / 2
    count = round(FLOOD_TOKENS * scale / FLOOD_PROMPT * min(2, FLOOD_PROMPT / length))
    flood = [send(f"flood {at}", Words(f"flood {at}", length), logprobs=None).together for at in range(count)]
    shared, tokens = Words("shared", 2 * block), min(150 if agreement.is_thorough else 16, agreement.room // 4)
    stays = rescore("stays", shared, Words("a", 2), tokens=tokens, at=range(tokens - 1, 0, -tokens // 4))
    early = [
        send("early", Words("early", block + 2), tokens=4),
        send("long", Words("long", min(4 * block + 9, agreement.room // 2)), tokens=4),
        send("hit", Words("early", block), Words("hit", block + 2), tokens=4),
        send("exact", Words("exact", 2 * block), tokens=4),
    ]
    overlap = stays, send("leaves", shared, Words("b", 2)).meanwhile, flood[0].meanwhile, *flood[1:]
    later = [
        *map(again, early),
        *(check(f"{call.name} later", *call.prompt) for call in (early[1], flood[0], flood[-1])),
    ]
    history = tuple(call for call in (*early, *overlap, *later) if agreement.can_send(call, ()))
    trial = agreement.trial().play(history)
    if (suspect := agreement.screen(trial, history)) and (failure := agreement.confirm(history, suspect)):
        Diagnosis(agreement, failure).fail("server.cache.eviction")
    agreement.require_evidence()
    if server.cache.hits is False:
        not_applicable("the server has no prefix cache")
    if is_hit(trial.answers["early again"]):
        undecided(f"{count * length} tokens of other prompts evicted nothing; --effort sends more")


def is_hit(answer: Answer) -> bool:
    """A few cached tokens may be a start token or a template that all requests share."""
    return bool(answer.usage and (answer.usage.cached_tokens or 0) > answer.usage.prompt_tokens / 2)


@rule("server.cache.salt")
@both_endpoints
def test_salts_keep_caches_apart(server: ServerSession, chat: bool) -> None:
    agreement, long = Agreement(server, chat), "tenant-" * 10
    if not agreement.form.takes_salt:
        not_applicable("the server refuses cache_salt")
    if not server.cache.hits:
        not_applicable("the server reports no cache hit, so a salt has no visible effect")
    length = min(2 * block_of(server) + 2 * agreement.form.added_tokens + 2, agreement.room - 8)

    def leak(first: Call, second: Call) -> list[Answer]:
        answers = list(agreement.trial().play((first, second)).answers.values())
        return answers if is_hit(answers[1]) else []

    plain, other = send("first", Words("a", length)), send("second", Words("a", length))
    a, b = plain.with_settings(salt="a"), other.with_settings(salt="b")
    pairs = {
        "another salt": (a, b),
        "a salt, after a request with none": (plain, b),
        "no salt, after a request with one": (a, other),
        "a long salt with another ending": (
            a.with_settings(salt=long + "a"),
            b.with_settings(salt=long + "b"),
        ),
        "a salt that differs only in letter case": (a, b.with_settings(salt="A")),
        "another salt, in a stream": (a.with_settings(stream=True), b.with_settings(stream=True)),
        "another salt, with an adapter": (a.with_settings(adapter=True), b.with_settings(adapter=True)),
        "no salt, after a request with one and n 2": (a.with_settings(n=2, temperature=1), other),
    }
    possible = {name: pair for name, pair in pairs.items() if all(agreement.can_send(call, pair) for call in pair)}
    leaks = {name: answers for name, pair in possible.items() if (answers := leak(*pair))}
    if len(leaks) == len(possible) and not server.cache.salt:
        not_applicable("the server ignores cache_salt")
    for name, answers in leaks.items():
        cached = answers[1].usage.cached_tokens if answers[1].usage else 0
        server.fail("server.cache.salt", f"no hit for the same prompt with {name}", f"{cached} cached tokens", *answers)


@rule("server.cache.model")
@both_endpoints
def test_models_keep_caches_apart(server: ServerSession, chat: bool) -> None:
    server.endpoint(chat)
    if not server.discovery.adapters:
        not_applicable("the server lists no adapter of this model")
    agreement, block = Agreement(server, chat), block_of(server)

    def histories() -> Iterator[History]:
        for settings in dict[str, Any](), {"salt": "own"}:
            for length in 2 * block + 1, block + 1:
                prompt = Words("a", length)
                first, second = send("first", prompt, tokens=4, **settings), check("second", prompt, **settings)
                yield first, second.with_settings(adapter=True).but(twin="first")
                yield first.with_settings(adapter=True), second.but(twin="first")

    require_cached_agreement(agreement, histories())
