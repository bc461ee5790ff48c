"""Token ids for a bundle without text. Prompts share exactly the blocks whose identities they share."""

import hashlib

import numpy as np

from servecheck.reference.trace.replay.prefixes import Blocks
from servecheck.reference.trace.replay.workload import Workload

DEFAULT_VOCABULARY, MIN_VOCABULARY = 32_000, 32


class Inventor:
    def __init__(self, workload: Workload, vocabulary: int, seed: int) -> None:
        self._workload = workload
        self._seed = np.frombuffer(hashlib.blake2b(str(seed).encode(), digest_size=8).digest(), np.uint64)
        vocabulary = min(vocabulary, DEFAULT_VOCABULARY)
        ids = range(max(vocabulary // 32, 3), vocabulary * 15 // 16)  # special tokens lie at either end
        self.alphabet = len(ids)
        # Spellings of one width make a prompt's JSON a single look-up, which keeps long prompts on time.
        self._spellings = np.array([f"{each:{len(str(ids[-1]))}},".encode() for each in ids])

    def prompt_json(self, index: int) -> bytes:
        workload, alphabet = self._workload, np.uint64(self.alphabet)
        keys = _mixed(workload.blocks(index) ^ self._seed)
        tokens = _mixed(np.add(keys[:, None], np.arange(workload.block_size, dtype=np.uint64)))
        # Blocks that follow the same prefix get different first tokens, so they share not even one by chance.
        tokens[:, 0] = np.concatenate([self._seed, keys[:-1]]) % alphabet
        for depth, rank in workload.tree.branches_taken(index):
            tokens[depth : depth + 1, 0] += np.uint64(rank)
        chosen = tokens.ravel()[: workload.requests[index].input_length] % alphabet
        return b"[" + self._spellings[chosen.astype(np.intp)].tobytes()[:-1] + b"]"


def _mixed(values: Blocks) -> Blocks:
    """The finaliser of SplitMix64."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
