"""Continuous batching. Each step computes one batch: every decoding sequence, and chunks of the waiting prompts."""

import asyncio
from collections import Counter, deque
from typing import NamedTuple

from servecheck.reference.server.blocks import BlockPool, block_key
from servecheck.reference.server.model import Array, Model, Work
from servecheck.reference.server.options import Options
from servecheck.reference.server.requests import Request
from servecheck.reference.server.sampling import Draft
from servecheck.reference.server.sequence import Sequence, Update

MAX_RUNNING = 16
_TURNS_BETWEEN_STEPS = 4
"""A new request needs several turns of the event loop to reach the engine. Without them batches would stay small."""


class _Scheduled(NamedTuple):
    sequence: Sequence
    work: Work
    drafts: list[Draft]


class Engine:
    def __init__(self, options: Options) -> None:
        self.options, self.model, self.pool = options, Model(options), BlockPool(options.blocks)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.counters: Counter[str] = Counter()
        self._has_work = asyncio.Event()

    def submit(self, request: Request, updates: asyncio.Queue[Update]) -> list[Sequence]:
        sequences = [Sequence(request, choice, updates) for choice in range(request.n)]
        self.waiting += sequences
        self._has_work.set()
        return sequences

    def remove(self, sequence: Sequence) -> None:
        """Forgets a sequence that has finished, or whose client has gone."""
        if sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    async def run(self) -> None:
        while True:
            await self._has_work.wait()
            self.step()
            if not self.running and not self.waiting:
                self._has_work.clear()
            for _ in range(_TURNS_BETWEEN_STEPS):
                await asyncio.sleep(0)

    def step(self) -> None:
        if batch := self._schedule():
            results = self.model.forward([each.work for each in batch])
            for scheduled, logits in zip(batch, results, strict=True):
                self._advance(scheduled, logits)

    def _schedule(self) -> list[_Scheduled]:
        for sequence in list(self.running):
            while sequence in self.running and not self._reserve(sequence):
                self._preempt(self.running[-1])
        batch: list[_Scheduled] = []
        budget, index = self.options.chunk, 0
        while index < len(self.running) or (budget and self._admit()):
            sequence, index = self.running[index], index + 1
            if sequence.generated and sequence.computed == len(sequence.tokens) - 1:
                batch.append(self._decode(sequence))
            elif budget:
                batch.append(self._prefill(sequence, budget))
                budget -= len(batch[-1].work.tokens) - sequence.computed
        return batch

    def _prefill(self, sequence: Sequence, budget: int) -> _Scheduled:
        # A preempted sequence leaves its last token to a decoding step, so that its draws stay as they would have been.
        last = len(sequence.tokens) - 1 if sequence.generated else len(sequence.tokens)
        start, end = sequence.computed, min(last, sequence.computed + budget)
        wanted = end - start if sequence.lacks_prompt_scores else int(end == len(sequence.tokens))
        work = Work(sequence.tokens[:end], start, wanted, sequence.blocks, sequence.request.adapter)
        return _Scheduled(sequence, work, [])

    def _decode(self, sequence: Sequence) -> _Scheduled:
        tokens, drafts = list(sequence.tokens), list[Draft]()
        while len(tokens) < self._reach(sequence):
            drafts.append(sequence.sampler.draft(self.model.draft_logits(tokens), sequence.generated + len(drafts)))
            tokens.append(drafts[-1].token)
        work = Work(tokens, sequence.computed, len(drafts) + 1, sequence.blocks, sequence.request.adapter)
        return _Scheduled(sequence, work, drafts)

    def _advance(self, scheduled: _Scheduled, logits: Array) -> None:
        sequence, work, drafts = scheduled
        if sequence.lacks_prompt_scores:
            sequence.score_prompt(work.start, logits)
        if len(work.tokens) < len(sequence.tokens):
            sequence.computed = len(work.tokens)
        else:
            rows = logits[-len(drafts) - 1 :]
            tokens = list(sequence.sampler.verify(drafts, rows, sequence.generated))
            for token, row in zip(tokens, rows, strict=False):
                if not sequence.finish_reason:
                    sequence.append(token, row)
            # The newest token is computed in the next step, which also overwrites the rejected drafts.
            sequence.computed = len(sequence.tokens) - 1
            sequence.report()
            self.counters.update(draft_tokens=len(drafts), accepted_tokens=len(tokens) - 1)
        self._publish(sequence, sequence.computed)
        if sequence.finish_reason:
            self.remove(sequence)

    def _admit(self) -> bool:
        """Starts the sequence that has waited longest, if there is room for it."""
        if not self.waiting or len(self.running) >= MAX_RUNNING:
            return False
        sequence = self.waiting[0]
        if not sequence.lacks_prompt_scores:  # a cached block holds no logits
            self._reuse_prefix(sequence)
        if not self._reserve(sequence):
            self._release(sequence)
            return False
        if sequence.cached is None:
            sequence.cached = sequence.computed
            self.counters.update(prompt_tokens=len(sequence.tokens), cached_tokens=sequence.cached)
        self.running.append(self.waiting.popleft())
        return True

    def _preempt(self, sequence: Sequence) -> None:
        """Takes a sequence's blocks away. It keeps its tokens, and computes them again when there is room."""
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.counters.update(preemptions=1)

    def _reuse_prefix(self, sequence: Sequence) -> None:
        size = self.options.block_size
        while sequence.computed + size < len(sequence.tokens):  # the last token is always computed, for its logits
            key = self._next_key(sequence)
            if (block := self.pool.acquire(key)) is None:
                break
            sequence.keys.append(key)
            sequence.blocks.append(block)
            sequence.computed += size

    def _publish(self, sequence: Sequence, valid: int) -> None:
        """Puts the full blocks among the first `valid` tokens into the prefix cache."""
        for block in sequence.blocks[len(sequence.keys) : valid // self.options.block_size]:
            sequence.keys.append(self._next_key(sequence))
            self.pool.publish(block, sequence.keys[-1])

    def _next_key(self, sequence: Sequence) -> bytes:
        """The key of the sequence's first block that has none yet."""
        request, start = sequence.request, len(sequence.keys) * self.options.block_size
        parent = sequence.keys[-1] if sequence.keys else ascii((request.adapter, request.salt)).encode()
        return block_key(parent, sequence.tokens[start : start + self.options.block_size])

    def _reach(self, sequence: Sequence) -> int:
        """How long the sequence is with one round of drafts."""
        return min(len(sequence.tokens) + self.options.speculate, self.options.context)

    def _reserve(self, sequence: Sequence) -> bool:
        """Allocates the blocks that the sequence lacks for its next step, or none if there are too few."""
        lacking = -(-self._reach(sequence) // self.options.block_size) - len(sequence.blocks)
        if lacking > len(self.pool.free):
            return False
        sequence.blocks += [self.pool.allocate() for _ in range(lacking)]
        return True

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.keys, sequence.computed = [], [], 0
