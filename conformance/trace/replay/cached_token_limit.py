"""Works out the most tokens of a prompt that a correct server could have cached from the other requests of a replay.

The trace's block ids give the shared prefix only to the nearest block. A server may also have cached part of the next
block, or its own reply to an earlier turn. Without a tokenizer those can only be estimated, so every estimate here is
an upper bound: a correct server must never exceed it.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from os.path import commonprefix

from servecheck.reference.trace.replay.prefixes import ROOT, Fork
from servecheck.reference.trace.replay.sending import Replay

MAX_COMPARED_PROMPTS = 1000
"""If more prompts than this branch at one point, they are not compared; two are assumed to share most of a block."""
CHANCE_MATCH_TOKENS = 3
"""How many of a synthetic prompt's random tokens may equal the start of an earlier reply by chance."""


class CachedTokenLimit:
    def __init__(self, replay: Replay) -> None:
        self._replay, self._workload, self._block_size = replay, replay.workload, replay.workload.block_size
        self._by_last_block: defaultdict[int | None, list[int]] = defaultdict(list)
        """The indices of the requests, by the id of their prompt's last whole block."""
        for index, request in enumerate(self._workload.requests):
            whole = request.input_length // self._block_size
            self._by_last_block[int(self._workload.blocks(index)[whole - 1]) if whole else None].append(index)

    def tokens(self, index: int, claimed: int = 0) -> int:
        """The limit for one request. If `claimed` is given, the search stops at the first bound that covers it."""
        outcome, added = self._replay.outcomes[index], self._replay.added_tokens(index)
        # Any request that was sent before this one's first token may have been prefilled before it.
        last = (
            bisect_right(self._replay.sent, outcome.ended if outcome.first_token is None else outcome.first_token) - 1
        )
        if last < 1:
            return added
        fork = self._workload.tree.deepest(index, last)
        most, wanted = 0, claimed - added
        shared_blocks = [fork.depth * self._block_size]
        for bound in chain(
            shared_blocks, self._into_next_block(index, last, fork), self._into_replies(index, last, wanted)
        ):
            most = max(most, bound)
            if claimed and most >= wanted:
                break
        return added + min(most, self._workload.requests[index].input_length)

    def _into_next_block(self, index: int, last: int, fork: Fork) -> Iterator[int]:
        """Bounds on a hit that includes the start of the first block in which this prompt differs from another."""
        workload, branching = self._workload, self._workload.tree.branching_at(fork)
        count, almost_whole = bisect_right(branching, last), (fork.depth + 1) * self._block_size - 1
        if count >= (MAX_COMPARED_PROMPTS if workload.has_text else self._replay.alphabet_size):
            yield almost_whole
        elif workload.has_text:
            for other in (fork.owner, *branching[:count]):
                if other not in (ROOT, index):
                    theirs, most = workload.requests[other], almost_whole
                    if not fork.depth:  # each shared token has a shared byte, except a space that the tokenizer adds
                        most = min(most, 1 + _common_length(theirs.opening, workload.requests[index].opening))
                    yield min(most, theirs.input_length)

    def _into_replies(self, index: int, last: int, wanted: int) -> Iterator[int]:
        """Bounds on a hit that includes a reply. This prompt must then start with the whole prompt of that reply."""
        workload, prompt = self._workload, self._prompt(index)
        for block in (*reversed(workload.blocks(index).tolist()), None):
            candidates = self._by_last_block.get(block, [])
            for other in reversed(candidates[: bisect_right(candidates, last)]):
                theirs = workload.requests[other]
                if other == index or theirs.input_length + theirs.output_length < wanted:
                    continue
                if not workload.has_text:
                    if theirs.input_length % self._block_size == 0:  # no synthetic prompt continues a partial block
                        yield theirs.input_length + min(theirs.output_length, CHANCE_MATCH_TOKENS)
                elif prompt.startswith(start := self._prompt(other)):
                    yield theirs.input_length + self._matching_reply_tokens(other, prompt[len(start) :])

    def _matching_reply_tokens(self, index: int, continuation: bytes) -> int:
        """The most tokens of a request's reply that the text `continuation` can start with."""
        generated, outcome = self._workload.requests[index].output_length, self._replay.outcomes.get(index)
        if outcome is None or outcome.flaw:
            return generated
        # A tokenizer may drop the first space of a reply when it decodes it.
        text, reply = continuation.removeprefix(b" "), self._workload.scratch.get(outcome.text).removeprefix(b" ")
        unmatched = text[_common_length(text, reply) :]
        # The reply's text shows neither special tokens nor half characters, so the match may go on through those.
        may_be_hidden = outcome.visible_events < generated and (unmatched[:1] in b"<[" or not unmatched[:1].isascii())
        return generated if may_be_hidden else min(generated, len(continuation) - len(unmatched))

    def _prompt(self, index: int) -> bytes:
        return str(self._workload.body(self._workload.requests[index]).get("prompt", "")).encode()


def _common_length(one: bytes, other: bytes) -> int:
    return len(commonprefix([one, other]))  # noqa: RUF071
