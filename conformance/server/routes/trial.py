"""Plays a history once with fresh words, and compares its answers with their baselines."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from servecheck.conformance.server.routes.distance import Reading, gap, gaps, is_plain, mean_gap, read
from servecheck.conformance.server.routes.forms import Form, Piece
from servecheck.conformance.server.routes.history import Call, Check, History, Reply, Start, Turn, Words, waves
from servecheck.conformance.server.session import ServerSession
from servecheck.reference.openai.answer import Answer
from servecheck.reference.openai.request import Request
from servecheck.reference.openai.tokens import Token

WINDOW = 4
"""A reply is compared in windows of this many tokens, so that a long one has no more chances to differ than a short."""
_BASELINE_TOKENS = 24
"""A long reply's baseline is fetched in pieces, since all that follows a differing token is wasted."""
_STOP_CHARACTERS = 8
_NEARER = 0.5
"""An answer counts as its twin's if it is at most this share as far from the twin's baseline as from its own."""


class Place(NamedTuple):
    """The same in every trial of a history."""

    call: str
    choice: int
    position: int


@dataclass
class Comparison:
    """A window of one reply beside its baseline."""

    place: Place
    gaps: list[float]
    tokens: list[tuple[Token, Token]]
    """The reply's and the baseline's token at each position."""
    answer: Answer
    baseline: Answer
    twin_gap: float | None = None
    """Set if the reply lies much nearer to the baseline of the call's twin than to its own."""

    @property
    def size(self) -> float:
        return max(self.gaps)


class Trial:
    def __init__(self, server: ServerSession, form: Form, seed: int | None = None) -> None:
        """Trials with the same `seed` have the same words. Without one, the words are new."""
        self.server, self.form = server, form
        self.seed = server.fresh.getrandbits(64) if seed is None else seed
        self.variants: Mapping[str, object] = {}
        """A text that is named here has other words for each value."""
        self.salt: str | None = None
        """The cache salt of every call that has none of its own."""
        self.answers: dict[str, Answer] = {}
        self._texts: dict[str, tuple[random.Random, list[Piece]]] = {}

    def play(self, history: History) -> "Trial":
        for wave in waves(history):
            requests: list[Request] = []
            for index, call in enumerate(wave):
                request = self.request(call)
                if index and call.start is Start.DURING:
                    requests[-1] = requests[-1].but(stream=True)
                    request = request.but(wait_for=index - 1)
                elif index:
                    request = request.but(wait_for=requests[-1].wait_for)
                requests.append(request)
            # Where requests share one context, as in llama.cpp, a server may fail those that do not fit together.
            tokens = sum(len(self._pieces(call)) + self.form.added_tokens + call.tokens for call in wave)
            may_fail = len(wave) > 1 and tokens > self.form.endpoint.known_room
            answers = self.server.try_all(requests) if may_fail else self.server.ask_all(requests)
            self.answers |= {call.name: answer for call, answer in zip(wave, answers, strict=True)}
        return self

    def request(self, call: Call) -> Request:
        settings = {**self.form.usual_fields, **call.settings}
        if settings.pop("adapter", False):
            settings["model"] = self.server.discovery.adapters[0]
        if source := self.answers.get(settings.pop("stop_from", "")):
            settings["stop"] = [stop] if (stop := source.text[_STOP_CHARACTERS:][:_STOP_CHARACTERS]) else []
        if share := settings.pop("cancel_in_prefill", 0):
            settings["cancel_after_seconds"] = share * self._prefill_seconds(len(self._pieces(call)))
        if settings.keys() & {"cancel_after_events", "cancel_after_seconds"}:
            settings["stream"] = True
        if "seed" in settings:
            settings["seed"] = (self.seed + settings["seed"]) % (1 << 31)
        salt = f"{self.seed:x}-{settings['salt']}" if "salt" in settings else self.salt
        settings["salt"] = salt if self.form.takes_salt else None
        return self.form.endpoint.request(self.form.prompt(self._turns(call)), max_tokens=call.tokens, **settings)

    def reading(self, answer: Answer, choice: int = 0) -> Reading:
        return read(answer, answer.by_index.get(choice, answer.first), self.form.has_logprobs)

    def compare(self, history: History, only: Place | None = None) -> list[Comparison]:
        """Fetches the baselines of the history's checked calls, or only as many as one place needs."""
        found: list[Comparison] = []
        for call in history:
            answer = self.answers[call.name]
            if call.check is Check.NONE or not answer.ok or (only and call.name != only.call):
                continue
            for choice in answer.by_index if not only else {only.choice} & answer.by_index.keys():
                if call.check is Check.ECHO:
                    found += self._against_echo(call, answer)
                elif call.check is Check.AS_PROMPT and self.form.can_continue:
                    found += self._as_prompt(call, answer, choice, [only.position] if only else list(call.positions))
                elif self.form.has_logprobs or not answer.request.temperature:
                    found += self._against_baseline(call, answer, choice)
        return found

    def cold(self, request: Request) -> Answer:
        """The answer to a request that is sent alone, and is kept from the cache where the server allows it."""
        alone = request.but(wait_for=None, n=1)
        return self.server.ask(self.form.cold(alone, f"{self.server.fresh.getrandbits(64):x}"))

    def _against_baseline(self, call: Call, answer: Answer, choice: int) -> Iterator[Comparison]:
        """Where the baseline writes another token, a new baseline goes on from the reply's own tokens."""
        reading, greedy = self.reading(answer, choice), not answer.request.temperature
        can_continue = self.form.can_continue and call.tokens > 2 * WINDOW and not answer.request.stop
        earlier = self.answers.get(call.same_as)
        windows: dict[int, Comparison] = {}
        position, baseline = 0, earlier if earlier and earlier.ok else None
        while position == 0 or (can_continue and position < len(reading.tokens)):
            tokens = min(call.tokens - position, _BASELINE_TOKENS) if can_continue else call.tokens
            baseline = baseline or self._continued(answer, reading, position, tokens)
            if not baseline:
                break
            rest, other = reading._replace(tokens=reading.tokens[position:]), self.reading(baseline)
            is_whole = position == 0 and baseline.request.max_tokens == call.tokens
            if not is_whole and greedy and not position and reading.is_whole:  # it may still end too early
                is_whole = len(reading.tokens) < min(tokens, len(other.tokens))
            found = gaps(rest, other, greedy=greedy, same_limit=is_whole)
            for offset, size in enumerate(found):
                place = Place(call.name, choice, (position + offset) // WINDOW * WINDOW)
                window = windows.setdefault(place.position, Comparison(place, [], [], answer, baseline))
                window.gaps.append(size)
                window.tokens += zip(rest.tokens[offset : offset + 1], other.tokens[offset:], strict=False)
            if not found:
                break
            position, baseline = position + len(found), None
        if windows and call.twin in self.answers and self.form.has_logprobs:
            windows[0].twin_gap = self._twin_gap(reading, self.answers[call.twin], mean_gap(windows[0].gaps))
        yield from windows.values()

    def _twin_gap(self, reading: Reading, twin: Answer, own_gap: float) -> float | None:
        def gap_to(answer: Answer) -> float:
            return mean_gap(gaps(reading, self.reading(answer), greedy=True, same_limit=False)[:WINDOW] or [own_gap])

        if not twin.ok or gap_to(twin) >= _NEARER * own_gap:
            return None
        # The twin's own answer shares its cached blocks, and so their rounding, with this reply. A cold one does not.
        twin_gap = gap_to(self.cold(twin.request))
        return twin_gap if twin_gap < _NEARER * own_gap else None

    def _as_prompt(self, call: Call, answer: Answer, choice: int, positions: list[int]) -> Iterator[Comparison]:
        reading = self.reading(answer, choice)
        if answer.request.temperature and not self.form.has_logprobs:
            return
        for position in positions:
            baseline = self._continued(answer, reading, position, 1) if position < len(reading.tokens) else None
            for token in self.reading(baseline).tokens[:1] if baseline else ():
                pair = reading.tokens[position], token
                if baseline and (token.top or not self.form.has_logprobs):
                    size = gap(*pair, greedy=not answer.request.temperature)
                    yield Comparison(Place(call.name, choice, position), [size], [pair], answer, baseline)

    def _against_echo(self, call: Call, answer: Answer) -> Iterator[Comparison]:
        reading = self.reading(answer)
        length = len(self._reply_pieces(reading))
        if not length or not (baseline := self._continued(answer, reading, length, 1, echo=True)):
            return
        # The reply's tokens come last, or last but for the one token that the echoing request has generated.
        labels, listed = [token.label for token in reading.tokens[:length]], baseline.first.tokens
        for echoed in listed[-length - 1 : -1], listed[-length:]:
            if [token.label for token in echoed] == labels:
                pairs = list(zip(reading.tokens, echoed, strict=False))
                for start in range(0, length, WINDOW):
                    window = pairs[start : start + WINDOW]
                    sizes = [max(gap(*pair, greedy=False), _own_logprob_gap(*pair)) for pair in window]
                    yield Comparison(Place(call.name, 0, start), sizes, window, answer, baseline)
                return

    def _continued(
        self, answer: Answer, reading: Reading, position: int, tokens: int, *, echo: bool = False
    ) -> Answer | None:
        """The baseline for a prompt that goes on with the reply's first tokens. None if that cannot be written."""
        request = answer.request.but(max_tokens=tokens, min_tokens=None if position else answer.request.min_tokens)
        if not position:
            return self.cold(request.but(min_tokens=request.min_tokens and min(request.min_tokens, tokens)))
        pieces = self._reply_pieces(reading)[:position]
        if len(pieces) < position:
            return None
        prompt = request.prompt
        longer = prompt + "".join(map(str, pieces)) if isinstance(prompt, str) else [*prompt, *pieces]
        baseline = self.cold(request.but(prompt=longer, stop=(), echo=echo, stream=request.stream and not echo))
        # Text may be split into other tokens when it is read again, which nearly always changes their number.
        counts = [each.usage.prompt_tokens for each in (answer, baseline) if each.usage]
        return baseline if self.form.as_ids or counts == [*counts[:1], sum(counts[:1]) + position] else None

    def _reply_pieces(self, reading: Reading) -> list[Piece]:
        """The reply's first tokens, as far as they can be sent back unchanged."""
        ids, labels = reading.choice.token_ids, [token.label for token in reading.tokens]
        if self.form.as_ids:
            return list(ids[: len(labels)])
        return list(labels[: next((at for at, label in enumerate(labels) if not is_plain(label)), len(labels))])

    def _turns(self, call: Call) -> list[tuple[str, list[Piece]]]:
        turns: list[tuple[str, list[Piece]]] = [("user", [])]
        for part in call.prompt:
            match part:
                case Turn(role):
                    turns.append((role, []))
                case Words(text, length, start):
                    turns[-1][1].extend(self._words(text, start + length)[start:])
                case Reply(name, dropped) if answer := self.answers.get(name):
                    reply: list[Piece] = [*answer.first.token_ids] if self.form.as_ids else [*answer.text]
                    turns[-1][1].extend(reply[: max(0, len(reply) - dropped)])
        return turns

    def _pieces(self, call: Call) -> list[Piece]:
        return [piece for _, pieces in self._turns(call) for piece in pieces]

    def _words(self, text: str, length: int) -> list[Piece]:
        if text not in self._texts:
            self._texts[text] = random.Random(f"{self.seed}:{text}:{self.variants.get(text)}"), []
        source, words = self._texts[text]
        words += source.choices(self.form.pieces, k=max(0, length - len(words)))
        return words[:length]

    def _prefill_seconds(self, length: int) -> float:
        """How long the server takes for a cold prompt of this length. Measured anew each time, as its load may vary."""
        prompt = self.form.prompt([("user", self.server.fresh.choices(self.form.pieces, k=length))])
        return self.server.ask(self.form.endpoint.request(prompt, max_tokens=1)).seconds


def _own_logprob_gap(one: Token, other: Token) -> float:
    """The move of a single logprob, halved to make it comparable with a root mean square over many."""
    return 0.0 if one.logprob is None or other.logprob is None else abs(one.logprob - other.logprob) / 2
