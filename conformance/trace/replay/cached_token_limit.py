"""How many of a prompt's tokens a server can have had in its cache.

The blocks' identities give the sharing to within a block. Inside that block and along an earlier reply there are only
texts and lengths to go by, so each estimate errs towards allowing too much: no legal server may fail.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from os.path import commonprefix

from servecheck.reference.trace.replay.prefixes import ROOT, Fork
from servecheck.reference.trace.replay.sending import Outcome, Replay
from servecheck.reference.trace.replay.workload import Workload

MAX_COMPARED = 1000
"""If more prompts than this part in one place, some two of them are taken to share most of a block."""
LUCKY_TOKENS = 3
"""How many invented token ids a reply may hit by chance."""


class Allowance:
    def __init__(self, workload: Workload, replay: Replay) -> None:
        self._workload, self._replay, self._size = workload, replay, workload.block_size
        self._ending_in: defaultdict[int | None, list[int]] = defaultdict(list)
        """The requests that were sent, by their last whole block."""
        for index, request in enumerate(workload.requests[: len(replay.sent)]):
            whole = request.input_length // self._size
            self._ending_in[int(workload.blocks(index)[whole - 1]) if whole else None].append(index)

    def tokens(self, index: int, outcome: Outcome, claimed: int, bos: int) -> int:
        """The most that a request can have found cached, or any smaller number that covers the claim."""
        moment = outcome.ended if outcome.first_token is None else outcome.first_token
        last = bisect_right(self._replay.sent, moment) - 1
        if last < 1:
            return 0
        fork = self._workload.tree.deepest(index, last)
        most, wanted = fork.depth * self._size, claimed - bos
        if most < wanted:
            for estimate in chain(self._within_block(index, last, fork), self._along_replies(index, last, wanted)):
                if (most := max(most, estimate)) >= wanted:
                    break
        return bos + min(most, self._workload.requests[index].input_length)

    def _within_block(self, index: int, last: int, fork: Fork) -> Iterator[int]:
        workload, leaving = self._workload, self._workload.tree.branching_at(fork)
        count, almost_whole = bisect_right(leaving, last), (fork.depth + 1) * self._size - 1
        if count >= (MAX_COMPARED if workload.has_text else self._replay.alphabet):
            yield almost_whole
        elif workload.has_text:
            for other in (fork.owner, *leaving[:count]):
                if other not in (ROOT, index):
                    theirs, most = workload.requests[other], almost_whole
                    if not fork.depth:  # a token has at least one byte, but for a space that is put first
                        most = min(most, 1 + _common(theirs.opening, workload.requests[index].opening))
                    yield min(most, theirs.input_length)

    def _along_replies(self, index: int, last: int, wanted: int) -> Iterator[int]:
        """A reply counts only where this prompt goes on from the whole of the prompt that it answered."""
        workload, prompt = self._workload, self._prompt(index)
        for block in (*reversed(workload.blocks(index).tolist()), None):
            candidates = self._ending_in.get(block, [])
            for other in reversed(candidates[: bisect_right(candidates, last)]):
                theirs = workload.requests[other]
                if other == index or theirs.input_length + theirs.output_length < wanted:
                    continue
                if not workload.has_text:
                    if theirs.input_length % self._size == 0:  # a shorter last block has tokens of its own
                        yield theirs.input_length + min(theirs.output_length, LUCKY_TOKENS)
                elif prompt.startswith(start := self._prompt(other)):
                    yield theirs.input_length + self._reply_tokens(other, prompt[len(start) :])

    def _reply_tokens(self, index: int, sequel: bytes) -> int:
        """How many tokens of a reply the text `sequel` can start with."""
        generated, outcome = self._workload.requests[index].output_length, self._replay.outcomes.get(index)
        if outcome is None or outcome.flaw:
            return generated
        # Decoding may drop a reply's first space.
        goes_on, reply = sequel.removeprefix(b" "), self._workload.scratch.get(outcome.text).removeprefix(b" ")
        unmatched = goes_on[_common(goes_on, reply) :]
        # A special token or half a character leaves no trace in the reply's text.
        unseen = outcome.visible_events < generated and (unmatched[:1] in b"<[" or not unmatched[:1].isascii())
        return generated if unseen else min(generated, len(sequel) - len(unmatched))

    def _prompt(self, index: int) -> bytes:
        return str(self._workload.body(index).get("prompt", "")).encode()


def _common(one: bytes, other: bytes) -> int:
    return len(commonprefix([one, other]))  # noqa: RUF071
