"""The trace benchmark's inputs: `python -m benchmarks.chats FOLDER REQUESTS [MODEL]`.

Writes shared.jsonl, unshared.jsonl and, without a MODEL, tokenizer/.
"""

import json
import sys
from itertools import accumulate
from pathlib import Path
from random import Random

from tokenizers import ByteLevelBPETokenizer

from servecheck.reference.trace.ingest.tokenising import encoder_for, load_tokenizer
from servecheck.reference.trace.store.identity import TOKEN_BYTES
from servecheck.reference.trace.store.numbering import SerialNumbers
from servecheck.spec.trace.layouts import DEFAULT_SOURCE_BLOCK_SIZE, NO_PARENT

START, END = "<|im_start|>", "<|im_end|>"
LATIN, CYRILLIC, HAN = (list(map(chr, range(*ends))) for ends in ((0x61, 0x7B), (0x430, 0x450), (0x4E00, 0x5600)))
WORDS_PER_REQUEST = 12
"""Each language's vocabulary grows with the trace, so a small trace is quick to make."""


class Language:
    """Made-up words whose frequencies follow Zipf's law, so most of them are rare."""

    def __init__(self, rng, size, letters, longest, space):
        self._rng, self._space = rng, space
        self._words = sorted(("".join(rng.choices(letters, k=rng.randint(2, longest))) for _ in range(size)), key=len)
        self._weights = list(accumulate(1 / rank for rank in range(1, size + 1)))

    def text(self, sentences):
        lengths = (self._rng.randint(4, 20) for _ in range(sentences))
        return "".join(
            self._space.join(self._rng.choices(self._words, cum_weights=self._weights, k=length))
            + self._rng.choice((". ", ", ", "?\n", f" ({self._rng.randrange(10_000)}).\n\n"))
            for length in lengths
        )

    def message(self, role, sentences):
        return f"{START}{role}\n{self.text(sentences)}{END}\n"


def train_tokenizer(folder, languages, sentences):
    tokenizer = ByteLevelBPETokenizer()
    texts = [language.text(sentences) for language in languages]
    tokenizer.train_from_iterator(texts, vocab_size=32_000, special_tokens=[START, END], show_progress=False)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "additional_special_tokens": [START, END]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def shared(rng, languages, count):
    """Chats of 1 to 12 turns, 50 at a time. Each turn repeats the history, and a few system prompts open them all."""
    systems = [(language, language.message("system", 15)) for language in languages * 2]
    chats = {}
    for chat_id in range(count):
        slot = rng.randrange(50)
        parent, turns, language, history = chats.pop(slot, None) or (
            NO_PARENT,
            rng.randint(1, 12),
            *rng.choice(systems),
        )
        history += language.message("user", rng.randint(1, 6))
        yield parent, f"{history}{START}assistant\n"
        if turns > 1:
            chats[slot] = chat_id, turns - 1, language, history + language.message("assistant", rng.randint(2, 16))


def unshared(rng, languages, count):
    for _ in range(count):
        yield NO_PARENT, rng.choice(languages).message("user", rng.randint(10, 100))


def write_rows(path, rng, requests, encode):
    ids, step, total, new = SerialNumbers(), DEFAULT_SOURCE_BLOCK_SIZE * TOKEN_BYTES, 0, 0
    with path.open("w") as stream:
        for chat_id, (parent, prompt) in enumerate(requests):
            (tokens,), hash_ids = encode([prompt]), [None]
            for start in range(0, len(tokens), step):
                block, known = tokens[start : start + step], len(ids)
                hash_ids.append(ids[hash_ids[-1], block])
                new += len(block) // TOKEN_BYTES * (len(ids) - known)
            total += len(tokens) // TOKEN_BYTES
            row = {"chat_id": chat_id, "parent_chat_id": parent, "timestamp": chat_id / 100, "prompt": prompt}
            row |= {"input_length": len(tokens) // TOKEN_BYTES, "output_length": rng.randint(1, 500)}
            print(json.dumps(row | {"hash_ids": hash_ids[1:], "sampling_u": rng.random()}), file=stream)
    print(f"{path.stem}: {chat_id + 1} requests, {total:,} tokens, {1 - new / total:.0%} of them in a repeated prefix")


def main(folder, count, model=None):
    rng, folder, count = Random(0), Path(folder), int(count)
    size = WORDS_PER_REQUEST * count
    latin = Language(rng, size, LATIN, 10, " ")
    languages = [latin, latin, Language(rng, size, CYRILLIC, 10, " "), Language(rng, size, HAN, 3, "")]
    encode = encoder_for(load_tokenizer(model or train_tokenizer(folder / "tokenizer", languages, count)))
    for requests in shared, unshared:
        write_rows(folder / f"{requests.__name__}.jsonl", rng, requests(rng, languages, count), encode)


if __name__ == "__main__":
    main(*sys.argv[1:])
