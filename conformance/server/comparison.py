"""Compares the texts of two requests, and repeats a difference before it blames the server.

Rounding can flip a greedy choice between two nearly tied tokens, after which the texts differ for no fault. There are
two ways to rule that out:

- `compare` is for two requests that the model cannot tell apart, such as one streamed and one whole. They flip equally
  often, so a difference counts only if both are sent 9 more times, in random order, and it shows every time. The chance
  of that is greatest for a prompt that flips half the time: 4 ** -10, or about one in a million.
- `confirm_on_new_prompts` is for requests that may round differently, such as those with different limits. Their cases
  ignore texts that part ways, and report only a text that is right but ends in the wrong place, on 3 different prompts.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain, repeat

import pytest

from servecheck.conformance.cases import undecided
from servecheck.conformance.server.routes.setup import setup_of
from servecheck.conformance.server.session import ServerSession
from servecheck.conformance.server.spelling import REPLACEMENT
from servecheck.reference.findings import Finding
from servecheck.reference.openai.answer import Answer, Choice
from servecheck.reference.openai.discovery import Endpoint
from servecheck.reference.openai.request import Request

REPEATS, REPEATS_OF_A_FAILED_RULE = 9, 2
"""Once a rule fails the run, a further finding cannot change the verdict, and so needs less proof."""
CONFIRMING_PROMPTS, MOST_PROMPTS = 3, 8
UNSTEADY = "no prompt gave a reply that suits this case and stays the same when it is sent again"

Judge = Callable[[Answer, Answer, int], Finding | None]
"""Takes the baseline, the answer to judge and the index of a choice, and says what is wrong with that choice."""

both_endpoints = pytest.mark.parametrize("chat", [False, True], ids=["completions", "chat"])


def is_slow(server: ServerSession) -> bool:
    return setup_of(server).is_slow


def settled_text(choice: Choice) -> str:
    """A reply that ends inside a character may drop its bytes or show U+FFFD for them, so neither is compared."""
    return choice.text.rstrip(REPLACEMENT)


def long_replies(server: ServerSession, endpoint: Endpoint) -> Callable[[], Request]:
    """Makes requests for long replies. A noisy server repeats no long reply, so each is shorter than the one before."""
    lengths = chain((32,) if is_slow(server) else (80, 40, 24), repeat(16))
    return lambda: endpoint.request(server.words(6), max_tokens=next(lengths))


def compare(server: ServerSession, baseline: Answer, request: Request, judge: Judge) -> bool:
    """Sends the request and judges its answer against the baseline. Returns False if noise left that undecided."""
    answer = server.ask(request)
    suspects = {index: found for index in baseline.by_index if (found := judge(baseline, answer, index))}
    noted = {found.rule for found in server.case.findings}
    if all(found.rule in noted for found in suspects.values()):
        return True
    has_failed = all(server.case.broken.get(found.rule) for found in suspects.values())
    is_decided, repeats = True, REPEATS_OF_A_FAILED_RULE if has_failed else REPEATS
    # The request itself goes first: if it is right this time, the question is settled with one more request.
    for is_baseline in [False, *server.fresh.sample([True, False] * repeats, 2 * repeats)]:
        again = server.ask(baseline.request if is_baseline else request)
        for index in list(suspects):
            if is_baseline and _outcome(again, index) != _outcome(baseline, index):
                del suspects[index]
                is_decided = False
            elif not is_baseline and not judge(baseline, again, index):
                del suspects[index]
        if not suspects:
            return is_decided
    server.case.note(next(iter(suspects.values())))
    return True


def compare_together(server: ServerSession, baseline: Answer, requests: Sequence[Request], judge: Judge) -> bool:
    """Like `compare` for each request, but quicker: all are sent at once, and only those that differ again alone."""
    answers = server.ask_all(requests)
    differing = (each.request for each in answers if any(judge(baseline, each, index) for index in baseline.by_index))
    return all(compare(server, baseline, request, judge) for request in differing)


def _outcome(answer: Answer, index: int) -> object:
    choice = answer.by_index[index]
    count = answer.usage.completion_tokens if answer.usage and answer.request.n == 1 else None
    return choice.reasoning, choice.text, choice.finish_reason, count


def until_decided(server: ServerSession, trials: Sequence[Callable[[], bool]], reason: str = UNSTEADY) -> None:
    """Runs each trial until it returns True. A trial takes a new prompt each time, and returns False if that one does
    not suit it. The case is undecided if no trial succeeds. With a slow server, one success is enough.
    """
    is_decided = False
    for trial in server.case.random().sample(trials, len(trials)) * server.effort:
        is_decided |= any(trial() for _ in range(MOST_PROMPTS))
        if is_decided and is_slow(server):
            break
    if not is_decided:
        undecided(reason)


def confirm_on_new_prompts(server: ServerSession, trial: Callable[[], Finding | bool], rounds: int = 1) -> None:
    """Runs a trial, which takes a new prompt each time, and notes a rule that it finds broken on 3 of them.

    The trial returns a finding, or True if all was well, or False if the prompt did not suit it.
    """
    passes, seen, wanted = 0, Counter[str](), 1 if is_slow(server) else rounds * server.effort
    for _ in range(MOST_PROMPTS * rounds * server.effort):
        if isinstance(result := trial(), Finding):
            seen[result.rule] += 1
            if seen[result.rule] == CONFIRMING_PROMPTS:
                return server.case.note(result)
        elif result:
            passes += 1
            if passes >= (MOST_PROMPTS if seen else wanted):
                break
    if not passes:
        undecided(UNSTEADY)
    return None
