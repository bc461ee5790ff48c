"""Makes up prompts for a bundle without text. Two prompts share exactly the blocks that they share in the trace."""

import hashlib

import numpy as np

from servecheck.reference.server.tokenizer import WORDS
from servecheck.reference.trace.replay.prefixes import Blocks
from servecheck.reference.trace.replay.workload import Workload

DEFAULT_VOCABULARY, MIN_VOCABULARY = 32_000, 32


def ordinary_ids(vocabulary: int) -> range:
    """The token ids that prompts use. Those near either end of a vocabulary are left out, as they may be special."""
    vocabulary = min(vocabulary, DEFAULT_VOCABULARY)
    return range(max(vocabulary // 32, 3), vocabulary * 15 // 16)


class SyntheticPrompts:
    def __init__(self, workload: Workload, ids: range | None, seed: int) -> None:
        """Prompts are lists of these token ids. Without `ids` they are text, with one common word for each token."""
        self._workload, self._as_ids = workload, ids is not None
        self._seed = np.frombuffer(hashlib.blake2b(str(seed).encode(), digest_size=8).digest(), np.uint64)
        # Each token's piece of JSON is stored at a fixed width, so that numpy can build a long prompt in one step.
        pieces = [f"{each}," for each in ids] if ids else [f" {word}" for word in dict.fromkeys(WORDS)]
        self._pieces, self.alphabet_size = np.array(pieces, np.bytes_), len(pieces)

    def prompt_json(self, index: int) -> bytes:
        workload, alphabet_size = self._workload, np.uint64(self.alphabet_size)
        keys = _scrambled(workload.blocks(index) ^ self._seed)
        tokens = _scrambled(np.add(keys[:, None], np.arange(workload.block_size, dtype=np.uint64)))
        # Different blocks after the same prefix get different first tokens, so they share no token by chance.
        tokens[:, 0] = np.concatenate([self._seed, keys[:-1]]) % alphabet_size
        for depth, branch in workload.tree.branches_taken(index):
            tokens[depth : depth + 1, 0] += np.uint64(branch)
        chosen = tokens.ravel()[: workload.requests[index].input_length] % alphabet_size
        joined = self._pieces[chosen.astype(np.intp)].tobytes().replace(b"\0", b"")
        return b"[%b]" % joined[:-1] if self._as_ids else b'"%b"' % joined


def _scrambled(values: Blocks) -> Blocks:
    """Hash each value with the output function of the SplitMix64 random generator."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
